"""What one batch shows: its steps as symbols, and whether any encoder could reproduce its groups.

A symbol is the number of a step in the alphabet of a task machine. Symbols come as one array,
(steps,), for each batch. They count from 0 across all the batches.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from sklearn.tree import DecisionTreeClassifier

from ..batches import UNJUDGED, SimilarityBatch, split_by_batch
from ..spaces import row_keys

MAX_REGIONS = 96
_MIN_MEAN_REPEATS = 4
_MAX_REGION_ROWS = 150_000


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
    tree.fit(rows[-_MAX_REGION_ROWS:], changes[-_MAX_REGION_ROWS:])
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


_RESET = -2
"""Stands for the group, or the history, before an episode's first step."""
_MAX_TREE_ROWS = 10_000


def history_conflicts(batch: SimilarityBatch, *, with_actions: bool) -> int:
    """Count the steps whose group differs from that of most steps with the very same history."""
    histories = history_ids(batch.rows(with_actions=with_actions), batch.times)
    return _count_minority(histories.tolist(), batch.groups)


def history_ids(rows: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Give two rows the same number if their episodes are the same up to them: (steps,).

    `times` has each row's position in its episode.
    """
    numbers: dict[tuple[int, bytes], int] = {}
    ids, history = [], _RESET
    for time, row in zip(times.tolist(), row_keys(rows).tolist(), strict=True):
        extended = history if time else _RESET, row
        ids.append(history := numbers.setdefault(extended, len(numbers)))
    return np.array(ids)


def step_conflicts(batch: SimilarityBatch, *, with_actions: bool) -> int:
    """Count the steps that break equation 3: the same group and observation led elsewhere."""
    previous = batch.previous(batch.groups, _RESET)
    rows = row_keys(batch.rows(with_actions=with_actions)).tolist()
    keys = zip(previous.tolist(), rows, strict=True)
    return _count_minority(keys, np.where(previous == UNJUDGED, UNJUDGED, batch.groups))


def may_hold_mistakes(batch: SimilarityBatch, *, with_actions: bool) -> bool:
    """Return False only if steps repeat, so that mistakes would show as conflicts, and none do."""
    would_show = repeat_often(exact_symbols([batch], with_actions=False))
    return not would_show or step_conflicts(batch, with_actions=with_actions) > 0


def skips_in_runs(batch: SimilarityBatch) -> bool:
    """Return whether unjudged steps come in stretches, and not one here and there."""
    return 2 * _skip_errors(batch) < _skip_errors(batch, np.zeros(len(batch.groups), int))


def skips_by_task(batch: SimilarityBatch, symbols: np.ndarray) -> bool:
    """Return whether stretches of unjudged steps follow the task, not the symbol or the time."""
    other_errors = min(_skip_errors(batch, symbols), _skip_errors(batch, batch.times))
    return skips_in_runs(batch) and 2 * _skip_errors(batch) < other_errors


def depends_on_actions(batch: SimilarityBatch) -> bool:
    """Return whether seeing the action halves a decision tree's errors about the next group."""
    previous = batch.previous(batch.groups, _RESET)
    usable = np.flatnonzero((previous != UNJUDGED) & (batch.groups != UNJUDGED))[:_MAX_TREE_ROWS]
    errors_without = errors_with = 0
    # One tree per previous group, since group numbers have no order to split on.
    for group in np.unique(previous[usable]):
        rows = usable[previous[usable] == group]
        observations, groups = batch.observations[rows], batch.groups[rows]
        if len(rows) >= 20 and np.ptp(groups) > 0:
            errors_without += _tree_errors(observations, groups)
            errors_with += _tree_errors(np.hstack([observations, batch.actions[rows]]), groups)
    return errors_without > 2 * errors_with + 5


def _count_minority(keys: Iterable[Hashable], groups: np.ndarray) -> int:
    """Count the judged steps whose group is not the commonest one for their key."""
    votes: dict[Hashable, Counter[int]] = defaultdict(Counter)
    for key, group in zip(keys, groups.tolist(), strict=True):
        if group != UNJUDGED:
            votes[key][group] += 1
    return sum(counts.total() - max(counts.values()) for counts in votes.values())


def _skip_errors(batch: SimilarityBatch, keys: np.ndarray | None = None) -> int:
    """Count the errors of the best guess, from its key alone, at whether each step is unjudged.

    The default key says whether the step before was judged, was unjudged or does not exist.
    """
    skipped = batch.groups == UNJUDGED
    keys = batch.previous(skipped.astype(int), 2) if keys is None else keys
    skips = np.bincount(keys, skipped)
    return int(np.minimum(skips, np.bincount(keys) - skips).sum())


def _tree_errors(inputs: np.ndarray, groups: np.ndarray) -> int:
    """Count a decision tree's errors in two-fold cross-validation."""
    first_half = np.arange(len(groups)) < len(groups) // 2
    errors = 0
    for half in (first_half, ~first_half):
        tree = DecisionTreeClassifier(random_state=0).fit(inputs[half], groups[half])
        errors += int((tree.predict(inputs[~half]) != groups[~half]).sum())
    return errors
