"""Averaging the noise out of rewards, where the same steps recur.

A value sums many rewards, so a policy that learns from noisy ones goes round whichever loop has
been lucky. Each step's reward is therefore replaced by the mean of its repeats. That is shrunk
toward the mean of its kind, and that toward the mean of all, by as much as noise accounts for.
"""

import numpy as np

from ..outcomes import number_distinct

_MIN_REPEATS = 100
"""Estimating the noise takes this many repeats of a step that gave a new reward."""
_MIN_DISTINCT_SHARE = 0.2
"""The least number of distinct rewards per distinct pair of a step and a reward. It is low because
episodes with one seed draw the same noise at different steps."""


def are_noisy(rewards: np.ndarray, keys: np.ndarray) -> bool:
    """Return whether steps with equal keys often differ in their reward, by a real number.

    Rewards that are drawn from a few values do not count. `denoised` would take their equal draws
    for replays of one seed, and drop them.
    """
    levels = np.unique(rewards, return_inverse=True)[1]
    pairs, steps = (number_distinct(*each).max() + 1 for each in ([keys, levels], [keys]))
    return bool(pairs - steps >= _MIN_REPEATS and levels.max() >= _MIN_DISTINCT_SHARE * pairs)


def denoised(rewards: np.ndarray, keys: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    """Return each step's expected reward. All arrays are (steps,), and `are_noisy` must hold.

    A key stands for an observation, an action and the next observation, and a kind for what the
    step did to the task.
    """
    groups, kinds = number_distinct(kinds, keys), number_distinct(kinds)
    # Replaying a seed repeats its noise, which is no new evidence.
    levels = np.unique(rewards, return_inverse=True)[1]
    new = np.unique(number_distinct(groups, levels), return_index=True)[1]
    counts = np.bincount(groups[new])
    means = np.bincount(groups[new], rewards[new]) / counts
    noise = np.square(rewards - means[groups])[new].sum() / max(len(new) - len(counts), 1)

    kind_of = kinds[np.unique(groups, return_index=True)[1]]
    kind_counts = np.bincount(kind_of, counts)
    kind_means = np.bincount(kind_of, counts * means) / kind_counts
    overall = np.average(kind_means, weights=kind_counts)
    of_kinds = _shrunk(kind_means - overall, kind_counts, np.zeros(len(kind_counts), int), noise)
    of_groups = _shrunk(means - kind_means[kind_of], counts, kind_of, noise)
    return overall + of_kinds[kinds] + of_groups[groups]


def _shrunk(
    deviations: np.ndarray, counts: np.ndarray, families: np.ndarray, variance: float
) -> np.ndarray:
    """Shrink means of `counts` noisy values toward 0. Those of one family share a prior.

    Empirical Bayes suits many small deviations. The non-negative garrote (Breiman, 1995) keeps a
    single large one, such as a rare prize.
    """
    squares, errors = np.square(deviations) + 1e-30, variance / counts + 1e-30
    excess = np.bincount(families, counts * (squares - errors)) / np.bincount(families, counts)
    spreads = excess.clip(0)[families]
    garrote = 1 - 2 * np.log(len(counts)) * errors / squares
    return np.maximum(spreads / (spreads + errors), garrote) * deviations
