"""How much a memory helps to predict an outcome, such as a step's reward or an expert's group.

Each step has a *context*: what is known of it without memory, such as the action and the
observation. The outcomes of steps with the same context and the same state of memory come from one
distribution, which has a Dirichlet prior centred on the context's own and is integrated out. A
memory's *gain* is how many nats that saves over the context alone. A search sets the gain against
the memory's description length, so it keeps the smallest memory that explains the outcomes.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import chdtri, gammaln, xlogy

CONCENTRATION = 1.0
"""The total of each Dirichlet prior."""
CONTEXT_COST = 1.0
"""The nats that it costs to say that the memory matters in one more context."""
_COST_OF_ANY_CONTEXT = 0.1
"""This settles near ties in favour of the coarser kind of context."""
MAX_EXACT_LEVELS = 32
_LEVEL_WIDTH = 3.2
"""In standard deviations of the noise. One noisy reward in nine then falls outside its level."""
_MAX_NOISY_LEVELS = 12
_QUARTILE_OF_DIFFERENCE = 0.4506
"""The lower quartile of the distance between two standard normal numbers."""
_MIN_TIMED_VALUES, _MIN_RECURRING_VALUES = 6, 3
_SIGNIFICANCE, _MIN_Z_SCORE = 1e-3, 4.0


@dataclass(frozen=True)
class Outcomes:
    """The steps whose outcome is uncertain given their context. Each array is (those steps,)."""

    rows: np.ndarray
    """For each step, the row after which the memory's state must predict it. They rise."""
    contexts: np.ndarray
    values: np.ndarray
    """The outcomes, from 0."""
    priors: np.ndarray
    """The share of each step's outcome in its context."""
    log_evidence: float
    """The log probability of all steps' outcomes, given the contexts alone."""

    @classmethod
    def of(
        cls, rows: np.ndarray, contexts: np.ndarray, values: np.ndarray, *, is_noisy: bool = False
    ) -> "Outcomes":
        """Drop the contexts with one outcome and, if `is_noisy`, those that show only noise."""
        contexts, values = number_distinct(contexts), number_distinct(values)
        counts = contingency_table(contexts, values)
        shares = counts / counts.sum(axis=1, keepdims=True)
        is_uncertain = shares.max(axis=1) < 1
        if is_noisy and (unusual := _are_unusual(counts, shares)).any():
            is_uncertain &= unusual
        overall = counts.sum(axis=0) / len(values)
        # A context has a distribution of its own only where that is worth its cost.
        own = np.bincount(contexts, _log_probabilities(contexts, values, overall[values]))
        best = np.maximum(own - CONTEXT_COST, counts @ np.log(overall))
        log_evidence = float(best.sum()) - _COST_OF_ANY_CONTEXT * len(counts)
        kept = is_uncertain[contexts]
        priors = shares[contexts, values][kept]
        return cls(rows[kept], number_distinct(contexts[kept]), values[kept], priors, log_evidence)

    def __len__(self) -> int:
        return len(self.rows)

    def last(self, count: int) -> "Outcomes":
        """Return the latest steps alone."""
        arrays = self.rows, self.contexts, self.values, self.priors
        rows, contexts, values, priors = (array[-count:] for array in arrays)
        return Outcomes(rows, contexts, values, priors, self.log_evidence)

    def gain(self, states: np.ndarray) -> float:
        """Return the gain of a memory that has these states, one for each row of the episodes."""
        if not len(self):
            return 0.0
        cells = number_distinct(self.contexts, states[self.rows])
        gains = _log_probabilities(cells, self.values, self.priors) - np.log(self.priors)
        return float((np.bincount(self.contexts, gains) - CONTEXT_COST).clip(0).sum())

    def shares(self, states: np.ndarray) -> np.ndarray:
        """Return how common each step's outcome is among the steps of its context and state."""
        cells = number_distinct(self.contexts, states[self.rows])
        pairs = number_distinct(cells, self.values)
        return np.bincount(pairs)[pairs] / np.bincount(cells)[cells]

    def depend_on(self, states: np.ndarray) -> bool:
        """Return whether steps of one context agree clearly more often if their states do too.

        Unlike the gain, this pays nothing for each context, so it can use very fine ones.
        """
        cells = number_distinct(self.contexts, states[self.rows])
        has_others = np.bincount(cells)[cells] > 1

        def agreement(keys: np.ndarray) -> np.ndarray:
            pairs = number_distinct(keys, self.values)
            alike, others = np.bincount(pairs)[pairs] - 1, np.bincount(keys)[keys] - 1
            return alike[has_others] / others[has_others]

        excess = agreement(cells) - agreement(self.contexts)
        return bool(excess.sum() > _MIN_Z_SCORE * np.sqrt(np.square(excess).sum()))

    def are_determined_by(self, states: np.ndarray) -> bool:
        """Return whether the same context and state always had the same outcome."""
        return bool((self.shares(states) == 1).all())


