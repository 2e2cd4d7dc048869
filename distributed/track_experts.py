"""Track experts as Ray actors. Each holds its share of the trips, and hands out PK batches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray
from ray.exceptions import RayActorError

from ..algorithms.destinations.batches import ApproachBatch, BatchSpec, TrackExpert
from ..algorithms.destinations.model import BlockWeights, Ensemble
from ..algorithms.destinations.steps import Trips
from .cluster import RESTARTING_ACTOR
from .retries import out_of_attempts

PREFETCH = 32  # batches that are asked for ahead of the learner


class TrackExpertPool:
    """The actors, as the learner's `ApproachSource`.

    Replies are used in a fixed order, so one seed gives one result.
    """

    def __init__(self, actors: list[Any], folds: list[NDArray], rng: np.random.Generator) -> None:
        self._actors, self._rng = actors, rng
        self._fold_sizes = [np.unique(of_actor, return_counts=True) for of_actor in folds]

    def batches(self, excluded: list[int], count: int) -> Iterator[ApproachBatch]:
        """Yield `count` batches. Each expert is asked in proportion to its usable steps."""
        sizes = np.array([n[~np.isin(folds, excluded)].sum() for folds, n in self._fold_sizes])
        pending = None
        for done in range(0, count, PREFETCH):
            order = self._rng.choice(len(sizes), min(PREFETCH, count - done), p=sizes / sizes.sum())
            replies = {
                expert: self._actors[expert].draw.remote(excluded, int(n), self._rng.spawn(1)[0])
                for expert, n in zip(*np.unique(order, return_counts=True), strict=True)
            }
            if pending:
                yield from _interleave(*pending)
            pending = order, replies
        if pending:
            yield from _interleave(*pending)

    def validate(self, blocks: list[BlockWeights]) -> float:
        """Return the mean loss, with each block scored on the fold of its own number."""
        pending = [
            actor.validate.remote(block, fold)
            for fold, block in enumerate(blocks)
            for actor in self._actors
        ]
        loss, weight = np.sum(ray.get(pending), axis=0)
        return float(loss / weight) if weight else 0.0


@contextmanager
def start_track_experts(
    shares: Sequence[tuple[Trips, NDArray]],
    untrained: Ensemble,
    spec: BatchSpec,
    rng: np.random.Generator,
) -> Iterator[TrackExpertPool]:
    """Run an actor for each share, which is some trips and their steps' folds."""
    # An expert keeps nothing between calls, so Ray can restart it and repeat the call.
    actor_class: Any = ray.remote(TrackExpert).options(**RESTARTING_ACTOR)
    actors = [actor_class.remote(trips, folds, untrained, spec) for trips, folds in shares]
    try:
        yield TrackExpertPool(actors, [folds for _, folds in shares], rng)
    except RayActorError as error:
        advice = "If memory ran out, lower max_steps in a `config=` file."
        raise out_of_attempts("A track expert", advice) from error
    finally:
        for actor in actors:
            ray.kill(actor)


def _interleave(order: NDArray, replies: dict[int, Any]) -> Iterator[ApproachBatch]:
    """Wait for each expert's list of batches, and take one from each expert named in `order`."""
    batches = {expert: iter(ray.get(reply)) for expert, reply in replies.items()}
    return (next(batches[expert]) for expert in order)
