"""Raw tracks to visits. Memory follows the longest track and the visits, not the fixes."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..errors import WayfoldError
from ..progress import report_progress
from .cleaning import keep_inside, split_tracks
from .database import scratch_database
from .features import SECONDS, chosen_features, coarse_features, measure
from .fixes import Fixes, FixStore, gather
from .identities import kept_ids, unrevealing_order
from .recipe import Recipe, in_metres, new_recipe
from .segmentation import cut_into_visits
from .settings import SummarySettings
from .smoothing import denoise
from .sources import Source
from .visits import Tally, Visits, list_causes

PATH_POINTS = 16


class Measured(NamedTuple):
    """One entry per visit."""

    track: NDArray
    first: NDArray  # of a piece of track
    code: NDArray
    floor: NDArray
    measures: NDArray
    paths: NDArray


def summarise_tracks(
    sources: Sequence[Source],
    settings: SummarySettings,
    recipe: Recipe | None = None,
    *,
    with_paths: bool = False,
) -> Visits:
    """Follow `recipe`, or make one that suits the tracks."""
    with scratch_database() as database:
        store = gather(database, sources, settings)
        check_times_advance(store)
        recipe = recipe or new_recipe(store, settings)
        whole, tally = measure_visits(store, recipe, with_paths=with_paths)
    table, order = _tabulate(whole, store, recipe, settings.keep_ids)
    return Visits(table, recipe, tally, whole.paths[order] if with_paths else None)


def measure_visits(store: FixStore, recipe: Recipe, *, with_paths: bool) -> tuple[Measured, Tally]:
    if store.geographic != (recipe.crs is not None):
        now, then = ("degrees", "metres") if store.geographic else ("metres", "degrees")
        raise WayfoldError(f"The tracks are in {now}, and the saved grid is for {then}.")
    parts, dropped, done = [], store.dropped.copy(), 0
    for batch in store.batches():
        done += len(batch.time)
        batch = in_metres(batch, recipe.crs)
        if part := _summarise_batch(batch, store.floors, recipe, dropped, with_paths):
            parts.append(part)
        report_progress("Summarising", done, int(store.sizes.sum()), "fixes")
    if not parts:
        raise WayfoldError(
            f"No visit is left of {store.rows_read:,} fixes ({list_causes(dropped)}). "
            "Check --id-column, --window and --max-gap, or that the grid is of this place."
        )
    whole = Measured(*map(np.concatenate, zip(*parts, strict=True)))
    splits = int(whole.first.sum()) - len(np.unique(whole.track))
    return whole, Tally(fixes=store.rows_read, dropped=dict(+dropped), splits=splits)


def name_cells(visits: Measured, floors: list[str], recipe: Recipe) -> tuple[list[str], NDArray]:
    """The distinct cells, and each visit's place among them."""
    codes, code_of = np.unique(visits.code, return_inverse=True)
    cells, cell_of = np.unique(code_of * len(floors) + visits.floor, return_inverse=True)
    names = [
        recipe.places.name(int(codes[code])) + (f"@{name}" if (name := floors[floor]) else "")
        for code, floor in zip(*np.divmod(cells, len(floors)), strict=True)
    ]
    return names, cell_of


def check_times_advance(store: FixStore) -> None:
    (advances,) = store.database.sql(
        "SELECT count(*) FROM fixes JOIN tracks USING (track) WHERE time > began"
    ).fetchall()[0]
    if not advances and store.sizes.max() > 1:
        raise WayfoldError(
            "All the fixes of each track have the same time, so no visit has a duration. "
            "Export the tracks with their real times, or check --time-column and --id-column."
        )


def _summarise_batch(
    fixes: Fixes, floors: list[str], recipe: Recipe, dropped: Counter[str], with_paths: bool
) -> Measured | None:
    places, cleaning = recipe.places, recipe.cleaning
    fixes, begins = split_tracks(*keep_inside(fixes, recipe.window, dropped), cleaning, dropped)
    if not len(begins):
        return None
    margins = np.minimum(0.7 * denoise(fixes, begins, cleaning, places.scale), places.scale / 4)
    cuts = cut_into_visits(fixes, begins, margins, partial(places.locate, floors=floors))
    corners = places.frames(cuts.code)[:, :2]
    last = np.append(cuts.start[1:], len(begins)) - 1
    shown = np.linspace(cuts.start, last, PATH_POINTS * with_paths, axis=1).round().astype(int)
    paths = np.stack([fixes.x[shown], fixes.y[shown]], axis=-1) - corners[:, None]
    return Measured(
        fixes.track[cuts.start],
        begins[cuts.start],
        cuts.code,
        fixes.floor[cuts.start],
        measure(fixes, begins, cuts, corners, cleaning),
        paths.astype(np.float32),
    )


def _tabulate(
    visits: Measured, store: FixStore, recipe: Recipe, keep_ids: bool
) -> tuple[pa.Table, NDArray]:
    names, cell_of = name_cells(visits, store.floors, recipe)
    sizes = recipe.places.frames(visits.code)[:, 2]
    features = chosen_features(recipe.features, visits.measures, sizes)
    piece, starts = np.cumsum(visits.first) - 1, np.flatnonzero(visits.first)
    steps = np.arange(len(piece)) - starts[piece]
    if keep_ids:
        ids = pa.array(kept_ids(store.tracks, visits.track[starts])).take(piece)
        order = np.arange(len(piece))
    else:
        shown = [visits.code, visits.floor, *coarse_features(visits.measures, sizes).values()]
        ids = unrevealing_order(starts, steps, shown, visits.measures[:, SECONDS])[piece]
        order = np.argsort(ids, kind="stable")
    keys = {"track_id": ids, "step": steps, "cell": pa.array(names).take(cell_of)}
    return pa.table(keys | features).take(order), order
