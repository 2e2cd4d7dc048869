"""Track experts as Ray actors. Each holds its share of the trips, and hands out PK batches."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray
from ray.exceptions import RayActorError

from ..algorithms.destinations.batches import ApproachBatch, BatchRules, TrackExpert
from ..algorithms.destinations.model import Ensemble, Member
from ..algorithms.destinations.steps import Trips
from ..core.errors import WayfoldError

AT_ONCE = 32  # batches that are asked for ahead of the learner
RESTARTS = 5


class TrackExperts:
    """Replies are used in a fixed order, so one seed gives one result."""

    def __init__(self, actors: list[Any], folds: list[NDArray], rng: np.random.Generator) -> None:
        self._actors, self._rng = actors, rng
        self._sizes = [np.unique(own, return_counts=True) for own in folds]

    def batches(self, hidden: list[int], count: int) -> Iterator[ApproachBatch]:
        """Each expert is asked in proportion to its steps."""
        sizes = np.array([steps[~np.isin(folds, hidden)].sum() for folds, steps in self._sizes])
        asked = None
        for first in range(0, count, AT_ONCE):
            turns = self._rng.choice(len(sizes), min(AT_ONCE, count - first), p=sizes / sizes.sum())
            replies = {
                at: self._actors[at].draw.remote(hidden, int(many), self._rng.spawn(1)[0])
                for at, many in zip(*np.unique(turns, return_counts=True), strict=True)
            }
            if asked:
                yield from _in_turn(*asked)
            asked = turns, replies
        if asked:
            yield from _in_turn(*asked)

    def check(self, members: list[Member]) -> float:
        pending = [
            actor.check.remote(member, fold)
            for fold, member in enumerate(members)
            for actor in self._actors
        ]
        losses, weights = np.sum(ray.get(pending), axis=0)
        return float(losses / weights) if weights else 0.0


@contextmanager
def track_experts(
    shares: Sequence[tuple[Trips, NDArray]],
    blank: Ensemble,
    rules: BatchRules,
    rng: np.random.Generator,
) -> Iterator[TrackExperts]:
    """An actor for each share of trips, which comes with its steps' folds."""
    # No CPU is reserved, or more experts than cores would wait for ever.
    # A desk keeps nothing between calls, so Ray can restart it and repeat the call.
    desk: Any = ray.remote(TrackExpert).options(
        num_cpus=0, scheduling_strategy="SPREAD", max_restarts=RESTARTS, max_task_retries=RESTARTS
    )
    actors = [desk.remote(trips, folds, blank, rules) for trips, folds in shares]
    try:
        yield TrackExperts(actors, [folds for _, folds in shares], rng)
    except RayActorError as error:
        raise WayfoldError(
            f"A track expert's process ended over {RESTARTS} times. Add `resume=True` or, if memory ran "
            "out, lower max_steps in a `config=` file."
        ) from error
    finally:
        for actor in actors:
            ray.kill(actor)


def _in_turn(turns: NDArray, replies: dict[int, Any]) -> Iterator[ApproachBatch]:
    piles = {expert: iter(ray.get(reply)) for expert, reply in replies.items()}
    return (next(piles[expert]) for expert in turns)
