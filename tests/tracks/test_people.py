"""Which rows make one track, and whose each trip is."""

import tempfile

import numpy as np
import pandas as pd
import pytest

from wayfold.tracks.database import scratch_database
from wayfold.tracks.fixes import gather
from wayfold.tracks.measuring import Measuring
from wayfold.tracks.recipe import new_recipe
from wayfold.tracks.settings import SummarySettings


def walk(lane, start=0, **labels):
    """40 s eastward, along the middle of a row of cells."""
    time = np.arange(41)
    return pd.DataFrame(labels | {"time": start + time, "x": time + 0.5, "y": 10 * lane + 5})


def round_trips(tag, people):
    """A trip of 40 s for each person, with 400 s of parking before and after it."""
    time = np.arange(440 * len(people) + 400)
    x = 25 - np.abs(np.maximum(time % 440, 400) - 420)
    named = np.where(x > 5, np.array([*people, None])[time // 440], None)
    return pd.DataFrame({"cart_id": tag, "customer": named, "time": time, "x": x, "y": 5})


def people(*sources, **options):
    """For each trip, its person's name, or else a number."""
    settings = SummarySettings(cell=10, **options)
    with scratch_database() as database:
        store = gather(database, sources, settings)
        list(measuring := Measuring(store, new_recipe(store, settings)))
    names = dict(enumerate(store.person_names))
    pairs = zip(measuring.person_numbers(), measuring.people().tolist(), strict=True)
    return [names.get(number, own) for number, own in pairs]


@pytest.mark.parametrize(
    "column", ["person_id", "User", "userId", "visitor", "Patient ID", "device_id", "taxi_id"]
)
def test_a_person_column_is_recognised_across_files(column):
    trips = [walk(at, 100 * at, trip_id=at, **{column: name}) for at, name in enumerate("abab")]
    assert people(pd.concat(trips[:3]), trips[3]) == list("abab")


def test_a_cart_is_no_person():
    assert people(pd.concat(walk(at, trip=at, cart_id=1) for at in range(3))) == [0, 1, 2]


def test_the_pieces_of_one_id_are_one_person():
    assert people(walk(0, id="a"), walk(1, 900, id="a"), walk(2, id="b")) == [0, 0, 1]


def test_a_missing_name_splits_no_track():
    named = walk(0, trip=1, user="a").assign(user=lambda it: it.user.where(it.time % 7 > 0))
    assert people(pd.concat([named, walk(1, trip=2, user=None)])) == ["a", 1]


def test_each_trip_of_a_reused_tag_is_another_person_unless_the_id_is_a_persons():
    given = round_trips("a", "abc").drop(columns="customer")
    assert people(given, split_idle=300) == [0, 1, 2]
    assert people(given.rename(columns={"cart_id": "user_id"}), split_idle=300) == ["a"] * 3


@pytest.mark.parametrize("only_at_the_till", [False, True])
def test_a_person_column_says_whose_each_trip_of_a_reused_tag_is(only_at_the_till):
    given = pd.concat([round_trips(1, "aba"), round_trips(2, ["c", None, "a"])])
    if only_at_the_till:
        given["customer"] = given.customer.where(given.x == 25)
    assert people(given, split_idle=300) == ["a", "b", "a", "c", 3, "a"]


def test_fixes_are_in_no_file_with_a_name(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with scratch_database() as database:
        store = gather(database, [walk(0)], SummarySettings())
        assert len(next(store.batches()).x) == 41
        assert not [path for path in tmp_path.rglob("*") if path.is_file()]
