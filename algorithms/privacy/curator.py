"""The curator: the only way from people's data to the numbers of a differentially private release.

Each question is a sum over people, in which one person's part is bounded here. The noise, the
selection and the accounting are OpenDP's. Its privacy filter adds up what the questions cost under
approximate zero-concentrated differential privacy (zCDP), and answers none past the budget.

A question takes a sparse (people, items) matrix, of which each row must depend on that person
alone, and a `share` of the budget. Nothing here takes a seed.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import brentq
from scipy.sparse import csr_array

from ...core.errors import import_extra

FIXED_ONE = 1 << 12  # 1 in the fixed point that keeps sums and their noise exact
MAX_ITEMS = 12_000  # in a table of routes or features, since OpenDP's exact noise is slow
MAX_SELECTED = 128  # items that one person can help to select
BOUNDS = 2 ** (np.arange(49) / 4)  # from which the bound on one person's part is chosen
SLACK = 1 - 1e-6  # of each share, which leaves room for OpenDP's rounding upward
CONFIDENCE = 0.95


class Noisy(NamedTuple):
    """Sums with independent Gaussian noise."""

    values: NDArray[np.float64]
    deviation: float

    @property
    def margin(self) -> float:
        """The distance from the true sum within which a value is, with probability `CONFIDENCE`."""
        accuracy = _opendp().accuracy.gaussian_scale_to_accuracy
        return accuracy(float(self.deviation), 1 - CONFIDENCE)


class Curator:
    """Answers questions about people, so that all the answers together are (epsilon, delta)-DP.

    Two inputs are neighbours if one has all the people of the other, and one more.
    """

    def __init__(self, n_people: int, epsilon: float, delta: float) -> None:
        self._rho, self._delta = zcdp_budget(epsilon, delta), delta
        measurement = _filter(self._rho, delta)
        if not measurement.check(1, (epsilon, delta)):
            raise AssertionError(f"OpenDP finds a loss of {measurement.map(1)}.")
        self._queryable = measurement(np.arange(n_people))
        self.shares: dict[str, float] = {}
        """The share of the budget that has been spent on each subject."""

    def deviation(self, share: float) -> float:
        """Return the noise's standard deviation, for a sum that one person moves by at most 1."""
        return float((2 * self._rho * share * SLACK) ** -0.5)

    def sums(self, subject: str, counts: csr_array, bound: float, share: float) -> Noisy:
        """Sum each column, after scaling down every row whose Euclidean norm is over `bound`."""
        dp, parts = _opendp(), _bounded(counts, bound)
        sensitivity = FIXED_ONE * float(bound) + 1  # The 1 covers rounding in the norms.
        scale = sensitivity * self.deviation(share)
        space = dp.integers, dp.metrics.l2_distance(T="f64")
        total = _transformation(
            space, lambda people: _total(parts, people), lambda n: n * sensitivity
        )
        measurement = total >> dp.measurements.then_gaussian(scale)
        answer = self._ask(subject, share, dp.combinators.make_approximate(measurement))
        return Noisy(np.array(answer, np.float64) / FIXED_ONE, scale / FIXED_ONE)

    def select(self, subject: str, counts: csr_array, share: float, of_delta: float) -> NDArray:
        """Return the columns that many people use. That a column exists is itself private.

        A person who uses k columns gives each the weight 1 / sqrt(k). A column is returned if its
        noisy weight is over `threshold`. `of_delta` is the share of the delta for selections.
        """
        dp, parts = _opendp(), selection_weights(counts)

        def weights(people: list[int]) -> dict[int, int]:
            total = _total(parts, people)
            return dict(zip(np.flatnonzero(total).tolist(), total[total > 0].tolist(), strict=True))

        scale, threshold = self._threshold(share, of_delta)
        total = _transformation(dp.weights, weights, _selection_distance)
        measurement = total >> dp.measurements.then_gaussian_threshold(scale, threshold)
        answer = self._ask(subject, share, measurement)
        # OpenDP also returns a weight that equals the threshold, but its delta is for those over.
        return np.array(sorted(key for key in answer if answer[key] > threshold), np.int64)

    def threshold(self, share: float, of_delta: float) -> float:
        """Return the weight that `select` asks of a column."""
        return self._threshold(share, of_delta)[1] / FIXED_ONE

    def choose_bound(self, subject: str, counts: csr_array, n_over: float, share: float) -> float:
        """Choose one of `BOUNDS` that about `n_over` rows exceed, by the exponential mechanism."""
        dp, norms, scale = _opendp(), _norms(counts), self.deviation(share)
        # All the bounds above the largest row tie, so each doubling costs a little of the score.
        penalty = 2 * scale * np.log2(BOUNDS)

        def scores(people: list[int]) -> NDArray:
            over = len(people) - np.searchsorted(np.sort(norms[people]), BOUNDS, "right")
            return -np.abs(over - round(n_over)) - penalty.round().astype(np.int64)

        space = dp.integers, dp.metrics.linf_distance(T="i64")
        measurement = _transformation(space, scores, lambda n: n) >> dp.measurements.then_noisy_max(
            dp.measures.zero_concentrated_divergence(), scale
        )
        return BOUNDS[self._ask(subject, share, dp.combinators.make_approximate(measurement))]

    def _threshold(self, share: float, of_delta: float) -> tuple[float, int]:
        scale = (FIXED_ONE + 1) * self.deviation(share)
        return scale, _least_threshold(scale, of_delta * SLACK * self._delta / 2)

    def _ask(self, subject: str, share: float, measurement: Any) -> Any:
        self.shares[subject] = self.shares.get(subject, 0) + share
        # OpenDP calls back into Python, where a signal's exception would crash the process. Only
        # the main thread gets those.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._queryable, measurement).result()


