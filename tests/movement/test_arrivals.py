"""`predict` with `reach`, and the filter's arrivals, where the right probability is known."""

import glob
import runpy
import sys

import numpy as np
import pandas as pd
import pytest

import wayfold
from wayfold import WayfoldError
from wayfold.cli.commands import app

# The first cell alone tells these apart, and it is out of sight by the time that they part.
BUYER = [("fruit", 10), ("a", 10), ("b", 10), ("c", 10), ("queue", 100), ("tills", 10)]
BROWSER = [("toys", 10), ("a", 10), ("b", 10), ("c", 10), ("door", 10)]


def visits_of(trips, spread=0.0):
    rng = np.random.default_rng(0)
    rows = [
        (track, step, cell, rng.normal(np.log(seconds), spread))
        for track, trip in enumerate(trips)
        for step, (cell, seconds) in enumerate(trip)
    ]
    return pd.DataFrame(rows, columns=["track_id", "step", "cell", "log_dwell"])


@pytest.fixture(scope="module")
def run(local_ray, tmp_path_factory):
    days = [visits_of([BUYER, BROWSER] * 500, spread=0.1)] * 2
    return wayfold.fit(days, out=tmp_path_factory.mktemp("run"), chains=1, sweeps=30)


def chances(run, trips, reach, within):
    table = wayfold.predict(run, visits_of(trips), reach=reach, within=within)
    assert table.column_names == ["track_id", "step", "probability"]
    return table["probability"].to_numpy()


def following(run, trip):
    track = wayfold.load(run).filter()
    for visit in visits_of([trip]).to_dict("records"):
        track.update(visit)
    return track


def test_the_time_counts_from_the_end_of_the_visit(run):
    assert run["tracks"] == 2000
    assert chances(run, [BUYER], "c", 15) == pytest.approx([0, 1, 1, 0, 0, 0], abs=0.05)
    assert chances(run, [BUYER], "c", 5) == pytest.approx([0, 0, 1, 0, 0, 0], abs=0.05)
    assert chances(run, [BUYER], "tills", 60) == pytest.approx([0, 0, 0, 0, 1, 0], abs=0.05)


def test_where_a_track_has_been_is_remembered(run):
    """The rate from cell b is a half for both."""
    buyer, browser = (chances(run, [trip[:3]], "queue", 60)[-1] for trip in (BUYER, BROWSER))
    assert buyer > 0.8
    assert browser < 0.2


def test_a_forecast_uses_the_past_of_its_own_track_alone(run):
    strange = [("a", 3), ("nowhere", 1e6), ("b", 10), ("b", 10)]
    together = chances(run, [strange, BROWSER, BUYER], "queue", 25)
    assert ((together >= 0) & (together <= 1)).all()
    stepped = [following(run, BUYER[:count]).arrival("queue", 25) for count in range(1, 7)]
    assert stepped == pytest.approx(together[-6:], abs=1e-12)


def test_a_visit_that_is_still_going_on(run):
    track = following(run, BUYER[:4])
    before = track.forecast()
    found = [track.arrival("tills", 30, now_in="queue", elapsed=it) for it in (0, 70, 110, 1e5)]
    assert found[0] < 0.05
    assert found[1] == pytest.approx(0.5, abs=0.15)  # half of the waits are under 100 s
    assert found[2] > 0.75
    assert 0 <= found[3] <= 1
    hopeless = [track.arrival("a", 5, now_in="queue", elapsed=80 + it / 3) for it in range(30)]
    assert wayfold.expected_arrivals(hopeless).high == 0
    assert track.forecast() == before
    assert wayfold.load(run).filter().arrival("b", 60, now_in="toys", elapsed=3) > 0.95


def test_mistakes_are_explained(run):
    for options, cause in [
        ({"reach": "tills"}, "together"),
        ({"reach": "tils", "within": 9}, "No cell is named tils.*such as: tills"),
        ({"reach": "tills", "within": -1}, "`within=` cannot be -1"),
    ]:
        with pytest.raises(WayfoldError, match=cause):
            wayfold.predict(run, visits_of([BUYER]), **options)
    with pytest.raises(WayfoldError, match="seconds so far in now_in"):
        following(run, BUYER).arrival("tills", 30, elapsed=5)


def test_a_fit_that_was_stored_without_habits_forecasts_arrivals(repository):
    run = repository / "tests" / "storage" / "fit_format_1"
    following = wayfold.predict(run, run / "visits.parquet")[0:1].to_pylist()[0]
    found = wayfold.predict(run, run / "visits.parquet", reach=following["next_cell"], within=1e-3)
    assert found["probability"][0].as_py() == pytest.approx(following["probability"], abs=0.05)


def test_a_fit_of_carts_stored_in_format_1_still_forecasts(repository):
    """Never regenerate these files. They hold habits, named zones and a rule for trips."""
    run = repository / "tests" / "storage" / "carts_format_1"
    zones = ["fruit"] * 10 + ["a"] * 10 + ["b"] * 10 + ["park"] * 400 + ["toys"] * 10 + ["a"] * 10
    export = pd.DataFrame({"cart": "7", "time": range(len(zones)), "zone": zones})
    found = wayfold.predict(run, export, reach="queue", within=60)
    assert found["track_id"].to_pylist() == ["7", "7", "7", "7#2", "7#2"]
    assert found["probability"].to_pylist() == pytest.approx(
        [0.635222, 0.694148, 0.629348, 0.332765, 0.375891], abs=1e-5
    )
    assert wayfold.flows(run / "visits.parquet", after="c")["count"].to_pylist() == [30, 30]


def test_the_tutorial_runs_as_it_is_written(local_ray, repository, snippets, tmp_path, monkeypatch):
    """But on two carts, and with a short fit."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "quick.toml").write_text("chains = 1\nsweeps = 10\nmax_states = 3\nheld_out = 0")
    for snippet in snippets("docs/store-tutorial.md"):
        program, *words = snippet
        if isinstance(snippet, str):
            exec(snippet, names := {})
        elif program == "python":
            monkeypatch.setattr(sys, "argv", [*words, "2"])
            runpy.run_path(repository / words[0])
        else:
            words = [found for word in words for found in glob.glob(word) or [word]]  # noqa: PTH207
            app(words + ["--config", "quick.toml"] * (words[0] == "fit"), standalone_mode=False)
    assert 5 < sum(names["chances"]) < 25
    assert pd.read_csv("flows.csv").next_cell[0] == "pasta@0"
    changes = pd.read_parquet("runs/display/changes.parquet").query("changed & measure == 'reach'")
    assert {"aisle 8a@0", "aisle 10b@0"} <= set(changes.cell)
