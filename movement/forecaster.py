"""Forecasts from a fitted PHMM in the user's terms: their cells' names and unscaled features.

`Forecaster` takes whole tables of visits, and `TrackFilter` one visit at a time.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..algorithms.cells import Cell, CellSelection, cell_key, select_cells
from ..algorithms.phmm import arrivals
from ..algorithms.phmm.arrivals import ArrivalCache, ArrivalQuery, DwellModel, new_arrival_cache
from ..algorithms.phmm.emissions import statistics
from ..algorithms.phmm.filtering import UNKNOWN, forecast, new_forward_state, observe
from ..algorithms.phmm.forecasts import CHUNK_VISITS, MAX_HORIZON, forecast_all, particle_uniforms
from ..algorithms.phmm.habits import DWELL, dwell_bins, new_habit_state, observe_habit
from ..algorithms.phmm.sequences import Sequences
from ..core.errors import WayfoldError
from ..core.progress import log
from ..tracks.visits import Visits
from .model_file import FittedPhmm

NEXT_CELL_COLUMNS = ("track_id", "step", "horizon", "next_cell", "probability")
ARRIVAL_COLUMNS = ("track_id", "step", "probability")
MAX_VISITS_AHEAD = 1_000  # that a forecast of an arrival can simulate
MAX_CACHED_QUERIES = 4
MIN_BORDER_PROBABILITY = 1e-10  # A filter does not list the border cells that no move leads to.


class Forecaster:
    """Translates between a user's visits and the arrays of a fitted model."""

    def __init__(self, model: FittedPhmm) -> None:
        self.model = model
        self.outcomes: tuple[Cell | None, ...] = (*model.cells, *model.border, None)
        """The name of each outcome, by its number. The last is leaving."""
        self._number_of = {cell_key(cell): i for i, cell in enumerate(model.cells + model.border)}
        self._caches: dict[tuple[bytes, float], ArrivalCache] = {}

    def next_cells(self, visits: Visits, horizon: int) -> pa.Table:
        """Return the likeliest cell after each visit, at each horizon up to `horizon`."""
        model, raw = self.model, self._sequences(visits)
        scaled = replace(raw, features=model.scaling.apply(raw.features))
        forecasts = forecast_all(model.posterior, scaled, model.scaling.blur, horizon)
        keys = visits.table.select(["track_id", "step"]).take(np.arange(len(raw)).repeat(horizon))
        horizons = np.tile(np.arange(1, horizon + 1), len(raw))
        cells = pa.array(self.outcomes, model.cell_type).take(forecasts.likeliest.ravel())
        columns = [*keys.columns, horizons, cells, forecasts.probability.ravel()]
        return pa.table(columns, names=NEXT_CELL_COLUMNS)

    def arrivals(self, visits: Visits, cache: ArrivalCache) -> pa.Table:
        """Return the probability of the arrival that `cache` is for, from each visit's end."""
        posterior, habits = self.model.posterior, self.model.habits
        raw, parts = self._sequences(visits), []
        states = new_forward_state(posterior), new_habit_state(habits)
        for start in range(0, len(raw), CHUNK_VISITS):
            rows = slice(start, start + CHUNK_VISITS)
            cells = raw.cells[rows].astype(np.int64)  # as a filter's, to share its compiled kernels
            chunk = raw.steps[rows], cells, *self.encode(raw.features[rows])
            parts.append(arrivals.arrival_probabilities(posterior, habits, cache, *states, chunk))
        return pa.table([*visits.table.columns[:2], np.concatenate(parts)], names=ARRIVAL_COLUMNS)

    def arrival_cache(self, reach: CellSelection, within: float) -> ArrivalCache:
        """Check a query and simulate it. Recent ones are kept, since every live track asks them."""
        self._check_within(within)
        model = self.model
        goal = np.pad(select_cells(model.cells, reach, "`reach=`"), (0, len(model.border) + 1))
        if (key := (goal.tobytes(), within)) not in self._caches:
            if len(self._caches) >= MAX_CACHED_QUERIES:
                del self._caches[next(iter(self._caches))]
            # Rounding in log and exp must not make a sum of whole seconds late.
            query = ArrivalQuery(goal, float(within) * (1 + 1e-4))
            self._caches[key] = new_arrival_cache(model.posterior, model.habits, self.dwell, query)
        return self._caches[key]

    @cached_property
    def dwell(self) -> DwellModel:
        model = self.model
        if DWELL not in model.features:
            raise WayfoldError(
                f"The run has no {DWELL}, so it cannot tell when a track arrives. "
                "Fit visits that have it: the natural log of each visit's seconds."
            )
        return DwellModel.of(model.posterior, model.scaling, model.features.index(DWELL))

    def cell_numbers(self, cells: Sequence[Cell]) -> NDArray[np.int32]:
        """Return the model's number for each cell, or UNKNOWN."""
        return np.array([self._number_of.get(cell_key(cell), UNKNOWN) for cell in cells], np.int32)

    def encode(self, features: NDArray) -> tuple[NDArray, NDArray]:
        """Turn (N, D) unscaled features into (N, P) sufficient statistics and (N,) dwell bins."""
        scaling = self.model.scaling
        log_dwell = features[:, [name == DWELL for name in self.model.features]].sum(axis=1)
        return statistics(scaling.apply(features), scaling.blur), dwell_bins(log_dwell)

    def _sequences(self, visits: Visits) -> Sequences:
        names, numbers = visits.numbered_cells()
        cells = self.cell_numbers(names.to_pylist())[numbers]
        if unknown := np.count_nonzero((cells == UNKNOWN) | (cells >= len(self.model.cells))):
            say = log.warning if 2 * unknown > len(cells) else log.info
            share = f"{unknown:,} of {len(cells):,}"
            say(f"{share} visits are to cells that the run never saw, or hides.")
        features = visits.feature_matrix(self.model.features)
        return Sequences.of_tracks(cells, features, visits.lengths, len(self.outcomes) - 1)

    def _check_within(self, within: float) -> None:
        if not isinstance(within, Real) or not 0 < within < np.inf:
            raise WayfoldError(f"`within=` cannot be {within!r}. Give seconds, more than 0.")
        posterior = self.model.posterior
        limit = MAX_VISITS_AHEAD * np.average(self.dwell.medians(), weights=posterior.overall)
        tracks_end_sooner = posterior.popularity[-1] * MAX_VISITS_AHEAD > 1
        if within > limit and not tracks_end_sooner:
            raise WayfoldError(
                f"`within={within:g}` is more than {MAX_VISITS_AHEAD:,} visits ahead. "
                f"Give up to {limit:,.0f} seconds."
            )


