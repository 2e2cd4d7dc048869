"""The noise takes no seed, so the limits here are five of its deviations or more."""

import json
import tomllib

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import wayfold
from wayfold import WayfoldError
from wayfold.envs.city import simulate_city
from wayfold.movement.release_input import ReleaseInput
from wayfold.tracks.visit_files import read_visits

SECRET = "x77y55"


def walks(n_tracks, **columns):
    """Raw tracks through 10 m cells. All go east, and every third then turns north."""
    track, time = np.arange(n_tracks).repeat(8), np.tile(np.arange(8) * 3.7, n_tracks)
    way = 1.5 + time
    turned = np.where(track % 3 == 0, (way - 13.5).clip(min=0), 0)
    fixes = pd.DataFrame({"track_id": track, "time": time, "x": way - turned, "y": 5 + turned})
    return fixes.assign(**columns)


def with_loner(fixes):
    return pd.concat([fixes, walks(1).assign(track_id=-1, x=lambda it: it.x + 770, y=555)])


def own_visits(routes):
    rows = [(track, *visit) for track, cells in enumerate(routes) for visit in enumerate(cells)]
    return pd.DataFrame(rows, columns=["track_id", "step", "cell"])


def all_content(folder):
    """Return every file's bytes, and what its Parquet holds once it is decoded."""
    tables = [pq.read_table(path) for path in folder.glob("*.parquet")]
    decoded = "".join(f"{table.to_pydict()}{table.schema.metadata}" for table in tables)
    return "".join(path.read_text("latin1") for path in folder.iterdir()) + decoded


@pytest.fixture(scope="module")
def visits(tmp_path_factory):
    path = tmp_path_factory.mktemp("owner") / "secret-name.parquet"
    fixes = with_loner(walks(3000))
    wayfold.summarise(fixes, cell=10, window=(-50, -50, 900, 900), out=path)
    table = pq.read_table(path)  # As if that window, which reaches the loner, had been measured.
    about = json.loads(table.schema.metadata[b"wayfold"])
    del about["grid"]["is_window_given"]
    pq.write_table(table.replace_schema_metadata({"wayfold": json.dumps(about)}), path)
    return path


@pytest.fixture(scope="module")
def run(visits, tmp_path_factory):
    return wayfold.release(visits, epsilon=1, out=tmp_path_factory.mktemp("public") / "run")


def test_the_counts_are_near_the_true_ones(run):
    def table(name, *keys):
        return (
            pd.read_parquet(run.path / f"{name}.parquet")
            .fillna({"next_cell": ""})
            .set_index([*keys])
        )

    near = {name: 3 * margin for name, margin in run.margins.items()}
    true = {"x0y0": 3000, "x1y0": 3000, "x1y1": 1000, "x2y0": 2000}
    assert table("cells", "cell").visits.to_dict() == pytest.approx(true, abs=near["visits"])
    assert table("cells", "cell").tracks.to_dict() == pytest.approx(true, abs=near["tracks"])
    flows = table("flows", "cell", "next_cell").moves
    assert flows["x1y0", "x1y1"] == pytest.approx(1000, abs=near["flows"])
    assert flows["x2y0", ""] == pytest.approx(2000, abs=near["flows"])
    lengths = table("lengths", "min_visits")
    assert lengths.tracks[3] == pytest.approx(3000, abs=near["lengths"])
    assert lengths.index[~lengths.mostly_noise][0] in (1, 2, 3)
    assert lengths.mostly_noise.mean() > 0.5
    dwell = table("dwell", "cell").loc[["x1y0"]].sort_values("visits").iloc[-1]
    assert dwell.min_seconds < 10 < np.nan_to_num(dwell.max_seconds, nan=np.inf)
    assert dwell.visits == pytest.approx(3000, abs=near["dwell"])


