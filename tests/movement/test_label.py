"""Journey types and patterns: in the fit's result and report, and from `label`."""

import stat

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

import wayfold
from wayfold import MovementModel, WayfoldError
from wayfold.envs.store import simulate_store

SHORT = {"chains": 1, "sweeps": 4}


def visits_of(routes):
    """A route is a list of cells, and one that ends in `!` lasts for a minute, not two seconds."""
    rows = [(track, *visit) for track, route in enumerate(routes) for visit in enumerate(route)]
    visits = pd.DataFrame(rows, columns=["track_id", "step", "cell"])
    log_dwell = np.log(np.where(visits.cell.str.endswith("!"), 60, 2))
    return visits.assign(cell=visits.cell.str.rstrip("!"), log_dwell=log_dwell)


BREAD = "door! elsewhere bread! elsewhere toys elsewhere till!"
CAFE = "door! elsewhere cafe! elsewhere cafe! elsewhere toys! elsewhere exit!"
SHOP = visits_of([BREAD.split()] * 12 + [CAFE.split()] * 8)


def test_the_stores_habits_are_its_journey_types_also_for_new_shoppers():
    visits = wayfold.summarise(simulate_store(80, rate=1), cell=5)
    model, tracks = MovementModel(max_states=8, **SHORT).fit(visits), simulate_store(40, seed=1)
    labels = model.label(tracks.to_pandas())
    assert list(labels) == ["track_id", "step", "pattern", "probability", "journey"]
    journeys = labels.groupby(labels.track_id.astype(int)).journey
    assert (journeys.nunique() == 1).all()
    assert set(labels.journey) == {1, 2, 3, 4}
    habits = tracks.to_pandas().groupby("track_id").habit.first()
    assert adjusted_rand_score(habits, journeys.first()) > 0.9
    assert labels.pattern.min() == 1
    assert labels.probability.between(0, 1).all()


def test_the_report_leads_with_routes_that_pass_over_corridors(run_wayfold, tmp_path):
    run = MovementModel(**SHORT).fit(SHOP).save(tmp_path / "run")
    assert [(it.share, it.route, it.visits, it.seconds) for it in run.journeys] == [
        (0.6, ["door", "bread", "toys", "till"], 7, 190),
        (0.4, ["door", "cafe", "toys", "exit"], 9, 310),
    ]
    page = run.report.read_text()
    assert page.index("door → bread → toys → till") < page.index("<h2>Patterns")
    assert '<td>door</td><td class="text">bread</td><td>12</td><td>60.0%' in page
    assert '<td class="text">elsewhere' not in page
    assert "R-hat" not in page

    SHOP.to_csv(tmp_path / "visits.csv")
    done = run_wayfold("label", "run", "visits.csv", "--out", "labels.csv")
    assert done.returncode == 0, done.stderr
    labels = pd.read_csv(tmp_path / "labels.csv")
    assert labels.journey.tolist() == (1 + (SHOP.track_id >= 12)).tolist()
    shares = labels.pattern.value_counts(normalize=True).sort_index()
    assert shares.tolist() == pytest.approx([pattern.share for pattern in run.patterns])
    assert stat.S_IMODE((tmp_path / "labels.csv").stat().st_mode) == 0o600


def test_a_model_of_stops_forecasts_the_next_stop(tmp_path):
    fitted = MovementModel(skip="elsewhere", min_stay=10, **SHORT).fit(SHOP)
    model, visits = wayfold.load(fitted.save(tmp_path / "run")), SHOP.query("track_id in (0, 12)")
    forecasts = model.predict(visits).fillna({"next_cell": "left"})
    assert forecasts.step.tolist() == [0, 2, 6, 0, 4, 6, 8]
    assert " ".join(forecasts.next_cell) == "bread till left bread toys exit left"
    track, live = model.filter(), []
    track.update({"cell": "elsewhere", "log_dwell": 0})
    assert sum(track.forecast().values()) == pytest.approx(1)
    for visit in visits.query("track_id == 12").to_dict("records"):
        track.update(visit)
        live.append(track.likeliest()[1])
    assert [live[0], *live[4::2]] == pytest.approx(forecasts.probability[3:].tolist())
    assert live[1] == live[0]
    labels = model.label(visits)
    assert labels.step[labels.pattern.notna()].tolist() == [0, 2, 6, 0, 2, 3, 4, 6, 8]  # 3: flicker
    assert labels.journey.tolist() == [1] * 7 + [2] * 9
    with pytest.raises(WayfoldError, match="cannot tell when a track arrives"):
        model.predict(visits, reach="till", within=60)
    with pytest.raises(WayfoldError, match=r"passes over elsewhere.*no other visit"):
        model.predict(visits.query("cell == 'elsewhere'"))


def test_a_fit_stored_in_format_2_still_forecasts_and_says_why_it_has_no_labels(repository):
    """Never regenerate these files: they stand for those that users keep."""
    run = repository / "tests" / "storage" / "fit_format_2"
    forecasts = wayfold.predict(run, run / "visits.parquet", horizon=2)
    assert forecasts["next_cell"][30:33].to_pylist() == ["office", "home", "home"]
    assert forecasts["probability"].to_numpy().sum() == pytest.approx(244.564972, abs=1e-5)
    with pytest.raises(WayfoldError, match=r"earlier version.*Fit the visits again"):
        wayfold.label(run, run / "visits.parquet")


def test_a_fit_stored_in_format_3_still_forecasts_and_labels(repository):
    """Never regenerate these files. The model passes over a cell, and its people return."""
    run = repository / "tests" / "storage" / "fit_format_3"
    forecasts = wayfold.predict(run, run / "visits.parquet", horizon=2)
    assert forecasts["next_cell"][40:44].to_pylist() == ["cafe 1", "office", "office", "home 0"]
    assert forecasts["probability"].to_numpy().sum() == pytest.approx(86.88548, abs=1e-3)
    labels = wayfold.label(run, run / "visits.parquet")
    assert labels["pattern"][:6].to_pylist() == [1, None, 1, 2, None, 3]
    assert labels["journey"].to_numpy().sum() == 126
