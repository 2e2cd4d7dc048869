"""A fitted model in the user's terms: their cells and their features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...errors import WayfoldError
from .emissions import statistics
from .filtering import UNKNOWN, forecast, new_tracker, observe
from .forecasts import MAX_HORIZON, particle_uniforms
from .posterior import Posterior
from .scaling import Scaling

Cell: TypeAlias = str | int | float


@dataclass(frozen=True, eq=False)
class MovementModel:
    """What `wayfold.load` gives for a `fit` run."""

    cells: tuple[Cell, ...] = field(repr=False)
    features: tuple[str, ...]
    _scaling: Scaling = field(repr=False)
    _posterior: Posterior = field(repr=False)

    def filter(self) -> "Filter":
        """A filter for one new track."""
        return Filter(self)

    def _numbers(self, cells: Sequence[Cell]) -> NDArray[np.int32]:
        return np.array([self._number_of.get(cell_key(cell), UNKNOWN) for cell in cells], np.int32)

    @cached_property
    def _number_of(self) -> dict[str, int]:
        return {cell_key(cell): number for number, cell in enumerate(self.cells)}


class Filter:
    """Follows one track, a visit at a time. Its forecasts equal those of `wayfold predict`."""

    def __init__(self, model: MovementModel) -> None:
        self._model = model
        self._tracker = new_tracker(model._posterior)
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
        moments = statistics(model._scaling.apply(features), model._scaling.blur)[0]
        observe(model._posterior, self._tracker, self._first, int(cell), moments)
        self._first = False

    def forecast(self, horizon: int = 1) -> dict[Cell | None, float]:
        """The probability of each cell `horizon` visits on, likeliest first. None: has left."""
        check_horizon(horizon)
        if self._first:
            raise WayfoldError("The filter has seen no visit. Call update first.")
        chances = np.empty((horizon, len(self._model.cells) + 1))
        forecast(self._model._posterior, self._tracker, particle_uniforms(horizon), chances)
        outcomes, last = (*self._model.cells, None), chances[-1]
        return {outcomes[at]: float(last[at]) for at in np.argsort(-last, kind="stable")}


def check_horizon(horizon: int) -> None:
    if not isinstance(horizon, int | np.integer) or not 1 <= horizon <= MAX_HORIZON:
        raise WayfoldError(f"The horizon cannot be {horizon!r}. Give 1 to {MAX_HORIZON} visits.")


def cell_key(cell: Cell) -> str:
    """7, 7.0 and "7" are one cell, since a CSV file or a data frame may turn one into another."""
    return str(int(cell)) if isinstance(cell, float) and cell.is_integer() else str(cell)
