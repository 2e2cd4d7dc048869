"""`PolicyLearner`, the interface through which `train` and `sweep` learn a policy on an encoder."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from ...algorithms.control.evaluation import Evaluation
from ...algorithms.control.policies import Policy
from ...algorithms.control.systematic_exploration import SystematicExplorer
from ...algorithms.encoder.encoder import Encoder
from ...distributed.expert_pool import ExpertPool
from ...storage.run import RunFolder
from ..encoding import HeldOut, sample_held_out
from ..problem import Problem


@dataclass(frozen=True)
class PolicyOutcome:
    """What a learner reports about the policy that it has stored."""

    policy: Policy
    test: Evaluation
    """The policy's returns on fresh episodes."""
    steps: int
    """The environment steps that learning took."""
    details: dict[str, int | bool]
    """Further keys for `result.json`, which only this kind of learner has."""
    warnings: list[str]


@dataclass
class PolicyLearner(ABC):
    """Learns one job's policy. It is made before the encoder is learned, and runs after that."""

    needs_full_exploration: ClassVar[bool] = False
    """If not, the explorer gives up on an environment that is too large or too random."""

    problem: Problem[Any]
    run: RunFolder
    pool: ExpertPool
    """By the time of `learn`, it holds only the reward expert, if there is one."""
    explorer: SystematicExplorer | None
    """The exploration that the encoder may have begun, if any. A learner may take it further."""

    def held_out_batches(self) -> HeldOut:
        """Return the batches that test a reused or an exactly inferred encoder."""
        return sample_held_out(self.problem, self.pool)

    @abstractmethod
    def learn(self, encoder: Encoder) -> PolicyOutcome | None:
        """Learn a policy on the observation and the embedding, and write it to the run's folder.

        A resumed job calls this again, so save progress under keys of your own in
        `run.checkpointer`.
        """


class NoPolicyLearner(PolicyLearner):
    """`policy='none'`: the run holds the encoder alone."""

    def learn(self, encoder: Encoder) -> None:
        return None
