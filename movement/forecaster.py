"""Forecasts from a fitted PHMM in the user's terms: their cells' names and unscaled features.

`Forecaster` takes whole tables of visits, and `TrackFilter` one visit at a time.
"""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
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
from ..algorithms.phmm.filtering import UNKNOWN, ForwardState, forecast, new_forward_state, observe
from ..algorithms.phmm.forecasts import (
    CHUNK_VISITS,
    MAX_HORIZON,
    forecast_all,
    forecast_chunks,
    particle_uniforms,
)
from ..algorithms.phmm.habits import DWELL, HabitState, dwell_bins, new_habit_state, observe_habit
from ..algorithms.phmm.returning import (
    WINDOW,
    PersonalVisits,
    own_forecasts,
    own_numbers,
    visit_times,
)
from ..algorithms.phmm.sequences import Sequences
from ..core.errors import WayfoldError
from ..core.progress import log
from ..tracks.stops import StopRule, Stops, find_stops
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

    def next_cells(self, given: Visits, horizon: int) -> pa.Table:
        """Return the likeliest cell after each stop, at each horizon up to `horizon`."""
        model, (visits, stop_of_visit) = self.model, self.stops(given)
        raw, names = self.sequences(visits), pa.array(self.outcomes, model.cell_type)
        scaled = replace(raw, features=model.scaling.apply(raw.features))
        if model.returns:
            likeliest, probability, names = self._next_cells_by_person(visits, scaled, horizon)
        else:
            forecasts = forecast_all(model.posterior, scaled, model.scaling.blur, horizon)
            likeliest, probability = forecasts.likeliest, forecasts.probability
        # A stop that is made of several visits has its forecast at the last of them.
        rows = np.flatnonzero(stop_of_visit >= 0)
        lasts = rows[np.diff(stop_of_visit[rows], append=len(raw)) > 0]
        keys = given.table.select(["track_id", "step"]).take(lasts.repeat(horizon))
        horizons = np.tile(np.arange(1, horizon + 1), len(raw))
        columns = [*keys.columns, horizons, names.take(likeliest.ravel()), probability.ravel()]
        return pa.table(columns, names=NEXT_CELL_COLUMNS)

    def stops(self, visits: Visits) -> Stops:
        """Return the visits as the model reads them, without those that it passes over."""
        if (rule := self.model.stop_rule) is None:
            return Stops(visits, np.arange(len(visits.table)))
        if not len((stops := find_stops(visits, rule)).visits.table):
            raise WayfoldError(
                f"The run passes over {rule.in_words()}, and there is no other visit. "
                "Give visits like those that it was fitted to."
            )
        return stops

    def arrivals(self, visits: Visits, cache: ArrivalCache) -> pa.Table:
        """Return the probability of the arrival that `cache` is for, from each visit's end."""
        posterior, habits = self.model.posterior, self.model.habits
        raw, parts = self.sequences(visits), []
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
        if model.stop_rule:
            raise WayfoldError(
                "The run forecasts from stop to stop, so it cannot tell when a track arrives. "
                "Fit it without `skip=`, `min_stay=` and `group=`."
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

    def sequences(self, visits: Visits) -> Sequences:
        """Return the visits with the model's numbers of cells, and with unscaled features."""
        names, numbers = visits.numbered_cells()
        cells = self.cell_numbers(names.to_pylist())[numbers]
        if unknown := np.count_nonzero((cells == UNKNOWN) | (cells >= len(self.model.cells))):
            say = log.warning if 2 * unknown > len(cells) and not self.model.returns else log.info
            share = f"{unknown:,} of {len(cells):,}"
            say(f"{share} visits are to cells that the run never saw, or hides.")
        features = visits.feature_matrix(self.model.features)
        return Sequences.of_tracks(cells, features, visits.lengths, len(self.outcomes) - 1)

    def _next_cells_by_person(
        self, visits: Visits, scaled: Sequences, horizons: int
    ) -> tuple[NDArray, NDArray, pa.Array]:
        """Return the (N, horizons) likeliest outcomes, their probabilities, and all their names.

        Each forecast also uses the person's earlier visits, and may name a cell of their own.
        """
        model, leave, (names, numbers) = self.model, scaled.n_cells, visits.numbered_cells()
        assert model.returns
        cells = own_numbers(self.cell_numbers(names.to_pylist()), leave)[numbers]
        times = visit_times(visits.feature_matrix(model.features), model.features)
        people, order = visits.by_person()
        personal = PersonalVisits.in_order(cells, scaled.steps, people, times, leave, order)
        position, shape = np.argsort(order), (len(scaled), horizons)
        likeliest, probability = np.empty(shape, np.int64), np.empty(shape)
        for rows, probs in forecast_chunks(model.posterior, scaled, model.scaling.blur, horizons):
            for ahead, shared in enumerate(probs.swapaxes(0, 1)):
                own = own_forecasts(model.returns, personal, position[rows], shared, ahead + 1)
                likeliest[rows, ahead], probability[rows, ahead] = own.likeliest(shared)
        known = pa.array(self.outcomes, model.cell_type)
        try:
            return likeliest, probability, pa.concat_arrays([known, names.cast(known.type)])
        except pa.ArrowInvalid:  # The model's cells are numbers, and some of these are not.
            texts = [labels.cast(pa.string()) for labels in (known, names)]
            return likeliest, probability, pa.concat_arrays(texts)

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


@dataclass
class _FilterState:
    """All that a filter has taken in."""

    forward: ForwardState
    habit: HabitState
    n_visits: int = 0  # of this track
    own_visits: list[tuple[int, ...]] = field(default_factory=list)  # cell, step and times


class TrackFilter:
    """Follows one track, a visit at a time. Its forecasts equal those of `wayfold predict`.

    `MovementModel.filter` makes one, and its docstring has an example of each method.
    """

    def __init__(self, forecaster: Forecaster) -> None:
        self._forecaster, model = forecaster, forecaster.model
        self._state = _FilterState(
            new_forward_state(model.posterior), new_habit_state(model.habits)
        )
        self._own_cells: dict[str, tuple[int, Cell]] = {}  # that the model lacks: number and name
        # A later visit may extend the latest stop, which is then taken in again.
        self._since_stop: list[dict[str, Any]] = []
        self._before_stop: _FilterState | None = None

    def new_track(self) -> None:
        """End the track, and follow the same person's next one. Their visits are remembered."""
        self._state.n_visits, self._since_stop, self._before_stop = 0, [], None

    def update(self, visit: Mapping[str, Any]) -> None:
        """Take in the track's next finished visit.

        Parameters
        ----------
        visit
            A mapping with `cell` and a number for each of the model's features. The cell may be
            one that the model never saw.
        """
        model = self._forecaster.model
        try:
            cell = visit["cell"]
            features = np.array([[visit[name] for name in model.features]], dtype=np.float64)
        except (LookupError, TypeError, ValueError):
            features = np.array([np.nan])
        if not np.isfinite(features).all():
            needed = ", ".join(model.features) or "no feature"
            raise WayfoldError(f"A visit needs a cell and numbers for {needed}. Got {visit!r}.")
        if model.stop_rule:
            self._observe_stops(model.stop_rule, cell, features)
        else:
            self._observe(cell, features)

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
        model, outcomes = self._forecaster.model, self._outcomes()
        probs, is_listed = self._probabilities(horizon), np.ones(len(outcomes), bool)
        border = slice(len(model.cells), len(model.cells) + len(model.border))
        is_listed[border] = probs[border] > MIN_BORDER_PROBABILITY
        is_listed[border.stop + 1 :] = probs[border.stop + 1 :] > 0
        order = np.argsort(-probs, kind="stable")
        return {outcomes[number]: float(probs[number]) for number in order[is_listed[order]]}

    def likeliest(self) -> tuple[Cell | None, float]:
        """Return the first item of `forecast`, without listing the others."""
        probs = self._probabilities(1)
        return self._outcomes()[best := probs.argmax()], min(float(probs[best]), 1.0)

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
        forecaster, states = self._forecaster, (self._state.forward, self._state.habit)
        posterior, habits = forecaster.model.posterior, forecaster.model.habits
        cache = forecaster.arrival_cache(reach, within)
        is_duration = isinstance(elapsed, Real) and 0 <= elapsed < np.inf
        if not is_duration or (elapsed and now_in is None):
            raise WayfoldError(f"elapsed cannot be {elapsed!r}. Give the seconds so far in now_in.")
        if now_in is None:
            self._check_begun()
            return arrivals.arrival_after(posterior, habits, cache, *states)
        visit = not self._state.n_visits, int(forecaster.cell_numbers([now_in])[0]), float(elapsed)
        return arrivals.arrival_during(posterior, habits, forecaster.dwell, cache, states, visit)

    def _observe(self, name: Cell, features: NDArray) -> None:
        """Take in one visit as the model reads it, with its (1, D) features."""
        forecaster, model, state = self._forecaster, self._forecaster.model, self._state
        cell, width = int(forecaster.cell_numbers([name])[0]), len(forecaster.outcomes)
        (stats,), (dwell_bin,) = forecaster.encode(features)
        observe(model.posterior, state.forward, not state.n_visits, cell, stats)
        observe_habit(model.habits, state.habit, width, not state.n_visits, cell, int(dwell_bin))
        if model.returns:
            if cell == UNKNOWN:
                new = width + len(self._own_cells), name
                cell = self._own_cells.setdefault(cell_key(name), new)[0]
            own_visit = cell, state.n_visits, *visit_times(features, model.features)[0].tolist()
            state.own_visits = [*state.own_visits[-WINDOW - 1 :], own_visit]
        state.n_visits += 1

    def _observe_stops(self, rule: StopRule, cell: Cell, features: NDArray) -> None:
        """Find the stops again from the latest one on, and take them in."""
        model, pending = self._forecaster.model, self._since_stop
        pending.append(
            {"cell": cell_key(cell), **dict(zip(model.features, features[0], strict=True))}
        )
        rows = [{"track_id": 0, "step": step, **visit} for step, visit in enumerate(pending)]
        stops, stop_of_visit = find_stops(Visits(pa.Table.from_pylist(rows), model.spec), rule)
        if not len(stops.table):
            return
        self._state = self._before_stop or self._state
        stop_features = stops.feature_matrix(model.features)[:, None]
        for name, own in zip(stops.table["cell"].to_pylist(), stop_features, strict=True):
            forward, habit = deepcopy((self._state.forward, self._state.habit))
            self._before_stop = replace(self._state, forward=forward, habit=habit)
            self._observe(name, own)
        del pending[: stop_of_visit.argmax()]

    def _outcomes(self) -> tuple[Cell | None, ...]:
        """Return the name of each outcome, with the person's own cells after the model's."""
        own = tuple(name for _, name in self._own_cells.values())
        return self._forecaster.outcomes + own

    def _probabilities(self, horizon: int) -> NDArray:
        """Return the probability of each of `_outcomes`, so many visits ahead."""
        self._check_begun()
        model, state = self._forecaster.model, self._state
        if not state.n_visits:  # All so far were passed over.
            return np.pad(model.posterior.popularity, (0, len(self._own_cells)))
        by_horizon = np.empty((horizon, len(self._forecaster.outcomes)))
        forecast(model.posterior, state.forward, particle_uniforms(horizon), by_horizon)
        if not model.returns:
            return by_horizon[-1]
        columns, shared = np.array(state.own_visits), by_horizon[-1:]
        order, people = np.arange(len(columns)), np.zeros(len(columns), int)
        own_visits = columns[:, 0], columns[:, 1], people, columns[:, 2:], shared.size - 1
        personal = PersonalVisits.in_order(*own_visits, order)
        (cells,), (own,), (scale,) = own_forecasts(
            model.returns, personal, order[-1:], shared, horizon
        )
        probs = np.pad(scale * shared[0], (0, len(self._own_cells)))
        probs[cells[cells >= 0]] = own[cells >= 0]
        return probs

    def _check_begun(self) -> None:
        if not (self._state.n_visits or self._since_stop):
            raise WayfoldError("The filter has seen no visit. Call update first.")


def check_horizon(horizon: int) -> None:
    if not isinstance(horizon, int | np.integer) or not 1 <= horizon <= MAX_HORIZON:
        raise WayfoldError(f"The horizon cannot be {horizon!r}. Give 1 to {MAX_HORIZON} visits.")
