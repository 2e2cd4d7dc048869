"""What a batch shows about whether any encoder could reproduce its groups."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

import numpy as np
from sklearn.tree import DecisionTreeClassifier

from ..batches import UNJUDGED, SimilarityBatch
from ..spaces import row_keys

# Steps as symbols, so that a task machine can be a table.

MAX_REGIONS = 96
_LEAST_REPEATS = 4
_ROWS_FOR_REGIONS = 150_000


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
    tree.fit(rows[-_ROWS_FOR_REGIONS:], changes[-_ROWS_FOR_REGIONS:])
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


_RESET = -2
_ROWS_FOR_TREE = 10_000


def history_conflicts(batch: SimilarityBatch, *, with_actions: bool) -> int:
    """Steps whose group differs from that of other steps with the very same history."""
    histories: dict[tuple[int, bytes], int] = {}
    keys, history = [], _RESET
    for time, row in zip(batch.times, _rows(batch, with_actions), strict=True):
        history = histories.setdefault((history if time else _RESET, row), len(histories))
        keys.append(history)
    return _outvoted(keys, batch.groups)


def step_conflicts(batch: SimilarityBatch, *, with_actions: bool) -> int:
    """Steps that break equation 3: the same group and observation led to another group."""
    previous = batch.previous(batch.groups, _RESET)
    keys = zip(previous.tolist(), _rows(batch, with_actions), strict=True)
    return _outvoted(keys, np.where(previous == UNJUDGED, UNJUDGED, batch.groups))


def skips_in_runs(batch: SimilarityBatch) -> bool:
    """Whether unjudged steps come in stretches, and not one here and there."""
    skipped = batch.groups == UNJUDGED
    return 2 * _skips_missed(batch.previous(skipped.astype(int), 2), skipped) < _skips_missed(
        np.zeros(len(skipped), int), skipped
    )


def skips_by_task(batch: SimilarityBatch, symbols: np.ndarray) -> bool:
    """Whether those stretches follow the history, and not just the observation or the clock."""
    skipped = batch.groups == UNJUDGED
    by_last = _skips_missed(batch.previous(skipped.astype(int), 2), skipped)
    others = (_skips_missed(keys, skipped) for keys in (symbols, batch.times))
    return skips_in_runs(batch) and 2 * by_last < min(others)


def _skips_missed(keys: np.ndarray, skipped: np.ndarray) -> int:
    """By a guess that knows only each step's key."""
    skips = np.bincount(keys, skipped)
    return int(np.minimum(skips, np.bincount(keys) - skips).sum())


def depends_on_actions(batch: SimilarityBatch) -> bool:
    """Whether seeing the action halves a decision tree's mistakes about the next group."""
    previous = batch.previous(batch.groups, _RESET)
    usable = np.flatnonzero((previous != UNJUDGED) & (batch.groups != UNJUDGED))[:_ROWS_FOR_TREE]
    blind = seeing = 0
    # One tree per previous group, since group numbers have no order to split on.
    for group in np.unique(previous[usable]):
        rows = usable[previous[usable] == group]
        observations, groups = batch.observations[rows], batch.groups[rows]
        if len(rows) >= 20 and np.ptp(groups) > 0:
            blind += _tree_mistakes(observations, groups)
            seeing += _tree_mistakes(np.hstack([observations, batch.actions[rows]]), groups)
    return blind > 2 * seeing + 5


def _tree_mistakes(inputs: np.ndarray, groups: np.ndarray) -> int:
    """Cross-validated over two halves."""
    first = np.arange(len(groups)) < len(groups) // 2
    mistakes = 0
    for half in (first, ~first):
        tree = DecisionTreeClassifier(random_state=0).fit(inputs[half], groups[half])
        mistakes += int((tree.predict(inputs[~half]) != groups[~half]).sum())
    return mistakes


def _rows(batch: SimilarityBatch, with_actions: bool) -> Iterator[bytes]:
    return (row.tobytes() for row in batch.steps(with_actions))


def _outvoted(keys: Iterable[Hashable], groups: np.ndarray) -> int:
    votes: dict[Hashable, Counter[int]] = defaultdict(Counter)
    for key, group in zip(keys, groups.tolist(), strict=True):
        if group != UNJUDGED:
            votes[key][group] += 1
    return sum(counts.total() - max(counts.values()) for counts in votes.values())
