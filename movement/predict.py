"""`wayfold predict`: next cells or arrivals from a `fit` run, or destinations from an `embed` run.

It runs without Ray. `MovementModel.predict` calls the same `forecast_table`.
"""

from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa

from ..algorithms.cells import CellSelection
from ..core.errors import WayfoldError
from ..core.options import command
from ..core.progress import report_result
from ..storage.run_contents import read_result
from ..tracks.options import ReadOptions
from ..tracks.readers.base import Source
from ..tracks.table_files import check_table_path, write_table
from .destination_model import read_destinations
from .forecaster import ARRIVAL_COLUMNS, NEXT_CELL_COLUMNS, Forecaster, check_horizon
from .model_file import read_fit
from .model_input import read_visits_for_model
from .options import PredictOptions


@command(PredictOptions)
def predict(options: PredictOptions) -> pa.Table:
    """Forecast from each visit, using only that visit and the earlier ones of its track.

    A run that was fitted to people who return also uses the earlier tracks of the same `person`.

    Returns
    -------
    pyarrow.Table
        From a `fit` run, a row for each visit and horizon, with `track_id`, `step`, `horizon`,
        `next_cell` (null: has left) and `probability`. With `reach`, a row for each visit, with
        `track_id`, `step` and the `probability` of arriving in time. From an `embed` run, each
        fix's or visit's destination.

    Examples
    --------
    >>> from wayfold.envs.store import simulate_store
    >>> visits = wayfold.summarise(simulate_store(12), cell=20)
    >>> run = wayfold.MovementModel(chains=1, sweeps=4).fit(visits).save("runs/store")
    >>> wayfold.predict(run, visits, horizon=3).column_names
    ['track_id', 'step', 'horizon', 'next_cell', 'probability']
    """
    run, horizon, reach, within = options.run, options.horizon, options.reach, options.within
    check_request(horizon, reach, within)
    if read_result(run).get("command") == "embed":
        if horizon != 1:
            raise WayfoldError(f"{run} is an `embed` run, which has no horizon. Drop `horizon=`.")
        if reach is not None:
            raise WayfoldError(f"{run} is an `embed` run. `reach=` needs one of `wayfold fit`.")
        model = read_destinations(run)
        path = _output_path(options, model.columns)
        read_options = options.model_dump(include={*ReadOptions.model_fields})
        table = model.predict(options.visits, **read_options)
    else:
        forecaster = Forecaster(read_fit(run))
        path = _output_path(options, NEXT_CELL_COLUMNS if reach is None else ARRIVAL_COLUMNS)
        table = forecast_table(forecaster, options.visits, options, horizon, reach, within)
    if path:
        write_table(path, table, personal=True)
        report_result(f"Wrote {len(table):,} forecasts to {path}.")
    return table


def check_request(horizon: int, reach: CellSelection | None, within: float | None) -> None:
    """Refuse anything but a horizon alone, or both a place and a time."""
    check_horizon(horizon)
    if (reach is None) != (within is None) or (reach is not None and horizon != 1):
        raise WayfoldError("Give `reach=CELL` and `within=SECONDS` together, without `horizon=`.")


def forecast_table(
    forecaster: Forecaster,
    source: Source,
    read_options: ReadOptions,
    horizon: int,
    reach: CellSelection | None,
    within: float | None,
) -> pa.Table:
    """Read visits or raw tracks, and forecast their next cells or, with `reach`, their arrivals."""
    # The query comes first, so that a mistake in it is reported before a large file is read.
    cache = None if reach is None or within is None else forecaster.arrival_cache(reach, within)
    model = forecaster.model
    keep_people = model.returns is not None and cache is None
    visits = read_visits_for_model(
        source, model.spec, model.features, read_options, keep_people=keep_people
    )
    return forecaster.arrivals(visits, cache) if cache else forecaster.next_cells(visits, horizon)


def _output_path(options: PredictOptions, columns: Sequence[str]) -> Path | None:
    if options.out is None:
        return None
    return check_table_path(options.out, columns, [options.visits], overwrite=options.overwrite)
