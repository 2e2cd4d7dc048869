"""Numbering the steps of batches as symbols, the alphabet of a task machine.

Symbols come as one array, (steps,), for each batch. They count from 0 across all the batches.
"""

from collections.abc import Sequence

import numpy as np
from sklearn.tree import DecisionTreeClassifier

from ..batches import SimilarityBatch, split_by_batch
from ..spaces import row_keys

MAX_REGIONS = 96
_MIN_MEAN_REPEATS = 4
_MAX_TREE_ROWS = 150_000


def exact_symbols(batches: Sequence[SimilarityBatch], *, with_actions: bool) -> list[np.ndarray]:
    """Give each distinct step its own symbol."""
    rows = np.concatenate([batch.rows(with_actions=with_actions) for batch in batches])
    return split_by_batch(np.unique(row_keys(rows), return_inverse=True)[1], batches)


def region_symbols(batches: Sequence[SimilarityBatch], *, with_actions: bool) -> list[np.ndarray]:
    """Give one symbol to each region of steps, for steps that seldom repeat.

    The regions are the leaves of a decision tree that predicts where the group changes.
    """
    rows = np.concatenate([batch.rows(with_actions=with_actions) for batch in batches])
    changes = np.concatenate([_confirmed_changes(batch) for batch in batches])
    tree = DecisionTreeClassifier(
        criterion="entropy", max_leaf_nodes=MAX_REGIONS, min_samples_leaf=20, random_state=0
    )
    tree.fit(rows[-_MAX_TREE_ROWS:], changes[-_MAX_TREE_ROWS:])
    return split_by_batch(np.unique(tree.apply(rows), return_inverse=True)[1], batches)


def count_symbols(symbols: Sequence[np.ndarray]) -> int:
    """Return the size of the alphabet."""
    return max(int(batch_symbols.max()) for batch_symbols in symbols) + 1


def repeat_often(symbols: Sequence[np.ndarray]) -> bool:
    """Return whether the symbols repeat often enough for a contradiction to show."""
    return _MIN_MEAN_REPEATS * count_symbols(symbols) <= sum(map(len, symbols))


def _confirmed_changes(batch: SimilarityBatch) -> np.ndarray:
    """Mark where two steps of one group give way to two of another, as a mistake seldom does."""
    earlier, before, now, after = (np.roll(batch.groups, shift) for shift in (2, 1, 0, -1))
    return (batch.times > 1) & (earlier == before) & (before != now) & (now == after)
