"""Similarity batches: the one kind of message that leaves an expert.

An expert does not name its tasks. It sends episodes whose steps are sorted into *groups*, where
steps of one group have the same task. The groups are numbered afresh for every batch.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

UNJUDGED = -1
"""The group of a step on which the expert has no opinion."""
MAX_TASKS = 1_024


@dataclass(frozen=True)
class SimilarityBatch:
    """Concatenated episodes, with one row for each observation, and each row's group."""

    observations: np.ndarray
    """(steps, columns), as `Layout` flattens them."""
    actions: np.ndarray
    """(steps, columns): the action that led to each row, and zeros after a reset."""
    groups: np.ndarray
    """(steps,): from 0, or UNJUDGED. The numbers mean nothing in any other batch."""
    lengths: np.ndarray
    """(episodes,): the number of rows in each episode."""

    @property
    def group_count(self) -> int:
        return int(self.groups.max()) + 1

    @property
    def starts(self) -> np.ndarray:
        """(episodes,): the first row of each episode."""
        return np.cumsum(self.lengths) - self.lengths

    @property
    def times(self) -> np.ndarray:
        """(steps,): each row's position in its episode."""
        return np.arange(len(self.groups)) - np.repeat(self.starts, self.lengths)

    @property
    def switches(self) -> np.ndarray:
        """(steps,): whether a row enters a group, as the first judged row of an episode does."""
        return (self.groups != self.previous(self.groups, UNJUDGED)) & (self.groups != UNJUDGED)

    def rows(self, *, with_actions: bool) -> np.ndarray:
        """Return the observations, with the actions beside them if asked: (steps, columns)."""
        return np.hstack([self.observations, self.actions]) if with_actions else self.observations

    def select_episodes(self, mask: np.ndarray) -> "SimilarityBatch":
        """Return the episodes of a mask, (episodes,), as a batch of their own."""
        rows = np.repeat(mask, self.lengths)
        columns = self.observations[rows], self.actions[rows], renumber_groups(self.groups[rows])
        return SimilarityBatch(*columns, self.lengths[mask])

    def previous(self, values: np.ndarray, at_start: float) -> np.ndarray:
        """Shift `values`, (steps, ...), one step later. An episode's first row gets `at_start`."""
        shifted = np.roll(values, 1, axis=0)
        shifted[self.starts] = at_start
        return shifted


NamedBatches = Sequence[tuple[str, SimilarityBatch]]
"""Batches with their experts' names, oldest first. So `dict` of them gives each one's newest."""


def concatenate_batches(batches: Sequence[SimilarityBatch]) -> SimilarityBatch:
    """Join batches into one. Its groups are meaningful only if theirs are numbered alike."""
    fields = zip(*(vars(batch).values() for batch in batches), strict=True)
    observations, actions, groups, lengths = map(np.concatenate, fields)
    return SimilarityBatch(observations, actions, renumber_groups(groups), lengths)


def split_by_batch(values: np.ndarray, batches: Sequence[SimilarityBatch]) -> list[np.ndarray]:
    """Split one value per step of all the batches into an array for each batch."""
    return np.split(values, np.cumsum([len(batch.groups) for batch in batches])[:-1])


def renumber_groups(groups: np.ndarray) -> np.ndarray:
    """Number the groups from 0 without gaps, in the same order. UNJUDGED stays as it is."""
    numbers = np.unique(np.append(groups, UNJUDGED), return_inverse=True)[1]
    return (numbers[:-1] - 1).astype(np.int32)


class RequestBatches(Protocol):
    """Returns a fresh batch from each live expert, by name. With `explore`, it seeks rare tasks."""

    def __call__(self, steps: int, explore: bool = True) -> Mapping[str, SimilarityBatch]: ...
