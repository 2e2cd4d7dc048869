"""`wayfold diff`: what changed between two periods' visits. It needs no fit and no Ray.

The test itself is in `algorithms/changes.py`.
"""

from typing import Any, Literal

import numpy as np
import pyarrow as pa

from ..algorithms import changes as permutation
from ..algorithms.changes import DWELL, MIN_TRACKS_PER_PERIOD, Changes
from ..algorithms.phmm import habits
from ..algorithms.phmm.sequences import Sequences
from ..core.errors import WayfoldError
from ..core.options import command
from ..core.progress import report_result
from ..storage.run import Record, report_finished_run
from ..storage.run_folder import new_run
from ..tracks.readers.base import source_name
from ..tracks.table_files import write_table
from ..tracks.visit_files import read_each_visits
from ..tracks.visits import Visits
from .options import DiffOptions
from .reports.diff import change_in_words, diff_report
from .reports.maps import read_floor_plans
from .sharing import GatedResult, nothing_to_share, restrict_if_personal

CHANGES_FILE = "changes.parquet"
MEASURE_NAMES = ("reach", "dwell", "flow")
MAX_PRINTED = 8  # changes


class ChangedMeasure(Record):
    """A measure that differs by more than ordinary variation."""

    measure: Literal["reach", "dwell", "flow"]
    """The share of tracks that visit the cell, their time there, or a move's share of visits."""
    cell: Any
    """The cell, as the visits name it."""
    next_cell: Any
    """Where a flow leads. None for leaving, and for the other measures."""
    before: float
    """The level in the earlier period: a share or, for dwell, a geometric mean in seconds."""
    after: float
    """The level in the later period."""
    change: float
    """The difference. For dwell, it is a share of the level before."""
    low: float
    """The lower end of the change's interval."""
    high: float
    """Its upper end."""
    tracks: int
    """How many tracks reach the cell or make the move, in the periods whose level is shown."""


class DiffResult(GatedResult):
    """What `diff` returns: the run's folder, and the contents of its `result.json`."""

    changed: bool
    """Whether any measure changed."""
    verdict: str
    """The same, in a sentence."""
    compared: int
    """How many measures were compared. `changes.parquet` has them all."""
    confidence: float
    """The probability that all the intervals hold at once."""
    tracks: dict[str, int]
    """How many tracks there are "before" and "after"."""
    changes: list[ChangedMeasure]
    """The measures that changed, the most significant first."""


@command(DiffOptions)
def diff(options: DiffOptions) -> DiffResult:
    """Compare two periods in each cell's reach, dwell and flows, and write the run folder `out`.

    A permutation test over whole tracks gives intervals that all hold at once.

    Returns
    -------
    DiffResult
        The run's folder, and the `changes` that are beyond ordinary variation.

    Examples
    --------
    >>> import pandas as pd
    >>> def period(to_display):
    ...     routes = [["door", "display"]] * to_display + [["door"]] * (100 - to_display)
    ...     rows = [(i, *visit) for i, cells in enumerate(routes) for visit in enumerate(cells)]
    ...     return pd.DataFrame(rows, columns=["track_id", "step", "cell"])
    >>> run = wayfold.diff(period(20), period(60), out="run")
    >>> [(c.cell, c.before, c.after) for c in run.changes if c.measure == "reach"]
    [('display', 0.2, 0.6)]
    """
    given = [source for source in (options.before, options.after) if source is not None]
    options = options.model_copy(update={"inputs": given or options.inputs})
    if len(options.inputs) != 2:
        raise WayfoldError("Name two visits files: that of the earlier period, then the later.")
    with new_run("diff", options) as run:
        periods = read_each_visits(options.inputs)
        sizes = [len(period.lengths) for period in periods]
        if min(sizes) < MIN_TRACKS_PER_PERIOD:
            raise WayfoldError(
                f"A period needs {MIN_TRACKS_PER_PERIOD} tracks, and "
                f"{source_name(options.inputs[np.argmin(sizes)])} has {min(sizes)}. "
                "If they are reused tags, summarise them with `split_idle=`."
            )
        both = Visits.joined(periods)
        names, cells = both.numbered_cells()
        floor_plans = read_floor_plans(options, both.spec, names.to_pylist())
        log_dwell, warnings = _check_comparable(periods, both)
        gate = both.gate(options.min_tracks)
        sharing = restrict_if_personal(run, gate)

        sequences = Sequences.of_tracks(cells, np.zeros((len(cells), 0)), both.lengths, len(names))
        measures = permutation.measures_of(sequences, log_dwell, gate)
        is_after, rng = np.arange(sum(sizes)) >= sizes[0], np.random.default_rng(options.seed)
        compared = permutation.find_changes(measures, is_after, options.confidence, rng)
        table = _to_table(permutation.shared_changes(compared, sequences, is_after, gate), names)
        if not len(table):
            raise nothing_to_share("cell", gate)

        write_table(run.path / CHANGES_FILE, table)
        changes = table.filter(table["changed"]).drop_columns("changed").to_pylist()
        result = DiffResult(
            changed=bool(changes),
            verdict=f"{len(changes):,} of {len(table):,} measures changed. "
            f"{'The rest' if changes else 'All'} are within ordinary variation.",
            compared=len(table),
            confidence=options.confidence,
            tracks={"before": sizes[0], "after": sizes[1]},
            changes=changes,
            warnings=warnings,
            **sharing,
        )
        run.log({"compared": result.compared, "changed": result.changed})
        result = run.finish(result, diff_report(result.model_dump(), table, both.spec, floor_plans))
    report_result(result.verdict)
    for change in changes[:MAX_PRINTED]:
        words = change_in_words(change, sharing)
        report_result("  {measure} {place}: {before} to {after}".format_map(words))
    report_finished_run(result)
    return result


def _check_comparable(periods: list[Visits], both: Visits) -> tuple[np.ndarray | None, list[str]]:
    """Return the log dwell if it can be compared, and warnings on how the periods were made."""
    (early, late), warnings = (period.spec for period in periods), []
    if early and late and not early.cuts_trips_like(late):
        warnings.append(
            "The periods were cut into trips by different rules, which can pass for a change. "
            "Summarise one with `grid=` and the other's name."
        )
    if habits.DWELL not in both.features:
        return None, [*warnings, f"The visits have no {habits.DWELL}, so dwell is not compared."]
    return both.table[habits.DWELL].to_numpy(), warnings


def _to_table(changes: Changes, names: pa.Array) -> pa.Table:
    """Return a row for each measure, as in `ChangedMeasure`, the most significant first."""
    change, margin, is_dwell = changes.after - changes.before, changes.margin, changes.kind == DWELL
    is_cell = (changes.outcome >= 0) & (changes.outcome < len(names))
    columns = {"measure": pa.array(MEASURE_NAMES).take(changes.kind)}
    columns["cell"] = names.take(changes.cell)
    columns["next_cell"] = names.take(pa.array(changes.outcome, mask=~is_cell))
    for name, level in ("before", changes.before), ("after", changes.after):
        columns[name] = np.where(is_dwell, np.exp(level), level)
    for name, value in ("change", change), ("low", change - margin), ("high", change + margin):
        columns[name] = np.where(is_dwell, np.expm1(value.clip(max=50)), value.clip(-1, 1))
    columns |= {"changed": changes.changed, "tracks": changes.tracks.sum(axis=1)}
    return pa.table(columns).take(np.argsort(-np.abs(change) / margin, kind="stable"))
