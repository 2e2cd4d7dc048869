"""How well an encoder's tasks match an expert's groups, whatever either is numbered."""

from dataclasses import dataclass

import numpy as np
from scipy.ndimage import binary_opening
from scipy.optimize import linear_sum_assignment

from ..batches import UNJUDGED

LEAST_SKILL, LEAST_STEADY = 0.4, 0.9
_LASTING_STEPS = 5


@dataclass(frozen=True)
class Agreement:
    accuracy: float
    """The share of judged steps that are right under the best one-to-one matching."""
    balanced: float
    """The same with every group weighing alike, so that a missed rare task shows."""
    purity: float
    """The share that is right if each task names its commonest group, so that tasks may merge."""
    skill: float
    """`predicted`, on a scale from 0 for always naming the commonest group to 1."""
    steady: float
    """`predicted` in the worst group, counting only runs of wrong steps. A lost machine stays
    wrong, and a mistaken judge does not."""

    @property
    def is_settled(self) -> bool:
        """Whether what is left looks like the judge's own slips."""
        return self.skill >= LEAST_SKILL and self.steady >= LEAST_STEADY


def agreement(tasks: np.ndarray, groups: np.ndarray) -> Agreement:
    judged = groups != UNJUDGED
    _, group_index = np.unique(groups[judged], return_inverse=True)
    _, task_index = np.unique(tasks[judged], return_inverse=True)
    counts = np.zeros((group_index.max() + 1, task_index.max() + 1))
    np.add.at(counts, (group_index, task_index), 1)
    sizes = counts.sum(axis=1)
    wrong = counts.argmax(axis=0)[task_index] != group_index
    lost = np.bincount(group_index, binary_opening(wrong, np.ones(_LASTING_STEPS))) / sizes
    return Agreement(
        _best_matching(counts),
        _best_matching(counts / sizes[:, None]),
        float(1 - wrong.mean()),
        float(1 - wrong.sum() / max(sizes.sum() - sizes.max(), 1)),
        float(1 - lost.max()),
    )


def _best_matching(weights: np.ndarray) -> float:
    return float(weights[linear_sum_assignment(weights, maximize=True)].sum() / weights.sum())
