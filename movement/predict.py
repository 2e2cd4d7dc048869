"""`wayfold predict`: next cells or arrivals from a fit, or destinations from `embed`. No Ray."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from ..algorithms.phmm.filtering import UNKNOWN
from ..algorithms.phmm.forecasts import forecast_all
from ..algorithms.phmm.sequences import Sequences
from ..core.errors import WayfoldError
from ..core.options import command
from ..core.progress import log
from ..storage.run_contents import read_result
from ..tracks.options import ReadOptions
from ..tracks.table_files import check_table_path, write_table
from ..tracks.visits import Visits
from .destination_model import read_destinations
from .model import MovementModel, check_horizon
from .model_file import SavedFit, read_fit
from .model_input import read_visits_for_model
from .options import PredictOptions

COLUMNS = ("track_id", "step", "horizon", "next_cell", "probability")
ARRIVAL_COLUMNS = ("track_id", "step", "probability")


@command(PredictOptions)
def predict(options: PredictOptions) -> pa.Table:
    """One row for each visit and each horizon up to `horizon`, from the track so far alone.

    `visits` may also be raw tracks, which are summarised as the run's were and keep their ids.
    With `reach`, each visit's row has the probability of entering that place `within` so many
    seconds of the visit's end. From an `embed` run, it gives each fix's or visit's destination.
    """
    run, visits, out, overwrite = options.run, options.visits, options.out, options.overwrite
    horizon, reach, within = options.horizon, options.reach, options.within
    check_horizon(horizon)
    if (reach is None) != (within is None) or (reach is not None and horizon != 1):
        raise WayfoldError("Give `reach=CELL` and `within=SECONDS` together, without `horizon=`.")
    reading = options

    def claim(columns: Sequence[str]) -> Path | None:
        return (
            None if out is None else check_table_path(out, columns, [visits], overwrite=overwrite)
        )

    if read_result(run).get("command") == "embed":
        if horizon != 1:
            raise WayfoldError(f"{run} is an `embed` run, which has no horizon. Drop `horizon=`.")
        if reach is not None:
            raise WayfoldError(f"{run} is an `embed` run. `reach=` needs one of `wayfold fit`.")
        model = read_destinations(run)
        path = claim(model.columns)
        table = model.predict(visits, **options.model_dump(include={*ReadOptions.model_fields}))
    elif reach is not None and within is not None:
        fit = read_fit(run)
        path = claim(ARRIVAL_COLUMNS)
        walks = fit.model._walks(reach, within)
        summarised = read_visits_for_model(visits, fit.recipe, fit.model.features, reading)
        chances = fit.model._arrivals(_sequences(fit.model, summarised), walks)
        table = pa.table([*summarised.table.columns[:2], chances], names=ARRIVAL_COLUMNS)
    else:
        fit = read_fit(run)
        path = claim(COLUMNS)
        summarised = read_visits_for_model(visits, fit.recipe, fit.model.features, reading)
        table = _next_cells(fit, summarised, horizon)
    if path:
        write_table(path, table, personal=True)
        log.info("Wrote %s forecasts to %s.", f"{len(table):,}", path)
    return table


def _sequences(model: MovementModel, visits: Visits) -> Sequences:
    names, numbers = visits.numbered_cells()
    cells = model._numbers(names.to_pylist())[numbers]
    if unknown := np.count_nonzero((cells == UNKNOWN) | (cells >= len(model.cells))):
        say = log.warning if 2 * unknown > len(cells) else log.info
        say(f"{unknown:,} of {len(cells):,} visits are to cells that the run never saw, or hides.")
    features = visits.feature_matrix(model.features)
    return Sequences.of_tracks(cells, features, visits.lengths, len(model._outcomes) - 1)


def _next_cells(fit: SavedFit, visits: Visits, horizon: int) -> pa.Table:
    model, raw = fit.model, _sequences(fit.model, visits)
    sequences = replace(raw, features=model._scaling.apply(raw.features))
    forecasts = forecast_all(model._posterior, sequences, model._scaling.blur, horizon)
    rows = visits.table.select(["track_id", "step"]).take(np.arange(len(raw)).repeat(horizon))
    values = [
        *rows.columns,
        np.tile(np.arange(1, horizon + 1), len(raw)),
        pa.array(model._outcomes, fit.cell_type).take(forecasts.likeliest.ravel()),
        forecasts.probability.ravel(),
    ]
    return pa.table(values, names=COLUMNS)
