"""Forecasts for people who return, and forecasts that know the time of day."""

import numpy as np
import pandas as pd
import pytest

import wayfold
from wayfold import MovementModel
from wayfold.algorithms.phmm import returning
from wayfold.envs.city import city_stays
from wayfold.tracks.visit_files import read_visits

SHORT = {"chains": 1, "sweeps": 4}


def commuters(people, days=16):
    """Each goes from a home of their own to a café, which changes halfway, and back."""
    rows = []
    for person in people:
        for day in range(days):
            cafe = f"cafe {(person + (2 * day >= days)) % 3}"
            route = [f"home {person}", "station", cafe, "office", "station", f"home {person}"]
            rows += [(f"{person} day {day}", *visit, person) for visit in enumerate(route)]
    return pd.DataFrame(rows, columns=["track_id", "step", "cell", "person"])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return MovementModel(**SHORT).fit(commuters(range(18))).save(tmp_path_factory.mktemp("run"))


def test_a_stranger_gets_their_own_home_and_their_latest_cafe(run):
    visits = commuters([99])
    forecasts = wayfold.load(run).predict(visits, horizon=2).set_index(["track_id", "horizon"])
    for day, cafe in ((7, "cafe 0"), (15, "cafe 1")):
        one, two = (forecasts.next_cell[f"99 day {day}", ahead].tolist() for ahead in (1, 2))
        assert one[:5] == ["station", cafe, "office", "station", "home 99"]
        assert (two[0], two[3]) == (cafe, "home 99")
    assert run.returning.top1 > run.returning.shared_top1 + 0.15


def test_the_run_holds_no_home(run):
    assert not any(b"home" in file.read_bytes() for file in run.path.glob("*.[jsp]*"))
    assert "home " not in run.report.read_text()


def test_a_forecast_uses_only_that_persons_past(run):
    model, visits = wayfold.load(run), commuters([98, 99])
    early = visits.query("person == 99")[:70]
    alone = model.predict(early)
    together = alone[["track_id", "step"]].merge(model.predict(visits))
    pd.testing.assert_frame_equal(alone, together)


def test_the_filter_agrees_with_predict_over_a_persons_tracks(run):
    model, visits = wayfold.load(run), commuters([99], days=4)
    forecasts, track = iter(model.predict(visits, horizon=2).itertuples()), model.filter()
    for visit in visits.to_dict("records"):
        if visit["step"] == 0:
            track.new_track()
        track.update(visit)
        for horizon in (1, 2):
            row, probs = next(forecasts), track.forecast(horizon)
            cell = None if pd.isna(row.next_cell) else row.next_cell
            assert next(iter(probs.items())) == (cell, pytest.approx(row.probability))
            assert sum(probs.values()) == pytest.approx(1)


def test_tracks_are_in_the_order_of_their_rows_unless_those_are_shuffled():
    def order(table):
        visits = read_visits(table)
        return visits.table["track_id"].take(visits.by_person()[1]).unique().to_pylist()

    visits = pd.DataFrame({"track_id": [*"cabcab"], "step": [0, 0, 0, 1, 1, 1], "cell": 1})
    assert order(visits.assign(person=7)) == [*"cab"]
    assert order(visits.assign(person=7)[::-1]) == order(visits) == [*"abc"]


def test_summarise_keeps_each_persons_trips_in_order_of_time():
    stays = city_stays(3, days=12).to_pandas().drop(columns=["lat", "lon"])
    visits = wayfold.summarise(stays, zone_column="place", keep_people=True).to_pandas()
    found = visits.groupby("person").cell.agg(tuple)
    assert set(found) == set(stays.groupby("person_id").place.agg(tuple))


def test_tallies_worked_by_hand():
    """Somebody went 0, 1, 2 and left, and has now gone 0, 2, 0. Cell 3 is leaving."""
    cells, steps = np.array([0, 1, 2, 0, 2, 0]), np.array([0, 1, 2, 0, 1, 2])
    columns = cells, steps, np.zeros(6, int), np.zeros((6, 3), np.int64), 3, np.arange(6)
    visits, slow = returning.PersonalVisits.in_order(*columns), returning.FADING[:, 2]
    # At each horizon, the ages of the visits that each outcome followed, and of those in cell 0.
    for horizon, ages in [
        (1, {0: ([1], []), 1: ([5], [5]), 2: ([4, 2], [2]), 3: ([3], [])}),
        (2, {0: ([2], [2]), 1: ([], []), 2: ([5], [5]), 3: ([4, 3], [])}),
    ]:
        own = returning.own_candidates(visits, np.array([5]), np.full((1, 4), 0.25), horizon)
        counts = np.expm1(own.inputs[0, :4][:, [2, 5]]) / 3
        expected = [[slow[some].sum() for some in ages[cell]] for cell in own.cells[0, :4]]
        np.testing.assert_allclose(counts, expected, rtol=1e-5)
        assert (own.cells[0, 4:] == -1).all()


def test_tracks_that_never_return_get_no_network():
    visits = commuters(range(30), days=1).query("step < 4")
    assert MovementModel(**SHORT).fit(visits)._fitted().model.returns is None


def test_the_shared_forecast_knows_the_time_of_day():
    rng = np.random.default_rng(0)
    daypart, weekend = rng.choice([6, 12, 18], 300), rng.integers(2, size=300)
    goal = np.where(weekend, "park", np.where(daypart == 12, "cafe", "office"))
    first = pd.DataFrame({"daypart": daypart, "weekend": weekend, "step": 0, "cell": "station"})
    visits = pd.concat([first, first.assign(step=1, cell=goal)]).reset_index(names="track_id")
    forecasts = MovementModel(chains=1, sweeps=20).fit(visits).predict(visits[:300])
    assert forecasts.next_cell.tolist() == goal.tolist()
