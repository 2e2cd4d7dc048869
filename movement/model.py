"""A fitted model in the user's terms: their cells and their features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..algorithms.cells import Cell as Cell
from ..algorithms.cells import CellSelection, select_cells
from ..algorithms.cells import cell_key as cell_key
from ..algorithms.phmm.arrivals import (
    Question,
    Walks,
    chance_after,
    chance_during,
    follow_visits,
    new_walks,
)
from ..algorithms.phmm.emissions import statistics
from ..algorithms.phmm.filtering import UNKNOWN, forecast, new_tracker, observe
from ..algorithms.phmm.forecasts import CHUNK, MAX_HORIZON, particle_uniforms
from ..algorithms.phmm.habits import (
    DWELL,
    Dwell,
    Habits,
    doublings,
    follow,
    new_follower,
    no_habits,
)
from ..algorithms.phmm.posterior import Posterior
from ..algorithms.phmm.sequences import Scaling, Sequences
from ..core.errors import WayfoldError

MOST_VISITS_AHEAD = 1_000  # that an arrival's forecast can follow
KEPT_QUESTIONS = 4
LEAST_BORDER_CHANCE = 1e-10  # a filter does not list the border cells that no move leads to


@dataclass(frozen=True, eq=False)
class MovementModel:
    """What `wayfold.load` gives for a `fit` run."""

    cells: tuple[Cell, ...] = field(repr=False)
    features: tuple[str, ...]
    _scaling: Scaling = field(repr=False)
    _posterior: Posterior = field(repr=False)
    _habits: Habits = field(repr=False, default_factory=no_habits)
    _border: tuple[Cell, ...] = field(repr=False, default=())
    """The cells of a grid near `cells`, if forecasts may lead there. They have no count."""
    _asked: dict[tuple[bytes, float], Walks] = field(repr=False, init=False, default_factory=dict)

    def filter(self) -> "Filter":
        """A filter for one new track."""
        return Filter(self)

    def _numbers(self, cells: Sequence[Cell]) -> NDArray[np.int32]:
        return np.array([self._number_of.get(cell_key(cell), UNKNOWN) for cell in cells], np.int32)

    @cached_property
    def _number_of(self) -> dict[str, int]:
        return {cell_key(cell): number for number, cell in enumerate([*self.cells, *self._border])}

    @cached_property
    def _outcomes(self) -> tuple[Cell | None, ...]:
        """By their numbers. The last is leaving."""
        return *self.cells, *self._border, None

    @cached_property
    def _dwell(self) -> Dwell:
        if DWELL not in self.features:
            raise WayfoldError(
                f"The run has no {DWELL}, so it cannot tell when a track arrives. "
                "Fit visits that have it: the natural log of each visit's seconds."
            )
        return Dwell.of(self._posterior, self._scaling, self.features.index(DWELL))

    def _walks(self, reach: CellSelection, within: float) -> Walks:
        """The latest questions are kept, since every live track asks the same."""
        self._check_within(within)
        goal = np.pad(select_cells(self.cells, reach, "`reach=`"), (0, len(self._border) + 1))
        if (key := (goal.tobytes(), within)) not in self._asked:
            if len(self._asked) >= KEPT_QUESTIONS:
                del self._asked[next(iter(self._asked))]
            # Logs and back again must not make a sum of whole seconds late.
            question = Question(goal, float(within) * (1 + 1e-4))
            self._asked[key] = new_walks(self._posterior, self._habits, self._dwell, question)
        return self._asked[key]

    def _check_within(self, within: float) -> None:
        if not isinstance(within, Real) or not 0 < within < np.inf:
            raise WayfoldError(f"`within=` cannot be {within!r}. Give seconds, more than 0.")
        usual = np.average(self._dwell.medians(), weights=self._posterior.overall)
        tracks_end = self._posterior.popularity[-1] * MOST_VISITS_AHEAD > 1
        if within > (most := MOST_VISITS_AHEAD * usual) and not tracks_end:
            raise WayfoldError(
                f"`within={within:g}` is more than {MOST_VISITS_AHEAD:,} visits ahead. "
                f"Give up to {most:,.0f} seconds."
            )

    def _arrivals(self, sequences: Sequences, walks: Walks) -> NDArray:
        """(N,) from the end of each visit. Its features are unscaled."""
        followed, parts = (new_tracker(self._posterior), new_follower(self._habits)), []
        for start in range(0, len(sequences), CHUNK):
            at = slice(start, start + CHUNK)
            cells = sequences.cells[at].astype(np.int64)  # as a filter's, to share its kernels
            visits = sequences.steps[at], cells, *self._read(sequences.features[at])
            parts.append(follow_visits(self._posterior, self._habits, walks, *followed, visits))
        return np.concatenate(parts)

    def _read(self, features: NDArray) -> tuple[NDArray, NDArray]:
        """Each visit's statistics for the states, and its doubling for the habits."""
        log_dwell = features[:, [name == DWELL for name in self.features]].sum(axis=1)
        return statistics(self._scaling.apply(features), self._scaling.blur), doublings(log_dwell)


