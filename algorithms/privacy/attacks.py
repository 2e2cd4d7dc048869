"""Attacks on visits: recovering positions, and singling people out by their cells.

The attacker holds all the visits, and the true positions of some tracks. *Summing* is dead
reckoning from each visit's distances. The *regressor* is the best of a linear model, forests and
boosted trees.

*Singling out* counts how often a few known cells, or a whole route, fit one person alone.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from sklearn.ensemble import ExtraTreesRegressor, HistGradientBoostingRegressor
from sklearn.preprocessing import StandardScaler

from ..kernels import kernel
from .gate import Gate

NEIGHBOURS = (-2, -1, 1, 2)  # visits, whose cells and features the regressor also sees
MAX_BOOSTED_VISITS = 4_000  # With more known visits, the forests do as well and are far quicker.
REWEIGHTINGS = 10
MIN_ERROR_SHARE = 0.6  # of the attacker's error from the cells alone. Less is a leak.
MIN_LEAD = 0.05  # in next-cell accuracy over the cells alone, for features to be worth keeping

Columns = Mapping[str, NDArray]  # (N,) for each name


class SharedVisits(NamedTuple):
    """What the cells alone tell of N visits. Each track's are together and in order."""

    cells: NDArray[np.int64]  # (N,)
    begins: NDArray[np.bool_]  # (N,) the first of a track
    low: NDArray[np.float64]  # (N, 2) the corners of the cell's bounding box, in metres
    high: NDArray[np.float64]


class TruePositions(NamedTuple):
    """What the owner keeps, and the attacker wants. Each is (N, 2), in metres."""

    entry: NDArray[np.float64]
    mean: NDArray[np.float64]
    exit: NDArray[np.float64]


class AttackErrors(NamedTuple):
    """Median metres over the test visits. The names of the fields are keys in `result.json`."""

    summing: float  # to the exit
    regressor_exit: float
    regressor_mean: float

    @property
    def exit(self) -> float:
        """The error of the better attack on the exit."""
        return min(self.summing, self.regressor_exit)

    def share_of(self, baseline: "AttackErrors") -> float:
        """Return the share of `baseline` left, for the exit or the mean, whichever is less."""
        pairs = (self.exit, baseline.exit), (self.regressor_mean, baseline.regressor_mean)
        return min(error / base if base > 1e-6 else 1.0 for error, base in pairs)


@dataclass(frozen=True)
class TradeOff:
    """What one cell size with one set of features gives away, and what it is worth."""

    cell: float | None  # the side in metres, or None for zones
    features: str
    errors: AttackErrors
    error_share: float  # of the errors with no features
    top1: float  # the accuracy of next-cell forecasts
    lead: float  # in that accuracy, over no features

    @property
    def leaks(self) -> bool:
        return self.error_share < MIN_ERROR_SHARE


def recommend(trade_offs: Sequence[TradeOff], asked_cell: float | None) -> TradeOff:
    """Choose rounded features that help and do not leak, or else none.

    The cell size that was asked for is preferred, and after that the largest error.
    """
    worthwhile = [t for t in trade_offs if not t.leaks and t.lead >= MIN_LEAD]
    # Exact features are never advised: an attack that fails on them here may succeed elsewhere.
    rounded = [t for t in worthwhile if t.features != "paper"]
    choices = rounded or [t for t in trade_offs if t.features == "none"]
    return max(choices, key=lambda t: (t.cell == asked_cell, t.errors.regressor_mean))


