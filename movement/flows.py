"""`wayfold flows`: where people go after a place, by counting. It needs no fit and no Ray."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..algorithms.cells import select_cells
from ..algorithms.phmm.habits import DWELL
from ..algorithms.privacy.gate import Gate, count_distinct
from ..core.errors import WayfoldError
from ..core.options import command
from ..core.progress import log, report_result
from ..tracks.ingest.sources import ELSEWHERE
from ..tracks.stages.segmentation import DWELL_STEPS
from ..tracks.stops import ROUNDING, choose_stop_rule, dwell_seconds, is_skipped, join_stays
from ..tracks.table_files import check_table_path, write_table
from ..tracks.visit_files import read_all_visits
from ..tracks.visits import Visits
from .options import FlowsOptions
from .sharing import log_if_personal

COLUMNS = ("next_cell", "count", "share", "tracks")
MAX_PRINTED = 5  # rows


@command(FlowsOptions)
def flows(options: FlowsOptions) -> pa.Table:
    """Count where people go after the place `after`.

    Only stays of over `min_stay` seconds count, at that place and after it: shorter visits are
    passed over, and so are the cells of `skip`. A move between two of the place's cells goes on
    with the same stay, and so does flicker between a zone and its surroundings.

    Returns
    -------
    pyarrow.Table
        A row for each `next_cell`, the commonest first, with its `count`, its `share` of all the
        stays at the place, and its number of `tracks`. A null cell means that the track has left.
        A row that fewer than `min_tracks` people support is left out.

    Examples
    --------
    >>> import pandas as pd
    >>> routes = [["door", "bread", "till"]] * 15 + [["door", "bread", "milk"]] * 5
    >>> rows = [(track, *visit) for track, cells in enumerate(routes) for visit in enumerate(cells)]
    >>> visits = pd.DataFrame(rows, columns=["track_id", "step", "cell"])
    >>> wayfold.flows(visits, after="bread").select(["next_cell", "share"]).to_pydict()
    {'next_cell': ['till', 'milk'], 'share': [0.75, 0.25]}
    """
    if not (sources := options.inputs):
        raise WayfoldError("There are no visits to count. Name at least one file.")
    out, overwrite = options.out, options.overwrite
    path = None if out is None else check_table_path(out, COLUMNS, sources, overwrite=overwrite)
    visits = read_all_visits(sources)
    rule = choose_stop_rule(visits, options)
    stays = join_stays(visits, rule).visits
    gate = stays.gate(options.min_tracks)
    counted, allowed = _count_flows(stays, is_skipped(stays, rule.skip), gate, options)
    table = counted.filter(allowed)

    if not len(counted):
        log.warning("No stay at that place is long enough. Lower `min_stay=`.")
    for row in table[:MAX_PRINTED].to_pylist():
        name = "(has left)" if row["next_cell"] is None else row["next_cell"]
        report_result(f"{row['share']:6.1%} {row['count']:>9,}  {name}")
    if table["next_cell"][:1].to_pylist() == [ELSEWHERE]:
        log.info(f"For the zones that come next, add `skip='{ELSEWHERE}'`.")
    if hidden := len(counted) - len(table):
        log.info(
            f"Rows left out, since fewer than {gate.min_people} people support them: {hidden:,}."
        )
    if path:
        write_table(path, table, personal=gate.is_personal)
        log_if_personal(gate, "table")
        log.info("Wrote %s.", path)
    return table


def _count_flows(
    visits: Visits, skipped: NDArray, gate: Gate, options: FlowsOptions
) -> tuple[pa.Table, NDArray]:
    """Return the whole table, and whether the gate allows each of its rows."""
    names, cells = visits.numbered_cells()
    inside = select_cells(names.to_pylist(), options.after, "`after=`")[cells]
    tracks, min_stay = visits.tracks, options.min_stay
    min_next_stay = min_stay if options.min_next_stay is None else options.min_next_stay
    seconds = _dwell_seconds(visits, {min_stay, min_next_stay} - {0})

    # Consecutive visits to different cells of the place become one stay. Any other is its own.
    continues = np.append(False, inside[1:] & inside[:-1] & (np.diff(cells) != 0))
    starts = np.flatnonzero(~continues | np.append(True, np.diff(tracks) != 0))
    lasts = np.append(starts[1:], len(cells)) - 1
    cells, tracks, inside = cells[starts], tracks[starts], inside[starts]
    seconds = np.add.reduceat(seconds, starts) * (1 - ROUNDING)

    origins = np.flatnonzero(inside & (seconds > min_stay))
    long_enough = np.flatnonzero((seconds > min_next_stay) & ~skipped[starts])
    following = np.append(long_enough, -1)[np.searchsorted(long_enough, origins, "right")]
    has_left = (following < 0) | (tracks[following] != tracks[origins])
    reached = np.where(has_left, len(names), cells[following])
    outcomes, outcome_of_stay, counts = np.unique(reached, return_inverse=True, return_counts=True)

    next_cells = names.take(pa.array(outcomes, mask=outcomes == len(names)))
    n_tracks = count_distinct(outcome_of_stay, tracks[origins], len(outcomes))
    table = pa.table([next_cells, counts, counts / counts.sum(), n_tracks], names=COLUMNS)
    # A stay's last visit is the one that makes the move.
    allowed = gate.take(lasts[origins]).allowed_items(outcome_of_stay, len(outcomes))
    order = np.argsort(-counts, kind="stable")
    return table.take(order), allowed[order]


def _dwell_seconds(visits: Visits, limits: set[float]) -> NDArray:
    """Return each visit's length, and warn of any of `limits` that rounded dwell would move."""
    if not limits:
        return np.ones(len(visits.table))
    if DWELL not in visits.features:
        raise WayfoldError(
            f"The visits have no {DWELL}, so a stay's length is unknown. "
            "Drop `min_stay=`, or summarise the tracks with features."
        )
    if step := visits.spec and DWELL_STEPS.get(visits.spec.features):
        for limit in sorted(limits):
            edge = step ** (np.floor(np.log(limit) / np.log(step) + 1e-9) + 0.5)
            if not np.isclose(edge, limit, rtol=0.02):
                log.warning(f"These visits round their dwell, so {limit:g} s acts as {edge:.3g} s.")
    return dwell_seconds(visits)
