"""`wayfold release`: counts and synthetic visits with differential privacy. It needs no Ray.

The mechanism is in `algorithms/privacy/mechanism.py`, and the guarantee in `docs/privacy.md`. The
folder is written by `_write_run`, which is given nothing of the real visits. What is computed from
those after the mechanism has run goes to the owner's terminal alone.
"""

import os
from datetime import UTC, datetime
from itertools import combinations
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..algorithms.phmm.habits import DWELL
from ..algorithms.privacy.curator import CONFIDENCE, Noisy
from ..algorithms.privacy.mechanism import Release, TooFewPeople, people_needed, release_tracks
from ..algorithms.privacy.utility import release_errors
from ..core.errors import WayfoldError
from ..core.options import command
from ..core.progress import log, report_result
from ..storage import budget
from ..storage.run import RunFolder, RunResult, report_finished_run
from ..storage.run_contents import CONFIG, RELEASED_VISITS
from ..storage.run_folder import new_run
from ..tracks.readers.base import is_path
from ..tracks.table_files import write_table
from ..tracks.visit_files import read_each_visits, to_table, visits_file
from ..tracks.visits import Visits
from .options import ReleaseOptions
from .release_input import ReleaseInput, Unit, typed_cells
from .reports.maps import FloorPlans, read_floor_plans
from .reports.release import release_report

NOISY_MARGIN = 0.5  # A count is mostly noise if its margin is more than this share of it.
WEAK_EPSILON = 5
LOW_COVERAGE = 0.8


class ReleaseResult(RunResult):
    """What `release` returns. Like the rest of its folder, all of it may be published."""

    epsilon: float
    """The guarantee is (epsilon, delta)-differential privacy."""
    delta: float
    """The other part of the guarantee."""
    unit: Unit
    """Whose presence is hidden: that of a "person" with all their tracks, or of one "track"."""
    units: int
    """How many of those there are, with noise."""
    coverage: float
    """The mean share of a unit's visits that are to the released cells, with noise."""
    cells: int
    """How many cells are released."""
    synthetic_tracks: int
    """How many tracks `visits.parquet` has."""
    synthetic_visits: int
    """How many rows it has."""
    confidence: float
    """The probability that a count without its noise lies between its `low` and `high`."""
    margins: dict[str, float]
    """Half the width of that interval, for each kind of count."""
    bounds: dict[str, float]
    """The largest Euclidean norm of a unit's part in a table of "tracks", "visits" or "moves"."""
    shares: dict[str, float]
    """The share of the privacy budget that each subject took."""


@command(ReleaseOptions)
def release(options: ReleaseOptions) -> ReleaseResult:
    """Write the run folder `out`, with counts and synthetic visits that are safe to publish.

    The whole folder is (epsilon, delta)-differentially private for a person, if the visits have a
    `person` column, and else for a track. No seed repeats its noise. It needs `wayfold[release]`.

    Returns
    -------
    ReleaseResult
        The guarantee and the size of the noise. It also stands for the synthetic visits, as in
        `wayfold.fit(result, out="runs/fit")`.

    Examples
    --------
    >>> import pandas as pd
    >>> routes = [["door", "bread", "till"]] * 3000 + [["door", "office"]]
    >>> rows = [(track, *visit) for track, cells in enumerate(routes) for visit in enumerate(cells)]
    >>> visits = pd.DataFrame(rows, columns=["track_id", "step", "cell"])
    >>> run = wayfold.release(visits, epsilon=1, out="runs/public")
    >>> pd.read_parquet(run.path / "cells.parquet")["cell"].tolist()
    ['bread', 'door', 'till']
    >>> wayfold.flows(run, after="bread")["next_cell"][0].as_py()
    'till'
    """
    if not options.inputs:
        raise WayfoldError("There are no visits to release. Name at least one file.")
    records = _budget_records(options)
    for record in records:
        budget.check_budget(record, options.epsilon, options.budget)
    with new_run("release", options) as run:
        real = ReleaseInput.of(_read_distinct(options), options.unit)
        log.info("Counting with noise, and making synthetic tracks.")
        released = release_or_refuse(real, options.epsilon, options.delta, options.cells)
        synthetic = real.synthetic_visits(released)
        plans = read_floor_plans(options, synthetic.spec, released.cells)
        # The budget is spent before any of the release is on the disk.
        spent = budget.spend(records, _spending(options, real.unit), options.budget)
        log_dwell = real.levels.get(DWELL)
        result = _write_run(run, released, synthetic, log_dwell, real.unit, options, plans)
    report_result(
        f"Released {result.cells:,} cells and {result.synthetic_tracks:,} synthetic tracks, at "
        f"epsilon {result.epsilon:g} and delta {result.delta:g} for each {result.unit}."
    )
    _report_to_owner(real, released, dict(zip(records, spent, strict=True)))
    report_finished_run(result)
    return result