class Filter:
    """Follows one track, a visit at a time. Its forecasts equal those of `wayfold predict`."""

    def __init__(self, model: MovementModel) -> None:
        self._model = model
        self._tracker = new_tracker(model._posterior)
        self._follower = new_follower(model._habits)
        self._first = True

    def update(self, visit: Mapping[str, Any]) -> None:
        """Take in a finished visit: a row with `cell` and each of the model's features."""
        model = self._model
        try:
            cell = model._numbers([visit["cell"]])[0]
            features = np.array([[visit[name] for name in model.features]], dtype=np.float64)
        except (LookupError, TypeError, ValueError):
            features = np.array([np.nan])
        if not np.isfinite(features).all():
            needed = ", ".join(model.features) or "no feature"
            raise WayfoldError(f"A visit needs a cell and numbers for {needed}. Got {visit!r}.")
        (moments,), (doubling,) = model._read(features)
        observe(model._posterior, self._tracker, self._first, int(cell), moments)
        width = len(model._outcomes)
        follow(model._habits, self._follower, width, self._first, int(cell), int(doubling))
        self._first = False

    def forecast(self, horizon: int = 1) -> dict[Cell | None, float]:
        """The probability of each cell `horizon` visits on, likeliest first. None: has left."""
        check_horizon(horizon)
        self._check_begun()
        model = self._model
        chances = np.empty((horizon, len(model._outcomes)))
        forecast(model._posterior, self._tracker, particle_uniforms(horizon), chances)
        last, listed = chances[-1], np.ones(len(model._outcomes), bool)
        listed[len(model.cells) : -1] = last[len(model.cells) : -1] > LEAST_BORDER_CHANCE
        order = np.argsort(-last, kind="stable")
        return {model._outcomes[at]: float(last[at]) for at in order[listed[order]]}

    def arrival(
        self,
        reach: CellSelection,
        within: float,
        *,
        now_in: Cell | None = None,
        elapsed: float = 0.0,
    ) -> float:
        """The probability of entering `reach` within that many seconds of the last visit's end.

        With `now_in`, a visit to that cell has been going on for `elapsed` seconds, and the time
        counts from now. The filter stays as it is: `update` it when that visit ends.
        """
        model, followed = self._model, (self._tracker, self._follower)
        walks = model._walks(reach, within)
        if (
            not isinstance(elapsed, Real)
            or not 0 <= elapsed < np.inf
            or (elapsed and now_in is None)
        ):
            raise WayfoldError(f"elapsed cannot be {elapsed!r}. Give the seconds so far in now_in.")
        if now_in is None:
            self._check_begun()
            return chance_after(model._posterior, model._habits, walks, *followed)
        visit = self._first, int(model._numbers([now_in])[0]), float(elapsed)
        return chance_during(model._posterior, model._habits, model._dwell, walks, followed, visit)

    def _check_begun(self) -> None:
        if self._first:
            raise WayfoldError("The filter has seen no visit. Call update first.")


def check_horizon(horizon: int) -> None:
    if not isinstance(horizon, int | np.integer) or not 1 <= horizon <= MAX_HORIZON:
        raise WayfoldError(f"The horizon cannot be {horizon!r}. Give 1 to {MAX_HORIZON} visits.")
