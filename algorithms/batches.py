"""The one kind of message that leaves an expert."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

UNJUDGED = -1
MAX_TASKS = 1_024


@dataclass(frozen=True)
class SimilarityBatch:
    """Episodes laid end to end, one row per observation.

    Equal group numbers mean the same task. They mean nothing in any other batch.
    """

    observations: np.ndarray
    """(steps, columns), as `Layout` lays them out."""
    actions: np.ndarray
    """(steps, columns): the action that led to each row, and zeros after a reset."""
    groups: np.ndarray
    """(steps,): from 0, or UNJUDGED."""
    lengths: np.ndarray
    """(episodes,): the rows in each."""

    @property
    def group_count(self) -> int:
        return int(self.groups.max()) + 1

    @property
    def starts(self) -> np.ndarray:
        """(episodes,): the first row of each."""
        return np.cumsum(self.lengths) - self.lengths

    @property
    def times(self) -> np.ndarray:
        """(steps,): each row's position in its episode."""
        return np.arange(len(self.groups)) - np.repeat(self.starts, self.lengths)

    @property
    def switches(self) -> np.ndarray:
        """(steps,): whether a row enters a group, as the first of an episode does."""
        return (self.groups != self.previous(self.groups, UNJUDGED)) & (self.groups != UNJUDGED)

    def steps(self, with_actions: bool) -> np.ndarray:
        """(steps, columns): the observations, and perhaps the actions beside them."""
        return np.hstack([self.observations, self.actions]) if with_actions else self.observations

    def select_episodes(self, chosen: np.ndarray) -> "SimilarityBatch":
        """Those of a mask, (episodes,), as a batch of their own."""
        rows = np.repeat(chosen, self.lengths)
        groups = renumber_groups(self.groups[rows])
        return SimilarityBatch(
            self.observations[rows], self.actions[rows], groups, self.lengths[chosen]
        )

    def previous(self, values: np.ndarray, at_start: float) -> np.ndarray:
        """Each row's predecessor among per-row `values`, and `at_start` after a reset."""
        previous = np.roll(values, 1, axis=0)
        previous[self.starts] = at_start
        return previous


NamedBatches = Sequence[tuple[str, SimilarityBatch]]


def concatenate_batches(batches: Sequence[SimilarityBatch]) -> SimilarityBatch:
    """One batch, from several whose group numbers mean the same."""
    fields = zip(*(vars(batch).values() for batch in batches), strict=True)
    observations, actions, groups, lengths = map(np.concatenate, fields)
    return SimilarityBatch(observations, actions, renumber_groups(groups), lengths)


def renumber_groups(groups: np.ndarray) -> np.ndarray:
    """The same groups, numbered from 0 in the same order."""
    numbers = np.unique(np.append(groups, UNJUDGED), return_inverse=True)[1]
    return (numbers[:-1] - 1).astype(np.int32)
