"""The one kind of message that leaves an expert."""

from dataclasses import dataclass

import numpy as np

UNJUDGED = -1


@dataclass(frozen=True)
class SimilarityBatch:
    """Episodes laid end to end, one row per observation.

    Equal group numbers mean the same task. They mean nothing in any other batch.
    """

    observations: np.ndarray
    """(steps, columns), as `Layout` lays them out."""
    actions: np.ndarray
    """(steps, columns): the random action that led to each row, and zeros after a reset."""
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
        return (self.groups != self.before(self.groups, UNJUDGED)) & (self.groups != UNJUDGED)

    def before(self, values: np.ndarray, at_start: float) -> np.ndarray:
        """Each row's predecessor among per-row `values`, and `at_start` after a reset."""
        previous = np.roll(values, 1, axis=0)
        previous[self.starts] = at_start
        return previous
