"""Task codes: fixed, well separated vectors that stand for tasks. This module needs no torch."""

import numpy as np
from scipy.spatial.distance import cdist

AMPLITUDE = 0.8
"""The bound on a code's entries. It is short of 1, which the cell's tanh could only approach."""
_CANDIDATES = 256


def extend_codes(codes: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Extend codes, (n, dimension), to `count` rows by random farthest-point sampling."""
    while len(codes) < count:
        # Mostly corners of the cube. The rest serve when a small dimension runs out of them.
        candidates = rng.normal(0, 3, (_CANDIDATES, codes.shape[1])).clip(-AMPLITUDE, AMPLITUDE)
        farthest = cdist(candidates, codes).min(axis=1).argmax()
        codes = np.vstack([codes, candidates[farthest]], dtype=np.float32)
    return codes
