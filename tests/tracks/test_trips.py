"""Stays and destinations, on tracks whose right answers are known by construction."""

from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import wayfold
from wayfold.tracks.database import scratch_database
from wayfold.tracks.ingest.load import load_fixes
from wayfold.tracks.options import TripOptions
from wayfold.tracks.stages.cleaning import in_metres
from wayfold.tracks.trips import label_trips, new_trip_spec
from wayfold.tracks.visit_files import read_visits
from wayfold.tracks.visit_trips import VisitTripSpec

KOBE = Path(__file__).parents[3] / "shared" / "data" / "kobe_visitors.parquet"


def errand(scale=1.0):
    """150 s at (40, 0), 100 s at (40, 30), silent for 400 s at (80, 30), and on to (80, 70)."""
    knots = [(0, 0, 0), (40, 40, 0), (190, 40, 0), (220, 40, 30), (320, 40, 30), (360, 80, 30)]
    seconds, x, y = np.transpose([*knots, (760, 80, 30), (800, 80, 70)])
    time = np.r_[0:361, 760:801]
    errors = np.random.default_rng(0).normal(0, 0.2, (2, len(time)))
    x, y = scale * (np.array([np.interp(time, seconds, it) for it in (x, y)]) + errors)
    return pd.DataFrame({"track_id": 1, "time": time, "x": x, "y": y})


def labelled(tracks, **arguments):
    with scratch_database() as database:
        options = TripOptions(**arguments)
        store = load_fixes(database, [tracks], options)
        spec = new_trip_spec(store, options)
        (batch,) = store.batches()
        return label_trips(in_metres(batch, spec.crs), spec, Counter()), store.tracks


@pytest.mark.parametrize("scale", [1, 12])
def test_a_hall_and_a_city_have_the_same_stays(scale):
    found, _ = labelled(errand(scale))
    assert found.stays.silent.tolist() == [False, True]
    np.testing.assert_allclose(found.stays.seconds, [150, 400], atol=6)
    at = np.searchsorted(found.filtered.time, [10, 100, 200, 270, 780])
    goals = [[40, 0], [40, 0], [80, 30], [80, 30], [80, 70]]
    np.testing.assert_allclose(found.destinations[at, :2] / scale, goals, atol=0.8)
    assert found.arrived[at].tolist() == [False, True, False, False, False]


def test_the_length_of_a_stay_is_a_setting():
    assert [len(labelled(errand(), stay=stay)[0].stay_positions) for stay in (60, 200, 500)] == [
        3,
        1,
        0,
    ]


def test_stray_fixes_do_not_end_a_stay():
    tracks = errand()
    tracks.loc[[110, 111], "y"] += 3
    np.testing.assert_allclose(labelled(tracks)[0].stays.seconds, [150, 400], atol=6)


def test_a_gap_that_resumes_elsewhere_is_no_stay():
    tracks = errand()
    tracks.loc[tracks.time > 700, "x"] -= 30
    found, _ = labelled(tracks)
    assert (len(found.stay_positions), found.begins.sum()) == (1, 2)


@pytest.mark.skipif(not KOBE.exists(), reason="the real tracks are not here")
def test_kobes_gaps_that_end_where_they_began_are_stays():
    found, names = labelled(KOBE)
    raw = pd.read_parquet(KOBE).sort_values(["track_id", "time"])
    raw["time"] = (raw.time - raw.groupby("track_id").time.transform("min")).dt.total_seconds()
    step = raw.groupby("track_id")[["time", "lat", "lon"]].diff()
    gaps = raw[(step.time > 120) & (np.hypot(111_000 * step.lat, 91_500 * step.lon) < 20)]
    fixes = found.filtered
    silent = found.arrived & np.roll(found.arrived, 1)
    staying = set(zip(np.array(names)[fixes.track[silent]], fixes.time[silent], strict=True))
    assert np.mean([gap in staying for gap in zip(gaps.track_id, gaps.time, strict=True)]) > 0.95


def test_a_visit_leads_to_the_next_stay_or_else_to_the_last_cell():
    table = {"track_id": [1] * 5 + [2] * 2, "step": range(7), "cell": list("abcdeba")}
    visits = read_visits(pa.table(table | {"log_dwell": np.log([5, 200, 100, 130, 5, 5, 500])}))
    spec = VisitTripSpec.of(visits, 120)
    assert (
        "".join(spec.cells[at] for at in spec.cell_indices(spec.trips(visits).destinations))
        == "bddeeaa"
    )


def test_default_visits_still_tell_a_stay_from_a_halt():
    visits = read_visits(wayfold.summarise(errand().assign(x=lambda it: it.x + 5), cell=10))
    spec = VisitTripSpec.of(visits, 120)
    stays = spec.steps(visits).positions[spec.steps(visits).staying]
    assert stays[:, 0].tolist() == [45, 85]
