"""The learner: it trains blocks on the experts' batches, and stops when they stop gaining."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import partial
from typing import Any, Protocol

import numpy as np

from ...progress import report_progress
from ..memo import FORGETFUL, Memo
from .desk import ApproachBatch
from .ensemble import Ensemble, Member
from .folds import HELD_OUT, WITHHELD
from .settings import DestinationSettings
from .trainer import BlockTrainer

PATIENCE = 100  # updates without a gain, or half as many as the last gain took

Place = tuple[dict[str, Any], int]
"""How far a generator has got: its state, and how many others it has spawned."""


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
    memo: Memo = FORGETFUL,
) -> list[BlockTrainer]:
    """The blocks as they were at their best. They never see the held-out tracks."""
    most = settings.updates or int(min(100 + 30 * np.sqrt(blank.atlas.trips.sum()), 3_000))
    best = blocks = new_blocks(blank, settings, rng)
    least, done = np.inf, 0
    if earlier := memo.recall("blocks"):
        best = deepcopy(blocks)
        least, done, states, place = earlier
        for block, state in zip([*blocks, *best], states, strict=True):
            block.restore(state)
        _move_to(place, rng)
    while done < min(most, best[0].updates + max(PATIENCE, best[0].updates // 2)):
        count = min(int(np.clip(done // 3, 8, 150)), most - done)
        figures = defaultdict(list)
        for fold, block in enumerate(blocks):
            for batch in experts.batches([HELD_OUT, WITHHELD, fold], count):
                for name, value in block.update(batch).items():
                    figures[name].append(value)
        done += count
        loss = experts.check([block.member() for block in blocks])
        means = {name: float(np.mean(values)) for name, values in figures.items()}
        record({"update": done, **means, "validation": loss})
        report_progress("Learning", done, most, f"validation loss {loss:.4g}")
        if loss <= least:
            least, best = loss, deepcopy(blocks)
        states = [block.state() for block in [*blocks, *best]]
        memo.keep("blocks", (least, done, states, _place(rng)))
    return best


def take_in(
    experts: Experts,
    blocks: list[BlockTrainer],
    updates: int,
    rng: np.random.Generator,
    memo: Memo = FORGETFUL,
) -> list[Member]:
    """Train on every track. `rng` is the one that the experts draw with."""

    def trained(block: BlockTrainer) -> tuple[Member, Place]:
        for batch in experts.batches([WITHHELD], updates):
            block.update(batch)
        return block.member(), _place(rng)

    members = []
    for number, block in enumerate(blocks):
        report_progress("Taking in every track", number, len(blocks), "blocks")
        member, place = memo.once(f"member{number}", partial(trained, block))
        members.append(member)
        _move_to(place, rng)
    return members


def new_blocks(
    blank: Ensemble, settings: DestinationSettings, rng: np.random.Generator
) -> list[BlockTrainer]:
    seeds = rng.integers(2**63, size=settings.blocks)
    return [BlockTrainer(blank, settings, seed) for seed in seeds]


def _place(rng: Any) -> Place:
    return rng.bit_generator.state, rng.bit_generator.seed_seq.n_children_spawned


def _move_to(place: Place, rng: Any) -> None:
    rng.bit_generator.state, children = place
    rng.spawn(children - _place(rng)[1])