def test_nothing_of_the_loner_or_the_input_is_in_any_byte(run, visits):
    content = all_content(run.path)
    assert SECRET in all_content(visits.parent)
    for private in (
        SECRET,
        "secret-name",
        str(visits.parent),
        '"fixes"',
        "digest",
        "support",
        "seed =",
    ):
        assert private not in content
    real, shared = read_visits(visits).spec, read_visits(run).spec
    assert shared.matches(real)
    assert shared.window == (-10, -10, 40, 30)
    assert real.cleaning.interval == pytest.approx(3.7) != shared.cleaning.interval
    assert tomllib.loads((run.path / "config.toml").read_text()).keys() == {
        *("epsilon", "delta", "cells", "floor_plan")
    }
    assert (run.unit, run.epsilon, run.delta) == ("track", 1, 1e-7)
    assert "The unit is a track" in run.report.read_text()


def test_two_owners_releases_differ_pool_and_show_no_change(run, visits, tmp_path, caplog):
    caplog.set_level("INFO", "wayfold")
    other = wayfold.release(visits, epsilon=1, out=tmp_path / "other")
    assert "frequent routes" in caplog.text
    assert "frequent routes" not in all_content(other.path)
    assert not pq.read_table(run.path / "cells.parquet").equals(
        pq.read_table(other.path / "cells.parquet")
    )
    flows = wayfold.flows(run, other.path / "visits.parquet", after="x1y0").to_pydict()
    assert flows["next_cell"][:2] == ["x2y0", "x1y1"]
    assert flows["count"][:2] == pytest.approx([4000, 2000], abs=600)
    assert not wayfold.diff(run, other, out=tmp_path / "diff").changed


@pytest.mark.slow
def test_a_model_of_pooled_releases_forecasts_raw_tracks(run, visits, tmp_path):
    other = wayfold.release(visits, epsilon=1, out=tmp_path / "other")
    model = wayfold.MovementModel(chains=1, sweeps=20).fit([run, other])
    found = model.predict(walks(3))
    assert found.next_cell[found.step == 1].tolist() == ["x1y1", "x2y0", "x2y0"]
    assert model.save(tmp_path / "fit").tracks == run.synthetic_tracks + other.synthetic_tracks
    again = wayfold.summarise(walks(3), grid=run.path / "visits.parquet")
    assert read_visits(again).spec.cleaning.interval == pytest.approx(3.7)
    assert wayfold.describe(run, out=tmp_path / "described").report.exists()


@pytest.mark.slow
def test_the_loner_is_in_none_of_a_hundred_releases(tmp_path):
    visits = own_visits([["door", "till"]] * 500 + [["door", SECRET, f"{SECRET}b", SECRET]])
    for _ in range(100):
        run = wayfold.release(visits, epsilon=1, out=tmp_path / "run", overwrite=True)
        assert SECRET not in all_content(run.path)


def test_a_person_with_many_tracks_is_one_unit_and_cannot_change_a_type(tmp_path):
    visits = own_visits([["1", "2"]] * 1000 + [["1", "office"]] * 1000)
    run = wayfold.release(
        visits.assign(person=visits.track_id.clip(upper=1000)), epsilon=1, out=tmp_path / "run"
    )
    cells = pq.read_table(run.path / "cells.parquet")
    assert run.unit == "person"
    assert cells["cell"].to_pylist() == [1, 2]
    assert cells["visits"].to_pylist() == pytest.approx([1000, 1000], abs=3 * run.margins["visits"])


def test_a_public_list_is_released_whether_or_not_anybody_came(tmp_path):
    visits = own_visits([["door", "till"]] * 500)
    run = wayfold.release(visits, epsilon=1, cells=["roof", "yard"], out=tmp_path / "run")
    assert pq.read_table(run.path / "cells.parquet")["cell"].to_pylist() == ["roof", "yard"]
    assert "selection" not in run.shares
    assert "hold only about" in run.warnings[0]


def test_the_budget_refuses_before_anything_is_written(tmp_path):
    own_visits([["door", "till"]] * 900).to_csv(path := tmp_path / "visits.csv", index=False)
    wayfold.release(path, epsilon=0.75, budget=1, out=tmp_path / "first")
    with pytest.raises(WayfoldError, match=r"`epsilon=0\.25` or less"):
        wayfold.release(path, epsilon=0.5, out=tmp_path / "second")
    with pytest.raises(WayfoldError, match="pass the budget"):
        wayfold.release(path, epsilon=0.5, budget_record=tmp_path / "new", out=tmp_path / "second")
    with pytest.raises(WayfoldError, match="too few tracks"):
        wayfold.release(path, epsilon=0.01, out=tmp_path / "second")
    assert len(json.loads((tmp_path / "visits.csv.budget.json").read_text())["releases"]) == 1
    assert {it.name for it in tmp_path.iterdir()} == {
        "visits.csv",
        "visits.csv.budget.json",
        "first",
    }


