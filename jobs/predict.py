"""`wayfold predict`: the likeliest next cells from each visit, without Ray."""

from os import PathLike
from typing import Unpack

import numpy as np
import pyarrow as pa

from ..algorithms.phmm.filtering import UNKNOWN
from ..algorithms.phmm.forecasts import forecast_all
from ..algorithms.phmm.model import check_horizon
from ..algorithms.phmm.sequences import Sequences
from ..errors import WayfoldError
from ..progress import log
from ..storage.movement_files import SavedFit, read_fit
from ..storage.tables import claim_table, write_table
from ..storage.visit_files import is_visits, read_visits
from ..tracks.settings import ReadSettings, SummarySettings
from ..tracks.sources import Source, describe
from ..tracks.visits import Visits
from .track_input import ReadOptions, visits_of_tracks

COLUMNS = ("track_id", "step", "horizon", "next_cell", "probability")


def predict(
    run: str | PathLike[str],
    visits: Source,
    *,
    horizon: int = 1,
    out: str | PathLike[str] | None = None,
    overwrite: bool = False,
    **options: Unpack[ReadOptions],
) -> pa.Table:
    """One row for each visit and each horizon up to `horizon`, from the track so far alone.

    `visits` may also be raw tracks, which are summarised as the run's were and keep their ids.
    """
    check_horizon(horizon)
    reading = ReadSettings.resolve(None, options)
    fit = read_fit(run)
    path = None if out is None else claim_table(out, COLUMNS, [visits], overwrite=overwrite)
    table = _next_cells(fit, _read(visits, fit, reading), horizon)
    if path:
        write_table(path, table)
        log.info("Wrote %s forecasts to %s.", f"{len(table):,}", path)
    return table


def _read(source: Source, fit: SavedFit, reading: ReadSettings) -> Visits:
    if not is_visits(source):
        if fit.recipe is None:
            raise WayfoldError(
                f"{describe(source)} lacks track_id, step or cell, and the run has no grid to "
                "summarise raw tracks with. Give visits like those that it was fitted to."
            )
        settings = SummarySettings(**reading.model_dump(), keep_ids=True)
        visits = visits_of_tracks([source], settings, fit.recipe)
    else:
        visits = read_visits(source)
    if fit.recipe and visits.recipe and not fit.recipe.matches(visits.recipe):
        raise WayfoldError(
            f"{describe(source)} has another grid or other features than the run. "
            "Summarise the tracks with --grid RUN."
        )
    if missing := [name for name in fit.model.features if name not in visits.features]:
        raise WayfoldError(
            f"{describe(source)} has no numbers for {', '.join(missing)}. "
            "Give visits with the features that the run was fitted to."
        )
    return visits


def _next_cells(fit: SavedFit, visits: Visits, horizon: int) -> pa.Table:
    model, (names, numbers) = fit.model, visits.numbered_cells()
    cells = model._numbers(names.to_pylist())[numbers]
    if unknown := np.count_nonzero(cells == UNKNOWN):
        log.warning(f"{unknown:,} of {len(cells):,} visits are to cells that the run never saw.")
    features = model._scaling.apply(visits.feature_matrix(model.features))
    sequences = Sequences.of_tracks(cells, features, visits.lengths, len(model.cells))
    forecasts = forecast_all(model._posterior, sequences, model._scaling.blur, horizon)
    rows = visits.table.select(["track_id", "step"]).take(np.arange(len(cells)).repeat(horizon))
    values = [
        *rows.columns,
        np.tile(np.arange(1, horizon + 1), len(cells)),
        pa.array([*model.cells, None], fit.cell_type).take(forecasts.likeliest.ravel()),
        forecasts.probability.ravel(),
    ]
    return pa.table(values, names=COLUMNS)
