"""Several policy trainings at once, as Ray tasks."""

from collections.abc import Callable, Sequence

import ray

from ..algorithms.control.evaluation import Learned
from .parcel import Parcel, fetch
from .policy_learning import PolicyLearning


def learn_side_by_side(
    learnings: Sequence[PolicyLearning], on_result: Callable[[int, Learned], None]
) -> None:
    """Results come in the order of `learnings`, whichever finishes first."""
    pending = [_learn.remote(Parcel(learning)) for learning in learnings]
    try:
        for number, reference in enumerate(pending):
            on_result(number, fetch(reference))
    finally:
        for reference in pending:
            ray.cancel(reference, force=True)


@ray.remote
def _learn(parcel: Parcel[PolicyLearning]) -> Learned:
    return parcel.open().run()