def attack(
    visits: SharedVisits, features: Columns, truth: TruePositions, is_test: NDArray, seed: int
) -> AttackErrors:
    """Locate the visits of the (N,) mask `is_test`, knowing the true positions of the others."""
    entrances = _usual_entrances(visits, truth.entry, ~is_test)
    summed = sum_distances(visits, _displacements(visits, features), entrances)
    centre, size = (visits.low + visits.high) / 2, visits.high - visits.low
    own = np.column_stack([centre, *features.values()])
    columns, track = [own, visits.cells, (summed - centre) / size], np.cumsum(visits.begins)
    for shift in NEIGHBOURS:
        index = np.arange(len(own)) + shift
        exists = (index >= 0) & (index < len(own)) & (np.roll(track, -shift) == track)
        neighbour = np.roll(own, -shift, axis=0)
        neighbour[:, :2] -= centre
        columns += [exists, neighbour * exists[:, None]]
    inputs = np.column_stack(columns)
    targets = np.hstack([truth.exit - centre, truth.mean - centre])
    guesses = _regress(inputs[~is_test], targets[~is_test], inputs[is_test], seed)
    errors = np.linalg.norm((guesses - targets[is_test]).reshape(len(guesses), -1, 2, 2), axis=3)
    to_exit, to_mean = np.median(errors, axis=1).min(axis=0).tolist()
    summing = np.median(np.linalg.norm(summed - truth.exit, axis=1)[is_test])
    return AttackErrors(float(summing), to_exit, to_mean)


@kernel
def sum_distances(visits: SharedVisits, moves: NDArray, entrances: NDArray) -> NDArray:
    """Return (N, 2) each visit's exit by dead reckoning, kept within its cell and the next one."""
    exits = np.empty_like(moves)
    for i in range(len(moves)):
        has_next = i + 1 < len(moves) and not visits.begins[i + 1]
        for axis in range(2):
            reckoned = (entrances[i] if visits.begins[i] else exits[i - 1])[axis] + moves[i, axis]
            low, high = visits.low[i, axis], visits.high[i, axis]
            if has_next:
                # Where a cell was skipped, the bounds cross, and the exit lies between them.
                a, b = max(low, visits.low[i + 1, axis]), min(high, visits.high[i + 1, axis])
                low, high = min(a, b), max(a, b)
            exits[i, axis] = min(max(reckoned, low), high)
    return exits


def _displacements(visits: SharedVisits, features: Columns) -> NDArray:
    """Return (N, 2) the way from entry to exit, as well as the features tell it."""
    if "right" in features:
        east, north = features["right"] - features["left"], features["up"] - features["down"]
        return np.column_stack([east, north])
    if "heading_x" in features:
        heading = np.column_stack([features["heading_x"], features["heading_y"]])
        size = visits.high - visits.low
        return heading * size / np.abs(heading).sum(axis=1).clip(min=1)[:, None]
    return np.zeros_like(visits.low)


def _usual_entrances(visits: SharedVisits, entries: NDArray, known: NDArray) -> NDArray:
    """Return (N, 2) where the known tracks that begin in each visit's cell usually do so."""
    entrances = (visits.low + visits.high) / 2
    for cell in np.unique(visits.cells[visits.begins & known]):
        begins_here = visits.begins & (visits.cells == cell)
        entrances[begins_here] = np.median(entries[begins_here & known], axis=0)
    return entrances


def _regress(inputs: NDArray, targets: NDArray, queries: NDArray, seed: int) -> NDArray:
    """Return (models, queries, targets) predictions. Each aims at the median, as the score does."""

    def trees(fitted: NDArray, leaf: int) -> NDArray:
        forest = ExtraTreesRegressor(20, min_samples_leaf=leaf, max_features=0.4, random_state=seed)
        return np.array([tree.predict(queries) for tree in forest.fit(inputs, fitted).estimators_])

    # Exact features are linear in the positions, which trees can only approach.
    fitted, linear = _median_regression(inputs, targets, queries)
    # Full trees suit paths that repeat, such as roads, and larger leaves suit noisy ones.
    full, smooth = trees(targets, leaf=1), linear + trees(targets - fitted, leaf=4)
    guesses = [linear, *(np.median(each, axis=0) for each in (full, smooth, [*full, *smooth]))]
    if len(inputs) <= MAX_BOOSTED_VISITS:
        boosted = HistGradientBoostingRegressor(
            "absolute_error",
            learning_rate=0.15,
            max_iter=60,
            early_stopping=False,
            random_state=seed,
        )
        guesses.append(np.transpose([boosted.fit(inputs, it).predict(queries) for it in targets.T]))
    return np.array(guesses)