def test_the_number_of_tracks_that_a_refusal_asks_for_is_enough(tmp_path):
    route = [f"room {number}" for number in range(9)]
    with pytest.raises(
        WayfoldError, match=r"about \d+ tracks like these, and there are 20"
    ) as error:
        wayfold.release(own_visits([route] * 20), epsilon=1, out=tmp_path / "run")
    needed = int(str(error.value).split("about ")[1].split()[0])
    assert wayfold.release(own_visits([route] * needed), epsilon=1, out=tmp_path / "run").cells == 9


def test_unlinked_people_are_refused_until_they_are_linked_or_tracks_are_asked_for():
    def summarised(**options):
        fixes = walks(12, card=lambda it: it.track_id // 3)
        return read_visits(wayfold.summarise(fixes, cell=10, person_column="card", **options))

    unlinked, linked = summarised(), summarised(keep_people=True, features="paper")
    with pytest.raises(WayfoldError, match="`keep_people=True`"):
        ReleaseInput.of([unlinked], None)
    with pytest.raises(WayfoldError, match="in several of these files"):
        ReleaseInput.of([linked, linked], None)
    assert ReleaseInput.of([unlinked], "track").unit == "track"
    real = ReleaseInput.of([linked], None)
    assert np.bincount(real.people).tolist() == [3] * 4
    assert np.array_equal(real.symbols, ReleaseInput.of([unlinked], "track").symbols)
    assert real.spec.matches(unlinked.spec)


def test_zones_are_public_and_found_places_are_refused(tmp_path):
    (tmp_path / "zones.csv").write_text("name,x0,y0,x1,y1\nwest,0,0,15,9\nvault,0,20,5,25\n")
    visits = read_visits(wayfold.summarise(walks(3), zones=tmp_path / "zones.csv"))
    assert {*ReleaseInput.of([visits], None).public_cells(()).listed} == {
        "west",
        "vault",
        "elsewhere",
    }
    places = wayfold.summarise(simulate_city(2, 1, interval=240), places=True, keep_people=True)
    with pytest.raises(WayfoldError, match="found from the tracks"):
        wayfold.release(places, epsilon=1, out=tmp_path / "run")


TABLE = pa.Table.from_pandas(own_visits([["a", "b"]] * 3))


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([], {}, "no visits"),
        ([TABLE], {"seed": 0}, "Unknown setting seed"),
        ([TABLE], {"epsilon": 0}, "epsilon cannot be 0"),
        ([TABLE], {"delta": 0.5}, "delta cannot be"),
        ([TABLE], {"budget": 2}, "`budget_record=`"),
        ([TABLE], {"unit": "person"}, "`keep_people=True`"),
        ([TABLE, TABLE], {}, "same visits"),
        ([TABLE.append_column("person", [range(6)])], {}, "more than one person"),
        (["run/visits.csv"], {"overwrite": True}, "for publishing"),
    ],
)
def test_bad_input_gets_a_message_and_no_folder(tmp_path, monkeypatch, inputs, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(WayfoldError, match=message):
        wayfold.release(*inputs, **{"epsilon": 1, "out": "run"} | options)
    assert not [*tmp_path.iterdir()]


@pytest.mark.slow
def test_the_command(run_wayfold, tmp_path):
    own_visits([["<b>door", "till"]] * 600).to_csv(tmp_path / "visits.csv", index=False)
    done = run_wayfold("release", "visits.csv", "--epsilon", 1, "--budget", 1.5, "--out", "run")
    assert done.returncode == 0, done.stderr
    assert "epsilon 1 of 1.5" in done.stdout
    assert "&lt;b&gt;door" in (tmp_path / "run" / "report.html").read_text()
    refused = run_wayfold("release", "visits.csv", "--epsilon", 1, "--out", "again")
    assert refused.returncode == 2
    assert "--budget" in refused.stderr
