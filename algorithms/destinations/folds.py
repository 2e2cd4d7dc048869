"""Which steps are held out for the report, and which tell each block when to stop."""

import numpy as np
from numpy.typing import NDArray

from ..phmm.sequences import FEW_TRACKS
from .steps import Trips

HELD_OUT = -1
WITHHELD = -2  # the fold of steps that too few people support, which nothing learns from
FEWEST_FOLDS = 4


def deal_folds(trips: Trips, share: float, blocks: int, rng: np.random.Generator) -> NDArray:
    """A fold for each step, by whole tracks. With few tracks, their last trips are held out."""
    tracks, count = trips.steps.tracks, max(blocks, FEWEST_FOLDS)
    if tracks[-1] + 1 >= FEW_TRACKS:
        ranks = rng.permutation(tracks[-1] + 1)
        return np.where(ranks < round(share * len(ranks)), HELD_OUT, ranks % count)[tracks]
    ends, trip = trips.ends, trips.numbers
    earlier = trip - trip[trips.steps.begins][tracks]
    late = earlier >= np.ceil((1 - share) * np.bincount(tracks, ends))[tracks]
    return np.where(late, HELD_OUT, rng.permutation(trip[-1] + 1)[trip] % count)