class TrackFilter:
    """Follows one track, a visit at a time. Its forecasts equal those of `wayfold predict`.

    `MovementModel.filter` makes one, and its docstring has an example of each method.
    """

    def __init__(self, forecaster: Forecaster) -> None:
        self._forecaster = forecaster
        self._forward = new_forward_state(forecaster.model.posterior)
        self._habit_state = new_habit_state(forecaster.model.habits)
        self._is_new = True

    def update(self, visit: Mapping[str, Any]) -> None:
        """Take in the track's next finished visit.

        Parameters
        ----------
        visit
            A mapping with `cell` and a number for each of the model's features. The cell may be
            one that the model never saw.
        """
        forecaster, model = self._forecaster, self._forecaster.model
        try:
            cell = int(forecaster.cell_numbers([visit["cell"]])[0])
            features = np.array([[visit[name] for name in model.features]], dtype=np.float64)
        except (LookupError, TypeError, ValueError):
            features = np.array([np.nan])
        if not np.isfinite(features).all():
            needed = ", ".join(model.features) or "no feature"
            raise WayfoldError(f"A visit needs a cell and numbers for {needed}. Got {visit!r}.")
        (stats,), (dwell_bin,) = forecaster.encode(features)
        observe(model.posterior, self._forward, self._is_new, cell, stats)
        width = len(forecaster.outcomes)
        observe_habit(model.habits, self._habit_state, width, self._is_new, cell, int(dwell_bin))
        self._is_new = False

    def forecast(self, horizon: int = 1) -> dict[Cell | None, float]:
        """Forecast where the track will be.

        Parameters
        ----------
        horizon
            How many visits ahead, from 1 to 50.

        Returns
        -------
        dict
            The probability of each cell, the likeliest first. The key None stands for having left.
        """
        check_horizon(horizon)
        self._check_begun()
        model, outcomes = self._forecaster.model, self._forecaster.outcomes
        by_horizon = np.empty((horizon, len(outcomes)))
        forecast(model.posterior, self._forward, particle_uniforms(horizon), by_horizon)
        probs, is_listed = by_horizon[-1], np.ones(len(outcomes), bool)
        border = slice(len(model.cells), -1)
        is_listed[border] = probs[border] > MIN_BORDER_PROBABILITY
        order = np.argsort(-probs, kind="stable")
        return {outcomes[number]: float(probs[number]) for number in order[is_listed[order]]}

    def likeliest(self) -> tuple[Cell | None, float]:
        """Return the first item of `forecast`, without listing the others."""
        self._check_begun()
        model, outcomes = self._forecaster.model, self._forecaster.outcomes
        probs = np.empty((1, len(outcomes)))
        forecast(model.posterior, self._forward, particle_uniforms(1), probs)
        return outcomes[best := probs.argmax()], min(float(probs[0, best]), 1.0)

    def arrival(
        self,
        reach: CellSelection,
        within: float,
        *,
        now_in: Cell | None = None,
        elapsed: float = 0.0,
    ) -> float:
        """Return the probability that the track enters one of some cells in time.

        Parameters
        ----------
        reach
            A cell, a pattern such as `"till*"`, or a list of those.
        within
            The seconds allowed, from the end of the last finished visit.
        now_in
            The cell of a visit that is still going on. The time then counts from now. The filter
            stays as it is, so call `update` when that visit ends.
        elapsed
            The seconds that the visit to `now_in` has lasted so far.
        """
        forecaster, states = self._forecaster, (self._forward, self._habit_state)
        posterior, habits = forecaster.model.posterior, forecaster.model.habits
        cache = forecaster.arrival_cache(reach, within)
        is_duration = isinstance(elapsed, Real) and 0 <= elapsed < np.inf
        if not is_duration or (elapsed and now_in is None):
            raise WayfoldError(f"elapsed cannot be {elapsed!r}. Give the seconds so far in now_in.")
        if now_in is None:
            self._check_begun()
            return arrivals.arrival_after(posterior, habits, cache, *states)
        visit = self._is_new, int(forecaster.cell_numbers([now_in])[0]), float(elapsed)
        return arrivals.arrival_during(posterior, habits, forecaster.dwell, cache, states, visit)

    def _check_begun(self) -> None:
        if self._is_new:
            raise WayfoldError("The filter has seen no visit. Call update first.")


def check_horizon(horizon: int) -> None:
    if not isinstance(horizon, int | np.integer) or not 1 <= horizon <= MAX_HORIZON:
        raise WayfoldError(f"The horizon cannot be {horizon!r}. Give 1 to {MAX_HORIZON} visits.")