def release_or_refuse(
    real: ReleaseInput, epsilon: float, delta: float, cells: tuple[str, ...] = ()
) -> Release:
    """Run the mechanism. Its noisy answers decide a refusal, whose message is for the owner."""
    public = real.public_cells(cells)
    try:
        return release_tracks(real.private(epsilon, delta), public)
    except TooFewPeople:
        people = np.arange(real.tracks.n_tracks) if real.people is None else real.people
        needed = people_needed(real.tracks, people, public, epsilon, delta)
        units = "tracks" if real.unit == "track" else "people"
        raise WayfoldError(
            f"There are too few {units} for epsilon {epsilon:g}: noise would drown them. It needs "
            f"about {needed:,} {units} like these, and there are {people.max() + 1:,}. Add tracks, "
            "use larger cells, or raise `epsilon=`. No budget was spent."
        ) from None


def _budget_records(options: ReleaseOptions) -> list[Path]:
    """Return the records to charge, having checked that nothing personal lies in `out`."""
    files = [visits_file(source) for source in options.inputs if is_path(source)]
    records = {budget.record_beside(file) for file in files}
    if options.budget_record:
        # A file's own record goes on counting, or naming another would start the budget afresh.
        records = {*filter(os.path.exists, records), Path(os.path.realpath(options.budget_record))}
    elif len(files) < len(options.inputs):
        if options.budget:
            raise WayfoldError(
                "A table in memory has no budget record beside it. Name one with `budget_record=`."
            )
        log.warning("A table in memory has no budget record. `budget_record=` names one.")
    for path in *files, *records:
        if Path(os.path.realpath(path)).is_relative_to(os.path.realpath(options.out)):
            raise WayfoldError(
                f"{path} is in {options.out}, which is for publishing. Choose another `out=`."
            )
    return sorted(records)


def _read_distinct(options: ReleaseOptions) -> list[Visits]:
    parts = read_each_visits(options.inputs)
    if any(one.table.equals(other.table) for one, other in combinations(parts, 2)):
        raise WayfoldError(
            "Two of the inputs hold the same visits, so each track would count twice and be half "
            "as well hidden. Name each once."
        )
    return parts


def _spending(options: ReleaseOptions, unit: Unit) -> budget.Spending:
    return budget.Spending(
        epsilon=options.epsilon,
        delta=options.delta,
        unit=unit,
        out=str(Path(options.out).absolute()),
        time=datetime.now(UTC).isoformat(timespec="seconds"),
    )


def _write_run(
    run: RunFolder,
    released: Release,
    synthetic: Visits,
    log_dwell: NDArray | None,
    unit: Unit,
    options: ReleaseOptions,
    plans: FloorPlans | None,
) -> ReleaseResult:
    os.utime(run.path / CONFIG)  # Its age would tell how long the real visits took to count.
    tables = _tables(released, log_dwell)
    for name, table in tables.items():
        write_table(run.path / f"{name}.parquet", table)
    write_table(run.path / RELEASED_VISITS, to_table(synthetic))
    for subject, share in released.shares.items():
        run.log({"stage": subject, "share": share})

    n_units = float(released.people.values[0])
    coverage = float(np.clip(released.coverage.values[0] / n_units, 0, 1))
    counts = {"units": released.people, "visits": released.visits, "tracks": released.reach}
    counts |= {"flows": released.flows, "lengths": released.lengths}
    counts |= {"dwell": released.dwell} if released.dwell and "dwell" in tables else {}
    result = ReleaseResult(
        epsilon=options.epsilon,
        delta=options.delta,
        unit=unit,
        units=round(n_units),
        coverage=round(coverage, 3),
        cells=len(released.cells),
        synthetic_tracks=released.synthetic.n_tracks,
        synthetic_visits=len(synthetic.table),
        confidence=CONFIDENCE,
        margins={name: round(noisy.margin, 1) for name, noisy in counts.items()},
        bounds={name: round(float(bound), 2) for name, bound in released.bounds.items()},
        shares={name: round(share, 4) for name, share in released.shares.items()},
        warnings=_warnings(options, n_units, coverage),
    )
    return run.finish(result, release_report(result.model_dump(), tables, synthetic.spec, plans))


