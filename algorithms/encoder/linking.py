"""Giving a batch's shuffled groups the lasting codes that other batches' groups have."""

from collections.abc import Callable

import numpy as np

from ..experts.batch import UNJUDGED, SimilarityBatch

START = 0
"""The code before the first observation, which may itself set the task."""
_PLAUSIBLE = 0.02
"""The mean probability below which a group is taken for a task not seen before."""

Predict = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Previous codes (n,) and row numbers (n,) -> the next code's probabilities, (n, codes)."""


def link(
    batch: SimilarityBatch, predict: Predict, code_count: int, running: np.ndarray
) -> np.ndarray:
    """Each group's code: (groups,). A new task gets the next code from `code_count` on.

    Follows the switches outward from the start, and settles the best supported group first.
    A switch out of unjudged steps starts from `running`, the encoder's own code at each row.
    Such a guess gets worse with each gap, so it counts for less.
    """
    groups, group_count = batch.groups, batch.group_count
    previous = batch.before(groups, group_count)
    entering = batch.switches
    votes = np.zeros((group_count, code_count))
    weights = np.zeros(group_count)

    def vote(rows: np.ndarray, codes: np.ndarray, weight: np.ndarray) -> None:
        np.add.at(weights, groups[rows], weight)
        np.add.at(votes, groups[rows], predict(codes, rows) * weight[:, None])

    def follow(group: int, code: int) -> None:
        rows = np.flatnonzero(entering & (previous == group))
        if code < code_count:
            vote(rows, np.full(len(rows), code), np.ones(len(rows)))

    after_gap = entering & (previous == UNJUDGED)
    gaps = np.cumsum(after_gap)
    gaps -= np.repeat(gaps[batch.starts], batch.lengths)
    vote(
        np.flatnonzero(after_gap),
        batch.before(running, START)[after_gap],
        0.1 / gaps[after_gap] ** 2,
    )
    follow(group_count, START)

    codes = np.full(group_count, -1)
    free = np.arange(code_count) != START
    while (unsettled := codes < 0).any():
        support = votes * (votes > _PLAUSIBLE * weights[:, None]) * free * unsettled[:, None]
        if not support.any():
            codes[unsettled] = code_count + np.arange(unsettled.sum())
            break
        group, code = np.unravel_index(support.argmax(), support.shape)
        codes[group], free[code] = code, False
        follow(int(group), int(code))
    return codes
