"""Steps as symbols, so that a task machine can be a table."""

from collections.abc import Sequence

import numpy as np
from sklearn.tree import DecisionTreeClassifier

from ..experts.batch import SimilarityBatch
from ..layout import row_keys

MAX_REGIONS = 96
_LEAST_REPEATS = 4
_ROWS_FOR_TREE = 150_000


def exact_symbols(batches: Sequence[SimilarityBatch], *, with_actions: bool) -> list[np.ndarray]:
    """Equal steps get equal numbers, from 0."""
    rows = np.concatenate([batch.steps(with_actions) for batch in batches])
    return _by_batch(np.unique(row_keys(rows), return_inverse=True)[1], batches)


def region_symbols(batches: Sequence[SimilarityBatch], *, with_actions: bool) -> list[np.ndarray]:
    """For steps that seldom repeat: the leaves of a tree that seeks where groups change."""
    rows = np.concatenate([batch.steps(with_actions) for batch in batches])
    changes = np.concatenate([_lasting_changes(batch) for batch in batches])
    tree = DecisionTreeClassifier(
        criterion="entropy", max_leaf_nodes=MAX_REGIONS, min_samples_leaf=20, random_state=0
    )
    tree.fit(rows[-_ROWS_FOR_TREE:], changes[-_ROWS_FOR_TREE:])
    return _by_batch(np.unique(tree.apply(rows), return_inverse=True)[1], batches)


def symbol_count(symbols: Sequence[np.ndarray]) -> int:
    return max(int(some.max()) for some in symbols) + 1


def repeat_often(symbols: Sequence[np.ndarray]) -> bool:
    """Enough for a contradiction to show."""
    return _LEAST_REPEATS * symbol_count(symbols) <= sum(map(len, symbols))


def _lasting_changes(batch: SimilarityBatch) -> np.ndarray:
    """Two steps of one group, then two of another. A lone mistake seldom looks like that."""
    earlier, before, now, after = (np.roll(batch.groups, by) for by in (2, 1, 0, -1))
    return (batch.times > 1) & (earlier == before) & (before != now) & (now == after)


def _by_batch(symbols: np.ndarray, batches: Sequence[SimilarityBatch]) -> list[np.ndarray]:
    return np.split(symbols, np.cumsum([len(batch.groups) for batch in batches])[:-1])