def _tables(released: Release, log_dwell: NDArray | None) -> dict[str, pa.Table]:
    """Return the tables of counts, by the names of their files."""
    names, outside = typed_cells(released.cells), len(released.cells)

    def named(cells: NDArray) -> pa.Array:
        return names.take(pa.array(cells, mask=cells == outside))

    reach = _with_interval("tracks", released.reach)
    cells = {"cell": names} | _with_interval("visits", released.visits)
    cells |= {"tracks": reach["tracks"], "tracks_low": reach["low"], "tracks_high": reach["high"]}
    moves, edges = released.moves, released.length_edges
    flows = {"cell": named(moves.heads), "next_cell": named(moves.tails)}
    flows |= _with_interval("moves", released.flows)
    lengths = {"min_visits": edges, "max_visits": [*(edges[1:] - 1), None]}
    tables = {
        "cells": pa.table(cells),
        "flows": pa.table(flows).filter(released.is_flow_likely).sort_by([("moves", "descending")]),
        "lengths": pa.table(lengths | _with_interval("tracks", released.lengths)),
    }
    if log_dwell is not None and released.dwell:
        levels = log_dwell[released.dwell_levels]
        between = np.exp((levels[1:] + levels[:-1]) / 2).round(2).tolist()
        dwell = {"cell": named(np.arange(outside).repeat(len(levels)))}
        dwell["min_seconds"] = [0.0, *between] * outside
        dwell["max_seconds"] = pa.array([*between, None] * outside, pa.float64())
        tables["dwell"] = pa.table(dwell | _with_interval("visits", released.dwell))
    return tables


def _with_interval(name: str, noisy: Noisy) -> dict[str, NDArray]:
    """Return the columns of a count: itself, its interval, and whether it is mostly noise."""
    values, margin = noisy.values.ravel(), noisy.margin
    ends = {
        name: values.round(),
        "low": np.floor(values - margin),
        "high": np.ceil(values + margin),
    }
    columns = {key: column.clip(min=0).astype(np.int64) for key, column in ends.items()}
    return columns | {"mostly_noise": margin > NOISY_MARGIN * values}


def _warnings(options: ReleaseOptions, n_units: float, coverage: float) -> list[str]:
    warnings = []
    if options.epsilon > WEAK_EPSILON:
        warnings.append(f"An epsilon of {options.epsilon:g} is a weak guarantee. 1 is usual.")
    if options.delta * n_units > 0.1:
        warnings.append(
            f"A delta of {options.delta:g} is large for so many, since it applies to each of them. "
            f"`delta={10 ** np.floor(np.log10(0.1 / n_units)):g}` would suit."
        )
    if coverage < LOW_COVERAGE:
        warnings.append(
            f"The released cells hold only about {coverage:.0%} of the visits, so trips look "
            "shorter and simpler than they are. More tracks or larger cells would show more."
        )
    return warnings


def _report_to_owner(
    real: ReleaseInput, released: Release, records: dict[Path, budget.BudgetRecord]
) -> None:
    """Print what the guarantee does not cover: the comparison with the real visits."""
    errors, counted = release_errors(real.names, real.tracks, real.people, released)
    listed = ", ".join(f"{k.replace('_', ' ')} {v:.1%}" for k, v in errors._asdict().items())
    report_result("For you alone, since these figures come from the real visits:")
    report_result(f"  The counts hold {counted:.1%} of the visits, after selecting and bounding.")
    report_result(f"  Errors of the synthetic tracks: {listed}.")
    for path, record in records.items():
        limit = f" of {record.budget:g}" if record.budget else ", with no `budget=` set"
        report_result(
            f"  All releases in {path}: delta {record.delta:g}, epsilon {record.epsilon:g}{limit}."
        )
