"""A test of whether a move's outcome depends on the episode so far, beyond the task and the place.

Outcomes are split into better and worse than the move's mean. For each move and each value of some
feature of the history, the steps with that value are compared with the move's other steps. The
statistic is their marginal likelihood apart over their maximum likelihood together. Under chance
alone it is bounded by a martingale, so it keeps its level although earlier outcomes decided which
moves were tried.
"""

from collections.abc import Iterator

import numpy as np
from scipy.special import betaln, xlogy

from .atlas import Moves
from .outcomes import kinds_of

_FALSE_ALARM = 1e-4
_LEAST_STEPS = 8
_PERIODS = 2, 3, 4, 5
_MOST_LANDMARKS = 200


def better_than_mean(groups: np.ndarray, outcomes: np.ndarray, tolerance: float) -> np.ndarray:
    means = np.bincount(groups, outcomes)[groups] / np.bincount(groups)[groups]
    return outcomes > means + tolerance


def depends_on_history(groups: np.ndarray, better: np.ndarray, features: list[np.ndarray]) -> bool:
    """All have one entry for each step. `groups` number the moves, and `features` are from 0."""
    varied = np.bincount(groups, better)[groups] > 0
    if not varied.any():
        return False
    groups, better = groups[varied], better[varied]
    all_steps, all_wins = np.bincount(groups), np.bincount(groups, better)
    ratios = []
    for feature in features:
        cells = kinds_of([groups, feature[varied]])
        steps, wins = np.bincount(cells), np.bincount(cells, better)
        group = np.zeros(len(steps), int)
        group[cells] = groups
        total, won = all_steps[group], all_wins[group]
        apart = _log_evidence(wins, steps) + _log_evidence(won - wins, total - steps)
        alike = xlogy(won, won / total) + xlogy(total - won, 1 - won / total)
        ratios.append((apart - alike)[steps >= _LEAST_STEPS])
    found = np.concatenate(ratios)
    return bool(len(found) and found.max() > np.log(len(found) / _FALSE_ALARM))


def history_features(moves: Moves, rewards: np.ndarray, times: np.ndarray) -> Iterator[np.ndarray]:
    """Things that were known before each step. `times` count the steps of each walk from 0."""
    firsts = np.arange(len(times)) - times
    walks = np.cumsum(times == 0)

    def before(values: np.ndarray) -> np.ndarray:
        return np.where(times == 0, 0, np.roll(values, 1) + 1)

    def count_so_far(events: np.ndarray) -> np.ndarray:
        earlier = np.cumsum(events) - events
        return earlier - earlier[firsts]

    def steps_since(events: np.ndarray) -> np.ndarray:
        latest = np.where(np.roll(events, 1) | (times == 0), np.arange(len(times)), 0)
        return np.arange(len(times)) - np.maximum.accumulate(latest)

    yield _whole_histories(moves, times)
    yield times
    yield np.log2(times + 1).astype(int)
    yield from (times % period for period in _PERIODS)
    yield moves.places[firsts]
    yield before(moves.places)
    yield before(moves.actions)
    yield steps_since(moves.arrivals != moves.places)
    is_paid = rewards > np.median(rewards)
    yield count_so_far(is_paid)
    yield steps_since(is_paid)
    # Whether the walk has been at some place, which may have held a key that no expert judged.
    visits = np.bincount(np.unique(np.column_stack([moves.places, walks]), axis=0)[:, 0])
    for place in np.argsort(-visits)[:_MOST_LANDMARKS]:
        yield (count_so_far(moves.places == place) > 0).astype(np.int8)


def _whole_histories(moves: Moves, times: np.ndarray) -> np.ndarray:
    """Steps get one number if their walks are the same up to them."""
    numbers: dict[tuple[int, int, int], int] = {}
    found, history, last_action = [], -1, -1
    for time, place, action in np.column_stack([times, moves.places, moves.actions]).tolist():
        key = (history, last_action, place) if time else (-1, -1, place)
        found.append(history := numbers.setdefault(key, len(numbers)))
        last_action = action
    return np.array(found)


def _log_evidence(wins: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """The probability of these outcomes under Jeffreys' prior on the chance of a win."""
    return betaln(wins + 0.5, steps - wins + 0.5) - betaln(0.5, 0.5)
