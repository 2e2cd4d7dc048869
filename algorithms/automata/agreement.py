"""Scores of how well predicted tasks match an expert's groups, however either is numbered."""

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import binary_opening
from scipy.optimize import linear_sum_assignment

from ..batches import UNJUDGED

MIN_SKILL, MIN_WORST_GROUP_PURITY = 0.4, 0.9
_MIN_ERROR_RUN = 5


@dataclass(frozen=True)
class Agreement:
    """Scores over the steps that an expert judged. For each, 1 is perfect."""

    accuracy: float
    """The share of steps that are right under the best one-to-one matching of tasks to groups."""
    balanced: float
    """The accuracy with every group weighted equally, so that a missed rare task shows."""
    purity: float
    """The share that is right if each task predicts its commonest group, so tasks may merge."""
    skill: float
    """The purity, rescaled so that always predicting the commonest group gives 0."""
    worst_group_purity: float
    """The purity in the worst group, where only runs of five or more wrong steps count as errors.

    A machine in the wrong state stays wrong, while a judge's random mistakes do not.
    """

    @property
    def is_explained(self) -> bool:
        """Whether the disagreement that is left looks like the judge's own random mistakes."""
        return self.skill >= MIN_SKILL and self.worst_group_purity >= MIN_WORST_GROUP_PURITY


def agreement(tasks: np.ndarray, groups: np.ndarray) -> Agreement:
    """Compare predicted tasks, (steps,), with an expert's groups, (steps,)."""
    judged = groups != UNJUDGED
    _, group_index = np.unique(groups[judged], return_inverse=True)
    _, task_index = np.unique(tasks[judged], return_inverse=True)
    confusion = np.zeros((group_index.max() + 1, task_index.max() + 1))
    np.add.at(confusion, (group_index, task_index), 1)
    sizes = confusion.sum(axis=1)
    wrong = confusion.argmax(axis=0)[task_index] != group_index
    wrong_in_runs = np.bincount(group_index, binary_opening(wrong, np.ones(_MIN_ERROR_RUN)))
    return Agreement(
        accuracy=_best_matching(confusion),
        balanced=_best_matching(confusion / sizes[:, None]),
        purity=float(1 - wrong.mean()),
        skill=float(1 - wrong.sum() / max(sizes.sum() - sizes.max(), 1)),
        worst_group_purity=float(1 - (wrong_in_runs / sizes).max()),
    )


def _best_matching(weights: np.ndarray) -> float:
    """Return the share of all weight that the best one-to-one assignment covers."""
    return float(weights[linear_sum_assignment(weights, maximize=True)].sum() / weights.sum())