def number_distinct(*columns: np.ndarray) -> np.ndarray:
    """Number the distinct rows of columns of whole numbers, (n,) each, from 0 in sorted order."""
    codes, limit = np.zeros(len(columns[0]), np.int64), 1
    for column in columns:
        span = int(column.max(initial=0)) - int(column.min(initial=0)) + 1
        if limit * span > 2**62:  # Renumber first, or the codes would overflow.
            codes, limit = np.unique(codes, return_inverse=True)[1], len(codes)
        codes, limit = codes * span + column, limit * span
    return np.unique(codes, return_inverse=True)[1]


def without_time_discount(rewards: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Give one value to a bonus whose size depends on the step's number. Arrays are (steps,).

    Each of its values is paid at only one time, and no time has two. A memory would otherwise gain
    more by keeping time than by telling when the bonus is due. Only equality of rewards is used.
    """
    _, first, inverse, counts = np.unique(
        rewards, return_index=True, return_inverse=True, return_counts=True
    )
    paid_at = times[first]
    is_timed = np.bincount(inverse, times != paid_at[inverse]) == 0
    is_timed &= paid_at < times.max(initial=0)  # What the last step pays may be a fine.
    is_bonus = len(np.unique(paid_at[is_timed])) == is_timed.sum() >= _MIN_TIMED_VALUES
    # A random reward also has each value at only one time, but never twice.
    if not is_bonus or np.sum(counts[is_timed] > 1) < _MIN_RECURRING_VALUES:
        return rewards
    return np.where(is_timed[inverse], rewards[first[is_timed].min()], rewards)


def reward_levels(rewards: np.ndarray) -> tuple[np.ndarray, bool]:
    """Round consecutive rewards, (steps,), to a few levels. Also return whether that lost any.

    Levels are numbered as they first occur, so they do not show which of two rewards is higher.
    """
    if not (len(rewards) and (spread := np.ptp(rewards))):
        return np.zeros(len(rewards), np.int64), False
    rounded = np.round(1e6 * (rewards - rewards[0]) / spread)
    if is_noisy := len(np.unique(rounded)) > MAX_EXACT_LEVELS:
        noise = np.quantile(np.abs(np.diff(rewards)), 0.25) / _QUARTILE_OF_DIFFERENCE
        width = max(_LEVEL_WIDTH * noise, spread / _MAX_NOISY_LEVELS)
        rounded = np.round((rewards - np.median(rewards)) / width)
    _, first, levels = np.unique(rounded, return_index=True, return_inverse=True)
    return first.argsort().argsort()[levels], is_noisy


def in_unusual_context(contexts: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return whether the outcomes in each step's context differ from most contexts': (steps,)."""
    contexts, values = number_distinct(contexts), number_distinct(values)
    counts = contingency_table(contexts, values)
    return _are_unusual(counts, counts / counts.sum(axis=1, keepdims=True))[contexts]


def contingency_table(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Count each pair of categories. Both arrays are (steps,), and numbered from 0."""
    counts = np.zeros((first.max() + 1, second.max() + 1))
    np.add.at(counts, (first, second), 1)
    return counts


def _log_probabilities(cells: np.ndarray, values: np.ndarray, priors: np.ndarray) -> np.ndarray:
    """Return each step's share, (steps,), of its cell's Dirichlet-multinomial log probability."""
    pairs, weights = number_distinct(cells, values), CONCENTRATION * priors
    alike, total = np.bincount(pairs)[pairs], np.bincount(cells)[cells]
    numerator = (gammaln(weights + alike) - gammaln(weights)) / alike
    return numerator - (gammaln(CONCENTRATION + total) - gammaln(CONCENTRATION)) / total


def _are_unusual(counts: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Return whether each context's outcomes differ from the median context's, by a G-test."""
    totals = counts.sum(axis=1, keepdims=True)
    usual = np.median(shares, axis=0) + 1 / totals.mean() / counts.shape[1]
    statistics = 2 * xlogy(counts, shares * usual.sum() / usual).sum(axis=1)
    return statistics > chdtri(max(counts.shape[1] - 1, 1), _SIGNIFICANCE)