@cache
def zcdp_budget(epsilon: float, delta: float) -> float:
    """Return the largest rho that OpenDP converts to (epsilon, delta)."""

    def excess(log_rho: float) -> float:
        return _filter(float(np.exp(log_rho)), delta).map(1)[0] - epsilon

    return float(np.exp(brentq(excess, np.log(epsilon**2 / 1e4 / (1 + epsilon)), 10)) * SLACK)


def selection_weights(counts: csr_array) -> csr_array:
    """Return each person's weights in fixed point. Of too many columns, some are kept at random."""
    rows, columns = counts.nonzero()
    order = np.lexsort((np.random.default_rng().random(len(rows)), rows))
    kept = order[np.arange(len(rows)) - np.searchsorted(rows, rows) < MAX_SELECTED]
    return _bounded(csr_array((np.ones(len(kept)), (rows[kept], columns[kept])), counts.shape), 1)


def bounded_total(counts: csr_array, bound: float) -> float:
    """Return what is left of all the counts after bounding. It is not private."""
    return float(_bounded(counts, bound).sum() / FIXED_ONE)


def _norms(counts: csr_array) -> NDArray:
    return np.sqrt(counts.astype(np.float64).power(2).sum(axis=1))


def _bounded(counts: csr_array, bound: float) -> csr_array:
    """Return the rows in fixed point, rounded down, each with a norm of at most `bound`."""
    factors = FIXED_ONE * bound / np.maximum(_norms(counts), bound)
    values = (counts.data * factors.repeat(np.diff(counts.indptr))).astype(np.int64)
    return csr_array((values, counts.indices, counts.indptr), counts.shape)


def _total(parts: csr_array, people: list[int]) -> NDArray[np.int64]:
    return np.bincount(people, minlength=parts.shape[0]) @ parts


def _selection_distance(n_people: int) -> tuple[int, int, int]:
    """Return how many weights these people change, the change's norm, and its largest entry."""
    return n_people * MAX_SELECTED, n_people * (FIXED_ONE + 1), n_people * FIXED_ONE


@cache
def _least_threshold(scale: float, delta: float) -> int:
    dp = _opendp()

    def is_enough(threshold: int) -> bool:
        measurement = dp.measurements.make_gaussian_threshold(*dp.weights, scale, threshold)
        return measurement.map(_selection_distance(1))[1] <= delta

    return dp.mod.binary_search(
        is_enough, bounds=(FIXED_ONE, FIXED_ONE + 1 + int(12 * scale)), T=int
    )


def _filter(rho: float, delta: float) -> Any:
    """Return the measurement that answers questions. Half of delta is for their selections."""
    dp = _opendp()
    zcdp = dp.measures.approximate(dp.measures.zero_concentrated_divergence())
    odometer = dp.combinators.make_fully_adaptive_composition(*dp.people, zcdp)
    limited = dp.combinators.make_privacy_filter(odometer, 1, (rho, delta / 2))
    return dp.combinators.make_fix_delta(dp.combinators.make_zCDP_to_approxDP(limited), delta)


def _transformation(space: tuple[Any, Any], function: Callable, stability: Callable) -> Any:
    """Declare a function of the list of people, and how far adding some of them can move it."""
    dp = _opendp()
    return dp.transformations.make_user_transformation(*dp.people, *space, function, stability)


@cache
def _opendp() -> SimpleNamespace:
    """Import OpenDP's modules one by one, since its prelude takes seconds. Add the usual spaces."""
    names = "accuracy combinators domains measurements measures metrics mod transformations"
    dp = SimpleNamespace(**{n: import_extra(f"opendp.{n}", "release") for n in names.split()})
    dp.mod.enable_features("contrib", "honest-but-curious")
    integer, distance = dp.domains.atom_domain(T="i64"), dp.metrics.absolute_distance(T="i64")
    dp.integers = dp.domains.vector_domain(integer)
    dp.people = dp.integers, dp.metrics.symmetric_distance()
    dp.weights = dp.domains.map_domain(integer, integer), dp.metrics.l02inf_distance(distance)
    return dp
