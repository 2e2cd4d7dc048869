import json

import numpy as np
import pandas as pd
import pytest
import shapely
from sklearn.metrics import adjusted_rand_score

import wayfold
from wayfold import WayfoldError
from wayfold.envs.city import city_stays, simulate_city
from wayfold.movement.sharing import shared_spec
from wayfold.tracks.geometry.window import project
from wayfold.tracks.visit_files import read_visits

PEOPLE, DAYS = 20, 7


@pytest.fixture(scope="module")
def truth():
    return city_stays(PEOPLE, DAYS).to_pandas()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("places") / "visits.parquet"
    wayfold.summarise(
        simulate_city(PEOPLE, DAYS), places=True, keep_ids=True, features="paper", out=path
    )
    return path


def in_order(visits):
    return visits.astype({"track_id": int}).sort_values(["track_id", "step"])


def test_the_visits_are_the_true_stays(truth, saved):
    visits, about = in_order(pd.read_parquet(saved)), read_visits(saved)
    assert list(visits.columns) == ["track_id", "step", "cell", "log_dwell"]
    # Two places of the city may be nearer to each other than a place's radius.
    whole = visits.groupby("track_id").size() == truth.groupby("track_id").size()
    assert whole.mean() > 0.9
    found, true = (it[it.track_id.map(whole)] for it in (visits, truth))
    assert adjusted_rand_score(found.cell, true.place) > 0.95
    errors = np.exp(found.log_dwell.to_numpy()) - (true.end - true.start).dt.total_seconds()
    assert np.median(np.abs(errors)) <= 120  # the time between two fixes
    accounted = np.exp(visits.log_dwell).sum() + sum(about.tally.dropped_seconds.values())
    assert accounted == pytest.approx(about.tally.seconds, rel=1e-4)


def test_the_saved_grid_says_only_where_five_people_stay(truth, saved):
    spec = read_visits(saved).spec
    points = shapely.points(*project(spec.crs, truth.lon.to_numpy(), truth.lat.to_numpy()))
    people = [truth.person_id[shapely.dwithin(shape, points, 20)] for shape in spec.places.shapes]
    assert len(people) > 3
    assert min(map(pd.Series.nunique, people)) >= 5
    cells = set(pd.read_parquet(saved).cell)
    assert sum(cell.startswith("private ") for cell in cells) >= PEOPLE - 2
    assert "private" not in json.dumps(spec.model_dump())


def test_later_tracks_keep_the_public_places(saved):
    first = in_order(pd.read_parquet(saved))
    tracks = simulate_city(PEOPLE, DAYS).to_pandas().query("person_id < 3")
    later = in_order(wayfold.summarise(tracks, grid=saved, keep_ids=True).to_pandas())
    same, is_public = later.cell.to_numpy() == first.cell[: len(later)], later.cell.str[1] == "l"
    assert is_public.any()
    assert same.tolist() == is_public.tolist()


def test_a_shared_run_holds_only_the_places_that_it_names(truth):
    few = truth[truth.person_id < 3].drop(columns="place")
    spec = read_visits(wayfold.summarise(few, places=True)).spec
    assert (
        len(spec.places.zones) > 10
    )  # The visits of so few people are personal, and hide nothing.
    shared = shared_spec(spec, hides_cells=False, cells=["place 2"])
    assert [zone.name for zone in shared.places.zones] == ["place 2"]
    assert shared.matches(spec)
    assert not spec.matches(read_visits(wayfold.summarise(few[1:], places=True)).spec)


def test_tracks_that_never_stay():
    walk = pd.DataFrame({"time": np.arange(900), "x": 2.0 * np.arange(900), "y": 0})
    with pytest.raises(WayfoldError, match="No track stays anywhere"):
        wayfold.summarise(walk, places=True)
