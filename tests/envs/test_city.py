import numpy as np

from wayfold.envs.city import city_stays, simulate_city


def test_a_day_goes_from_home_to_home_and_only_working_days_see_the_office():
    stays = city_stays(5, days=14).to_pandas()
    days = stays.groupby("track_id")
    own_home = "home " + (days.person_id.first() + 1).astype(str)
    assert (days.place.first() == own_home).all()
    assert (days.place.last() == own_home).all()
    assert (stays.end > stays.start).all()
    assert (stays.start > days.end.shift()).sum() == len(stays) - 5 * 14
    works = days.place.agg(lambda places: places.str.startswith("office").any())
    assert works.equals(days.start.first().dt.day_of_week < 5)


def test_habits_change_only_with_drift():
    def offices(drift):
        stays = city_stays(10, days=40, drift=drift).to_pandas()
        return stays[stays.place.str.startswith("office")].groupby("person_id").place.nunique()

    assert offices(0).max() == 1
    assert offices(0.5).mean() > 2


def test_the_fixes_lie_at_the_true_stays():
    stays = city_stays(3, days=2, seed=1).to_pandas()
    fixes = simulate_city(3, days=2, noise=5, seed=1).to_pandas()
    both = fixes.merge(stays, on=["track_id", "person_id"]).query("start <= time <= end")
    assert len(both) > 0.8 * len(fixes)
    assert 4.5 < np.std((both.lat_x - both.lat_y) * 111_200) < 5.5
