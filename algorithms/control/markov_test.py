"""A test of the Markov property: whether a move's outcome depends on the episode so far.

Outcomes are split into better and worse than the move's mean. For each move and each value of some
feature of the history, the steps with that value are compared with the move's other steps. The
statistic is their marginal likelihood apart over their maximum likelihood together. Under chance
alone it is bounded by a martingale, so it keeps its level although earlier outcomes decided which
moves were tried.
"""

from collections.abc import Iterator

import numpy as np
from scipy.special import betaln, xlogy

from .transition_log import Transitions, group_ids

_SIGNIFICANCE = 1e-4
_MIN_STEPS = 8
_PERIODS = 2, 3, 4, 5
_MAX_LANDMARKS = 200


def depends_on_history(moves: np.ndarray, better: np.ndarray, features: list[np.ndarray]) -> bool:
    """Whether some feature predicts a better outcome of some move.

    Every array is (steps,). `moves` numbers each step's move, and features count from 0.
    """
    varied = np.bincount(moves, better)[moves] > 0
    if not varied.any():
        return False
    moves, better = moves[varied], better[varied]
    move_steps, move_wins = np.bincount(moves), np.bincount(moves, better)
    by_feature = []
    for feature in features:
        cells = group_ids([moves, feature[varied]])
        steps, wins = np.bincount(cells), np.bincount(cells, better)
        move_of_cell = np.zeros(len(steps), int)
        move_of_cell[cells] = moves
        total, won = move_steps[move_of_cell], move_wins[move_of_cell]
        apart = _log_evidence(wins, steps) + _log_evidence(won - wins, total - steps)
        together = xlogy(won, won / total) + xlogy(total - won, 1 - won / total)
        by_feature.append((apart - together)[steps >= _MIN_STEPS])
    log_ratios = np.concatenate(by_feature)
    return bool(len(log_ratios) and log_ratios.max() > np.log(len(log_ratios) / _SIGNIFICANCE))


def better_than_mean(moves: np.ndarray, outcomes: np.ndarray, tolerance: float) -> np.ndarray:
    """Return whether each step's outcome exceeds the mean outcome of its move: (steps,)."""
    means = np.bincount(moves, outcomes)[moves] / np.bincount(moves)[moves]
    return outcomes > means + tolerance


def history_features(
    transitions: Transitions, rewards: np.ndarray, times: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield features, (steps,), that were known before each step. `times` is 0 after each reset."""
    ids, first_steps = transitions.observation_ids, np.arange(len(times)) - times

    def previous(values: np.ndarray) -> np.ndarray:
        return np.where(times == 0, 0, np.roll(values, 1) + 1)

    def count_so_far(events: np.ndarray) -> np.ndarray:
        earlier = np.cumsum(events) - events
        return earlier - earlier[first_steps]

    def steps_since(events: np.ndarray) -> np.ndarray:
        latest = np.where(np.roll(events, 1) | (times == 0), np.arange(len(times)), 0)
        return np.arange(len(times)) - np.maximum.accumulate(latest)

    yield _history_ids(transitions, times)
    yield times
    yield np.log2(times + 1).astype(int)
    yield from (times % period for period in _PERIODS)
    yield ids[first_steps]
    yield previous(ids)
    yield previous(transitions.actions)
    yield steps_since(transitions.next_ids != ids)
    is_rewarded = rewards > np.median(rewards)
    yield count_so_far(is_rewarded)
    yield steps_since(is_rewarded)
    # Whether the episode has passed a landmark, which may have held a key that no expert judged.
    visits = np.bincount(np.unique(np.column_stack([ids, np.cumsum(times == 0)]), axis=0)[:, 0])
    for landmark in np.argsort(-visits)[:_MAX_LANDMARKS]:
        yield (count_so_far(ids == landmark) > 0).astype(np.int8)


def _history_ids(transitions: Transitions, times: np.ndarray) -> np.ndarray:
    """Give two steps the same number if their episodes are the same up to them."""
    numbers: dict[tuple[int, int, int], int] = {}
    histories, history, last_action = [], -1, -1
    steps = np.column_stack([times, transitions.observation_ids, transitions.actions])
    for time, observation_id, action in steps.tolist():
        key = (history, last_action, observation_id) if time else (-1, -1, observation_id)
        histories.append(history := numbers.setdefault(key, len(numbers)))
        last_action = action
    return np.array(histories)


def _log_evidence(wins: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return the log probability of these outcomes under Jeffreys' prior on the chance of a win."""
    return betaln(wins + 0.5, steps - wins + 0.5) - betaln(0.5, 0.5)
