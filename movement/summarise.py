"""`wayfold summarise`: turns raw tracks into visits, on the owner's own machine and without Ray.

This file chooses the cells and writes the table. `tracks/pipeline.py` lists the stages in between.
Commands that take raw tracks, such as `fit`, summarise them through `summarise_inputs`.
"""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from ..core.errors import WayfoldError
from ..core.options import command
from ..core.progress import log, report_result
from ..storage.run_contents import read_result
from ..tracks.geometry.window import window_in_metres
from ..tracks.ingest.columns import NO_CELLS_MESSAGE
from ..tracks.options import SummaryOptions
from ..tracks.readers.base import Source, source_name
from ..tracks.summary import summarising
from ..tracks.table_files import check_table_path, is_csv
from ..tracks.visit_files import is_visits, read_visits, to_table, write_visits
from ..tracks.visit_spec import VisitSpec
from ..tracks.visits import KEYS, Visits
from .destination_model import read_destinations
from .model_file import read_fit
from .options import SummariseOptions


@command(SummariseOptions)
def summarise(options: SummariseOptions) -> pa.Table:
    """Turn raw tracks into visits, which keep no coordinate and no clock time.

    A visit is an unbroken period that a track spends in one cell. Give one of `cell`, `zones`,
    `places` and `grid` to define the cells, unless the tracks name their zones. The columns, the
    units and the thresholds of cleaning are found from the data, and other arguments override them.

    Returns
    -------
    pyarrow.Table
        A row for each visit, with `track_id`, `step`, `cell` and the features. Its metadata holds
        the grid. The table is also written to `out`, if that is given.

    Examples
    --------
    One person walks 30 metres east, at a metre a second, through cells of 10 metres.

    >>> import pyarrow as pa
    >>> tracks = pa.table({"time": range(30), "x": [t + 0.5 for t in range(30)], "y": [5] * 30})
    >>> visits = wayfold.summarise(tracks, cell=10)
    >>> visits.column_names
    ['track_id', 'step', 'cell', 'log_dwell', 'pauses', 'heading_x', 'heading_y']
    >>> visits["cell"].to_pylist()
    ['x0y0', 'x1y0', 'x2y0']
    """
    path = None if options.out is None else _output_path(options)
    spec = given_spec(options.inputs, options)
    with summarising(options.inputs, options, spec, report=report_result) as summary:
        visits = summary.whole()
    if path:
        write_visits(path, [visits])
        _report_written(path)
    return to_table(visits)


@command(SummariseOptions)
def summarise_to_file(options: SummariseOptions) -> None:
    """Write what `summarise` would, without holding all the visits in memory. The CLI runs this."""
    path, spec = _output_path(options), given_spec(options.inputs, options)
    with summarising(options.inputs, options, spec, report=report_result) as summary:
        write_visits(path, summary.parts())
    _report_written(path)


def summarise_inputs(
    sources: Sequence[Source], options: SummaryOptions, *, with_paths: bool = False
) -> Visits:
    """Summarise a command's raw tracks in memory."""
    spec = given_spec(sources, options)
    with summarising(sources, options, spec, with_paths=with_paths) as summary:
        return summary.whole()


def read_saved_spec(path: Path, options: SummaryOptions) -> VisitSpec:
    """Read the spec of a visits file or a run, and apply any `window=` and `features=` to it."""
    if not path.is_dir():
        spec = read_visits(path).spec
    elif read_result(path).get("command") == "embed":
        spec = read_destinations(path).visit_spec
    else:
        spec = read_fit(path).spec
    if spec is None:
        raise WayfoldError(f"{path} holds no grid. Name a Parquet file that `summarise` wrote.")
    for name in ("noise", "max_speed", "max_gap"):
        if getattr(options, name) is not None:
            raise WayfoldError(f"`grid=` brings its own cleaning. Drop `{name}=`.")
    if options.window:
        window = window_in_metres(options.window, spec.crs)
        spec = spec.model_copy(update={"window": window, "is_window_given": True})
    return spec.model_copy(update={"features": options.features or spec.features})


def are_visits(sources: Sequence[Source]) -> bool:
    """Return whether the sources are visits, as opposed to raw tracks. A mixture is an error."""
    kinds = {is_visits(source): source_name(source) for source in sources}
    if len(kinds) > 1:
        raise WayfoldError(f"{kinds[True]} holds visits, and {kinds[False]} not. Give one kind.")
    return True in kinds


def are_raw_tracks(sources: Sequence[Source], options: SummaryOptions) -> bool:
    """Return whether the sources are raw tracks. With visits, refuse any option of `summarise`."""
    if not are_visits(sources):
        return True
    for name in SummaryOptions.model_fields:
        if value := getattr(options, name):
            option = f"`{name}=True`" if value is True else f"`{name}=`"
            raise WayfoldError(f"{option} is for raw tracks, and these are visits. Drop it.")
    return False


def given_spec(sources: Sequence[Source], options: SummaryOptions) -> VisitSpec | None:
    """Check that there are tracks and at most one kind of cells, and read any `grid=`."""
    if not sources:
        raise WayfoldError("There are no tracks to read. Name at least one file.")
    if options.n_kinds_of_cells > 1:
        raise WayfoldError(NO_CELLS_MESSAGE)
    return read_saved_spec(Path(options.grid), options) if options.grid else None


def _output_path(options: SummariseOptions) -> Path:
    """Return the path of `out=`, having checked that it may be written."""
    assert options.out is not None
    inputs = [*options.inputs, options.zones, options.grid, options.homography]
    return check_table_path(options.out, KEYS, inputs, overwrite=options.overwrite)


def _report_written(path: Path) -> None:
    report_result(f"Wrote {path}.")
    if is_csv(path):
        log.info("CSV cannot hold the grid: no maps.")
