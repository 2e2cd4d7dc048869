"""A track expert's work: PK batches of P distant stops, and K approaches to each."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .model import Described, Ensemble, Member, describe
from .steps import Trips, distances

SPAN = 6  # steps of a stretch, through which gradients pass
STRETCHES = 96  # in a batch
ARRIVED_WEIGHT = 0.3  # of a usual step's. A stay has many fixes, and little to teach.
MOST_CHECKED = 2_500  # steps of a fold


@dataclass(frozen=True)
class BatchRules:
    """Distances are local, as the atlas has them."""

    stops: int
    approaches: int
    separation: float
    vicinity: float


class ApproachBatch(NamedTuple):
    """Stretches of tracks, side by side. They hold positions."""

    inputs: NDArray[np.float32]  # (SPAN, STRETCHES, inputs)
    bearings: NDArray[np.float32]  # (SPAN, STRETCHES, 11)
    goals: NDArray[np.float32]  # (SPAN, STRETCHES, 3)
    weights: NDArray[np.float64]  # (SPAN, STRETCHES), and 0 for a step that is only filling
    approaches: NDArray[np.int64]  # (at most P, K) into the first two axes, flattened


class TrackExpert:
    """Stretches are drawn evenly, and not by stop, so that the head learns the stops' true odds."""

    def __init__(self, trips: Trips, folds: NDArray, blank: Ensemble, rules: BatchRules) -> None:
        """`folds` has a number for each step. `blank` has the atlas, and no members yet."""
        described = describe(trips.steps, blank.atlas, blank.scaling, np.float32)
        self._columns = *described, blank.atlas.local(trips.goals).astype(np.float32)
        usual = np.median(trips.weights)
        on_the_way = trips.weights.clip(max=10 * usual)
        self._weights = np.where(trips.arrived, ARRIVED_WEIGHT * usual, on_the_way)
        self._trips, self._folds, self._blank, self._rules = trips, folds, blank, rules
        lengths = trips.steps.lengths
        self._last = np.repeat(np.cumsum(lengths) - 1, lengths)
        self._first = self._last + 1 - np.repeat(lengths, lengths)

    def draw(self, hidden: list[int], count: int, rng: np.random.Generator) -> list[ApproachBatch]:
        """Batches that teach nothing of the `hidden` folds."""
        shown = ~np.isin(self._folds, hidden)
        middles = rng.choice(np.flatnonzero(shown), (count, STRETCHES))
        return [self._batch(around, shown, rng) for around in middles]

    def check(self, member: Member, fold: int) -> tuple[float, float]:
        """The sum of a block's weighted losses on a fold, and of the weights."""
        at = np.flatnonzero(self._folds == fold)
        begins = self._trips.steps.begins[at] | (np.diff(at, prepend=-2) > 1)
        runs = np.cumsum(begins)
        kept = np.flatnonzero(runs % (len(at) // MOST_CHECKED + 1) == 0)[: 2 * MOST_CHECKED]
        if not len(at := at[kept]):
            return 0.0, 0.0
        inputs, bearings, goals = (column[at] for column in self._columns)
        lengths = np.unique(runs[kept], return_counts=True)[1]
        model = self._blank.with_members([member])
        losses = model.losses(Described(inputs, bearings), lengths, goals)
        weights = self._weights[at] * ~self._trips.arrived[at]
        return float(losses @ weights), float(weights.sum())

    def _batch(self, middles: NDArray, shown: NDArray, rng: np.random.Generator) -> ApproachBatch:
        first, last = self._first[middles], self._last[middles]
        starts = np.maximum(np.minimum(middles - SPAN // 2, last + 1 - SPAN), first)
        wanted = starts + np.arange(SPAN)[:, None]
        at = np.minimum(wanted, last)
        real = (at == wanted) & shown[at]
        inputs, bearings, goals = (column[at] for column in self._columns)
        on_the_way = np.flatnonzero(real & ~self._trips.arrived[at])
        chosen = draw_approaches(goals.reshape(-1, 3)[on_the_way], self._rules, rng)
        return ApproachBatch(inputs, bearings, goals, self._weights[at] * real, on_the_way[chosen])


def draw_approaches(goals: NDArray, rules: BatchRules, rng: np.random.Generator) -> NDArray:
    """(at most P, K) positions in `goals`. Each row's goals are in the vicinity of one stop."""
    free, rows = np.ones(len(goals), dtype=bool), list[NDArray]()
    while free.any() and len(rows) < rules.stops:
        apart = distances(goals, goals[rng.choice(np.flatnonzero(free))])
        near = np.flatnonzero(apart <= rules.vicinity)
        rows.append(rng.choice(near, rules.approaches, replace=len(near) < rules.approaches))
        free &= apart >= rules.separation
    return np.array(rows, dtype=np.int64).reshape(-1, rules.approaches)
