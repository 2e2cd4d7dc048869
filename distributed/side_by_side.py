"""Several policy trainings at once, as Ray tasks."""

from collections.abc import Callable, Sequence
from functools import partial

from ..algorithms.control.evaluation import Learned
from ..algorithms.memo import FORGETFUL, Memo
from ..envs.deadline import exit_when_stuck
from .cluster import Cluster
from .errands import Errands
from .policy_learning import PolicyLearning


def learn_side_by_side(
    learnings: Sequence[PolicyLearning],
    on_result: Callable[[int, Learned], None],
    cluster: Cluster | None = None,
    memo: Memo = FORGETFUL,
) -> None:
    """Results come in the order of `learnings`, whichever finishes first."""
    found = [memo.recall(f"training{number}") for number in range(len(learnings))]
    with Errands(cluster or Cluster(), "Training") as errands:
        for number, learning in enumerate(learnings):
            if found[number] is None:
                errands.send(number, partial(_learn, learning))
        for number in range(len(learnings)):
            while found[number] is None:
                done = errands.next_done()
                memo.keep(f"training{done.number}", done.value)
                found[done.number] = done.value
            on_result(number, found[number])


def _learn(learning: PolicyLearning) -> Learned:
    exit_when_stuck()
    return learning.run()
