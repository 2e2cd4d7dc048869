import logging

from wayfold.tracks.stages.tally import Tally


def test_the_losses_say_what_the_window_is_and_where_the_time_went(caplog):
    caplog.set_level(logging.INFO, "wayfold")
    Tally(fixes=500, dropped={"outside_window": 1}, splits=0, seconds=90).log_losses()
    Tally(fixes=500, dropped={}, splits=0, seconds=90, dropped_seconds={"parked": 30}).log_losses()
    window, whole, partial = caplog.messages
    assert "`window=`" in window
    assert whole == "The tracks cover 90 s, all of it in visits."
    assert partial == "The tracks cover 90 s. The visits leave out 30 s (parked)."
