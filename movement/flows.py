"""`wayfold flows`: where people go after a place, by counting. It needs no fit and no Ray."""

import numpy as np
import pyarrow as pa

from ..algorithms.cells import select_cells
from ..algorithms.changes import count_flows
from ..algorithms.phmm.habits import DWELL
from ..core.errors import WayfoldError
from ..core.options import command
from ..core.progress import log
from ..tracks.stages.segmentation import DWELL_STEPS
from ..tracks.table_files import check_table_path, write_table
from ..tracks.visit_files import read_all_visits
from ..tracks.visits import Visits
from .options import FlowsOptions
from .sharing import log_if_personal

COLUMNS = ("next_cell", "count", "share", "tracks")
MOST_TOLD = 5


@command(FlowsOptions)
def flows(options: FlowsOptions) -> pa.Table:
    """One row for each cell that follows the place `after`, the commonest first. Null: has left.

    Only stays of over `min_stay` seconds count, at that place and after it: shorter visits are
    passed over. `min_next_stay` sets another limit for those after it. A row that fewer than
    `min_tracks` people support is left out.
    """
    settings, out, overwrite, after = options, options.out, options.overwrite, options.after
    if not (sources := options.inputs):
        raise WayfoldError("There are no visits to count. Name at least one file.")
    path = None if out is None else check_table_path(out, COLUMNS, sources, overwrite=overwrite)
    here, onward = settings.min_stay, settings.min_next_stay
    least = here, here if onward is None else onward

    whole = read_all_visits(sources)
    names, cells = whole.numbered_cells()
    place = select_cells(names.to_pylist(), after, "`after=`")
    gate = whole.gate(settings.min_tracks)
    found = count_flows(cells, whole.tracks, place, _seconds(whole, least), least, gate)
    next_cells = names.take(pa.array(found.outcomes, mask=found.outcomes == len(names)))
    shares = found.counts / found.counts.sum()
    table = pa.table([next_cells, found.counts, shares, found.tracks], names=COLUMNS)
    table = table.filter(found.allowed)
    _tell(table, len(found.outcomes) - len(table), settings.min_tracks)
    if path:
        write_table(path, table, personal=gate.is_personal)
        log_if_personal(gate, "table")
        log.info("Wrote %s.", path)
    return table


def _seconds(visits: Visits, least: tuple[float, float]) -> np.ndarray:
    if not any(least):
        return np.ones(len(visits.table))
    if DWELL not in visits.features:
        raise WayfoldError(
            f"The visits have no {DWELL}, so a stay's length is unknown. "
            "Drop `min_stay=`, or summarise the tracks with features."
        )
    if step := visits.spec and DWELL_STEPS.get(visits.spec.features):
        for limit in sorted(set(least) - {0}):
            edge = step ** (np.floor(np.log(limit) / np.log(step) + 1e-9) + 0.5)
            if not np.isclose(edge, limit, rtol=0.02):
                log.warning(f"These visits round their dwell, so {limit:g} s acts as {edge:.3g} s.")
    return np.exp(visits.table[DWELL].to_numpy().clip(-50, 50))


def _tell(table: pa.Table, hidden: int, min_tracks: int) -> None:
    if not len(table) + hidden:
        log.warning("No stay at that place is long enough. Lower `min_stay=`.")
    for row in table[:MOST_TOLD].to_pylist():
        name = "(has left)" if row["next_cell"] is None else row["next_cell"]
        log.info(f"{row['share']:6.1%} {row['count']:>9,}  {name}")
    if hidden:
        log.info(f"Rows left out, since fewer than {min_tracks} people support them: {hidden:,}.")
