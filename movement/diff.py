"""`wayfold diff`: what changed between two periods' visits. It needs no fit and no Ray."""

from typing import Any

import numpy as np
import pyarrow as pa

from ..algorithms.changes import (
    DWELL,
    FEWEST_IN_A_PERIOD,
    Changes,
    find_changes,
    measures_of,
    shared_changes,
)
from ..algorithms.phmm import habits
from ..algorithms.phmm.sequences import Sequences
from ..core.errors import WayfoldError
from ..core.options import command
from ..core.progress import log
from ..storage.run import RunResult, report_finished_run
from ..storage.run_folder import new_run
from ..tracks.ingest.sources import source_name
from ..tracks.table_files import write_table
from ..tracks.visit_files import read_each_visits
from ..tracks.visits import Visits
from .options import DiffOptions
from .reports.diff import change_in_words, changes_report
from .reports.maps import read_floor_plans
from .sharing import apply_gate, nothing_to_share

CHANGES = "changes.parquet"
MEASURES = ("reach", "dwell", "flow")
MOST_TOLD = 8


@command(DiffOptions)
def diff(options: DiffOptions) -> RunResult:
    """Compare two periods in each cell's reach, dwell and flows, and write the run folder `out`.

    `run["changes"]` lists those beyond ordinary variation, the surest first.
    """
    given = [source for source in (options.before, options.after) if source is not None]
    settings = options = options.model_copy(update={"inputs": given or options.inputs})
    if len(sources := options.inputs) != 2:
        raise WayfoldError("Name two visits files: that of the earlier period, then the later.")
    with new_run("diff", options) as run:
        periods = read_each_visits(sources)
        sizes = [len(period.lengths) for period in periods]
        if min(sizes) < FEWEST_IN_A_PERIOD:
            raise WayfoldError(
                f"A period needs {FEWEST_IN_A_PERIOD} tracks, and "
                f"{source_name(sources[np.argmin(sizes)])} has {min(sizes)}. "
                "If they are reused tags, summarise them with `split_idle=`."
            )
        whole = Visits.joined(periods)
        names, cells = whole.numbered_cells()
        backdrop = read_floor_plans(settings, whole.spec, names.to_pylist())
        log_dwell, warnings = _comparable_dwell(periods, whole)
        sequences = Sequences.of_tracks(cells, np.zeros((len(cells), 0)), whole.lengths, len(names))
        gate = whole.gate(settings.min_tracks)
        sharing = apply_gate(run, gate)
        measures = measures_of(sequences, log_dwell, gate.min_people)
        is_after, rng = np.arange(sum(sizes)) >= sizes[0], np.random.default_rng(settings.seed)
        found = find_changes(measures, is_after, settings.confidence, rng)
        table = _tabulate(shared_changes(found, sequences, is_after, gate), names)
        if not len(table):
            raise nothing_to_share("cell", gate)
        write_table(run.path / CHANGES, table)
        figures = _figures(table, sizes, settings) | sharing | {"warnings": warnings}
        run.log({name: figures[name] for name in ("compared", "changed")})
        finished = run.finish(
            RunResult.model_validate(figures),
            changes_report(figures, table, whole.spec, backdrop),
        )
    _tell(finished)
    return finished


def _comparable_dwell(periods: list[Visits], whole: Visits) -> tuple[np.ndarray | None, list[str]]:
    """Also the ways in which the periods' making, and not their people, could differ."""
    (early, late), warnings = (period.spec for period in periods), []
    if early and late and not early.cuts_trips_like(late):
        warnings.append(
            "The periods were cut into trips by different rules, which can pass for a change. "
            "Summarise one with `grid=` and the other's name."
        )
    if early and late and early.features != late.features:
        return None, [*warnings, "The periods round dwell differently, so it is not compared."]
    if habits.DWELL not in whole.features:
        return None, [*warnings, f"The visits have no {habits.DWELL}, so dwell is not compared."]
    return whole.table[habits.DWELL].to_numpy(), warnings


def _tabulate(found: Changes, names: pa.Array) -> pa.Table:
    """The surest first. Dwell is in seconds, and its change a share of the dwell before."""
    change, is_dwell = found.after - found.before, found.kind == DWELL
    levels = {"before": found.before, "after": found.after}
    changes = {"change": change, "low": change - found.margin, "high": change + found.margin}
    is_cell = (found.outcome >= 0) & (found.outcome < len(names))
    columns = {
        "measure": pa.array(MEASURES).take(found.kind),
        "cell": names.take(found.cell),
        "next_cell": names.take(pa.array(found.outcome, mask=~is_cell)),
        **{name: np.where(is_dwell, np.exp(it), it) for name, it in levels.items()},
        **{
            name: np.where(is_dwell, np.expm1(it.clip(max=50)), it.clip(-1, 1))
            for name, it in changes.items()
        },
        "changed": found.changed,
        "tracks": found.tracks,
    }
    return pa.table(columns).take(np.argsort(-np.abs(change) / found.margin, kind="stable"))


def _figures(table: pa.Table, sizes: list[int], settings: DiffOptions) -> dict[str, Any]:
    changes = table.filter(table["changed"]).drop_columns("changed").to_pylist()
    others = "The rest are" if changes else "All are"
    return {
        "changed": bool(changes),
        "verdict": f"{len(changes):,} of {len(table):,} measures changed. "
        f"{others} within ordinary variation.",
        "compared": len(table),
        "confidence": settings.confidence,
        "tracks": dict(zip(("before", "after"), sizes, strict=True)),
        "changes": changes,
    }


def _tell(run: RunResult) -> None:
    log.info(run["verdict"])
    for change in run["changes"][:MOST_TOLD]:
        log.info("  {what}: {before} to {after}".format_map(change_in_words(change)))
    report_finished_run(run)
