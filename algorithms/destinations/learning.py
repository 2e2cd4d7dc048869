"""The learner: it trains blocks on the experts' batches, and stops when they stop gaining."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Protocol

import numpy as np

from ...progress import report_progress
from .desk import ApproachBatch
from .ensemble import Ensemble, Member
from .folds import HELD_OUT
from .settings import DestinationSettings
from .trainer import BlockTrainer

PATIENCE = 100  # updates without a gain, or half as many as the last gain took


class Experts(Protocol):
    def batches(self, hidden: list[int], count: int) -> Iterator[ApproachBatch]:
        """That many, which teach nothing of the `hidden` folds."""

    def check(self, members: list[Member]) -> float:
        """The mean loss, with each block on the fold of its own number."""


def learn_destinations(
    experts: Experts,
    blank: Ensemble,
    settings: DestinationSettings,
    rng: np.random.Generator,
    record: Callable[[dict[str, float]], None],
) -> list[BlockTrainer]:
    """The blocks as they were at their best. They never see the held-out tracks."""
    most = settings.updates or int(min(100 + 30 * np.sqrt(blank.atlas.trips.sum()), 3_000))
    best = blocks = new_blocks(blank, settings, rng)
    least, done = np.inf, 0
    while done < min(most, best[0].updates + max(PATIENCE, best[0].updates // 2)):
        count = min(int(np.clip(done // 3, 8, 150)), most - done)
        figures = defaultdict(list)
        for fold, block in enumerate(blocks):
            for batch in experts.batches([HELD_OUT, fold], count):
                for name, value in block.update(batch).items():
                    figures[name].append(value)
        done += count
        loss = experts.check([block.member() for block in blocks])
        means = {name: float(np.mean(values)) for name, values in figures.items()}
        record({"update": done, **means, "validation": loss})
        report_progress("Learning", done, most, f"validation loss {loss:.4g}")
        if loss <= least:
            least, best = loss, deepcopy(blocks)
    return best


def take_in(experts: Experts, blocks: list[BlockTrainer], updates: int) -> list[Member]:
    """Train on every track."""
    for number, block in enumerate(blocks):
        report_progress("Taking in every track", number, len(blocks), "blocks")
        for batch in experts.batches([], updates):
            block.update(batch)
    return [block.member() for block in blocks]


def new_blocks(
    blank: Ensemble, settings: DestinationSettings, rng: np.random.Generator
) -> list[BlockTrainer]:
    seeds = rng.integers(2**63, size=settings.blocks)
    return [BlockTrainer(blank, settings, seed) for seed in seeds]
