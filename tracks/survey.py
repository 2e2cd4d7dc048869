"""All of an owner's tracks as trips, with what a report shows of their preparation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..algorithms.destinations.steps import Trips
from ..errors import WayfoldError
from ..progress import report_progress
from .database import scratch_database
from .fixes import Fixes, FixStore, check_times_advance, gather
from .preparation import Preparation, new_preparation
from .recipe import in_metres
from .settings import TripSettings
from .sources import Source
from .tally import Tally, list_causes
from .trips import Prepared, prepare

DRAWN = 150_000  # fixes


@dataclass(frozen=True)
class Survey:
    preparation: Preparation
    tally: Tally
    trips: Trips
    sources: NDArray[np.int32]  # of each step
    people: NDArray[np.int64]  # of each step
    stops: NDArray[np.float64]  # (stays, 3) spots
    seconds: NDArray[np.float64]  # (stays,)
    silent: NDArray[np.bool_]  # (stays,) found as a gap in time
    raw: Fixes  # the first tracks, as read
    filtered: Fixes  # the same, once clean
    begins: NDArray[np.bool_]  # of each filtered fix


def survey_tracks(sources: Sequence[Source], settings: TripSettings) -> Survey:
    with scratch_database() as database:
        store = gather(database, sources, settings)
        check_times_advance(store)
        preparation, source_of = new_preparation(store, settings), store.sources()
        dropped, done, tracks = store.dropped.copy(), 0, 0
        trips, found, drawn = [], [], None
        for batch in store.batches():
            done += len(batch.time)
            batch = in_metres(batch, preparation.crs)
            raw = batch.select(np.arange(min(DRAWN, len(batch.time))))
            if part := prepare(batch, preparation, dropped):
                owners = part.filtered.track[part.begins]
                tracks += len(np.unique(owners))
                trips.append(part.trips)
                origins = source_of[owners][part.trips.steps.tracks]
                found.append(
                    (
                        origins,
                        _people(part, store),
                        part.stops,
                        part.stays.seconds,
                        part.stays.silent,
                    )
                )
                shown = np.flatnonzero(part.filtered.track <= raw.track[-1])[:DRAWN]
                drawn = drawn or (raw, part.filtered.select(shown), part.begins[shown])
            report_progress("Preparing", done, int(store.sizes.sum()), "fixes")
    if not drawn:
        raise WayfoldError(
            f"The tracks are too short: nothing is left of {store.rows_read:,} fixes "
            f"({list_causes(dropped)}). Check --id-column and --window, or raise --max-gap."
        )
    whole = Trips.joined(trips)
    splits = int(whole.steps.begins.sum()) - tracks
    tally = Tally(fixes=store.rows_read, dropped=dict(+dropped), splits=splits)
    origins, people, stops, seconds, silent = map(np.concatenate, zip(*found, strict=True))
    return Survey(preparation, tally, whole, origins, people, stops, seconds, silent, *drawn)


def _people(part: Prepared, store: FixStore) -> NDArray[np.int64]:
    """Each step's person. The pieces of one id are one person."""
    covered = part.trips.weights.astype(np.int64)
    fixes, at = part.filtered, np.cumsum(covered) - covered
    people = fixes.track[at] if store.people is None else store.people[fixes.track[at]]
    named = fixes.person[at] if len(fixes.person) else -1
    return np.where(named >= 0, named, people).astype(np.int64)
