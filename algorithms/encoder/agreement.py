"""How well an encoder's tasks match an expert's groups, whatever either is numbered."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from ..experts.batch import UNJUDGED, SimilarityBatch
from .encoder import Encoder


@dataclass(frozen=True)
class Agreement:
    accuracy: float
    """The share of judged steps that are right under the best one-to-one matching."""
    balanced: float
    """The same with every group weighing alike, so that a missed rare task shows."""


def agreement(tasks: np.ndarray, groups: np.ndarray) -> Agreement:
    judged = groups != UNJUDGED
    _, group_index = np.unique(groups[judged], return_inverse=True)
    _, task_index = np.unique(tasks[judged], return_inverse=True)
    counts = np.zeros((group_index.max() + 1, task_index.max() + 1))
    np.add.at(counts, (group_index, task_index), 1)
    shares = counts / counts.sum(axis=1, keepdims=True)
    return Agreement(_best_matching(counts), _best_matching(shares))


def batch_agreement(encoder: Encoder, batch: SimilarityBatch) -> Agreement:
    embeddings = encoder.embed_rows(encoder.inputs.batch_rows(batch), batch.lengths)
    return agreement(encoder.classify(embeddings), batch.groups)


def _best_matching(weights: np.ndarray) -> float:
    return float(weights[linear_sum_assignment(weights, maximize=True)].sum() / weights.sum())