def _median_regression(
    inputs: NDArray, targets: NDArray, queries: NDArray
) -> tuple[NDArray, NDArray]:
    """Return a linear model's predictions for `inputs` and for `queries`.

    It minimises the absolute error by iteratively reweighted least squares, since scikit-learn's
    linear program for that is far slower.
    """
    scaled = StandardScaler().fit(inputs).transform(np.vstack([inputs, queries]))
    design = np.column_stack([scaled, np.ones(len(scaled))])
    known, predictions = design[: len(inputs)], []
    for target in targets.T:
        weights, least_error = np.ones(len(known)), 1e-4 * target.std() or 1.0
        for _ in range(REWEIGHTINGS):
            weighted = known.T * weights
            slopes = np.linalg.lstsq(weighted @ known, weighted @ target, rcond=1e-9)[0]
            weights = 1 / np.abs(target - known @ slopes).clip(min=least_error)
        predictions.append(design @ slopes)
    fitted, predicted = np.split(np.transpose(predictions), [len(inputs)])
    return fitted, predicted


MAX_KNOWN_CELLS = 4
TRIALS = 2_000


class Uniqueness(NamedTuple):
    """The shares of people who are singled out. Each is tried on a random one of their tracks."""

    known_cells: list[float]  # by 1 to MAX_KNOWN_CELLS cells of the track, in any order
    routes: float  # by its whole sequence of cells
    routes_without_rare_cells: float


def measure_uniqueness(
    cells: NDArray, tracks: NDArray, people: NDArray, min_tracks: int, rng: np.random.Generator
) -> Uniqueness:
    """Measure it on N visits, given (N,) the cell, track and person of each.

    A cell is rare if a gate at `min_tracks` would hide it, however few the people are in all.
    """
    starts = np.flatnonzero(np.diff(tracks, prepend=-1))
    owners = np.unique(people[starts], return_inverse=True)[1]
    weights = 1 / np.bincount(owners)[owners] / (owners.max() + 1)  # equal for every person
    is_common = replace(Gate.of(people, min_tracks), is_personal=False).allowed_rows(cells)
    routes, masks = np.split(cells, starts[1:]), np.split(is_common, starts[1:])
    common_parts = (route[mask] for route, mask in zip(routes, masks, strict=True))
    thinned = [part[np.diff(part, prepend=-1) != 0] for part in common_parts]  # without repeats

    track_of_visit = np.repeat(np.arange(len(starts)), list(map(len, routes)))
    passed = csr_array((np.ones(len(cells), dtype=bool), (cells, track_of_visit)))
    is_singled_out = np.zeros((TRIALS, MAX_KNOWN_CELLS), dtype=bool)
    for trial, track in enumerate(rng.choice(len(starts), TRIALS, p=weights)):
        matches = None
        for count, cell in enumerate(rng.permutation(np.unique(routes[track]))[:MAX_KNOWN_CELLS]):
            visitors = passed.indices[passed.indptr[cell] : passed.indptr[cell + 1]]
            matches = visitors if matches is None else np.intersect1d(matches, visitors, True)
            is_singled_out[trial, count:] = (owners[matches] == owners[track]).all()
    shares = (float(weights @ _is_unique(version, owners)) for version in (routes, thinned))
    return Uniqueness(is_singled_out.mean(axis=0).tolist(), *shares)


def _is_unique(routes: list[NDArray], owners: NDArray) -> NDArray:
    """Return whether each route is taken by one person alone. An empty route is not."""
    people_of = defaultdict(set)
    for route, owner in zip(routes, owners, strict=True):
        people_of[route.tobytes()].add(owner)
    return np.array([len(route) and len(people_of[route.tobytes()]) == 1 for route in routes])
