"""The learner's interface to an expert: the requests that it may send, and `ExpertClient`.

Requests and replies are plain data, so they can cross any transport. Nothing else leaves an expert.
`StoredExpert`, below, is the client for a folder, and `distributed.expert_pool` has those for a Ray
actor and for an owner's server. `serving.messages` sends a request by its fields' annotations.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

import numpy as np

from ..algorithms.batches import SimilarityBatch
from ..algorithms.encoder.encoder import Encoder
from ..algorithms.episodes import Rollout
from .reward import RewardQuery

HELD_OUT_EVERY = 6
"""Every sixth episode of a stored expert's largest batch is held out."""

Reply = TypeVar("Reply")


class Request(Generic[Reply]):
    """A message to an expert. Its type argument is the type of the reply."""


class Connect(Request[str]):
    """Start the expert. The reply is the fingerprint of its code, if it was given by name."""


@dataclass(frozen=True)
class SampleBatch(Request[SimilarityBatch]):
    """Collect and judge at least `steps` new steps. Without `explore`, actions are random."""

    steps: int
    explore: bool


class StoredBatches(Request[Sequence[SimilarityBatch]]):
    """Hand over the training batches that were judged in advance."""


@dataclass(frozen=True, eq=False)
class JudgeRollouts(Request[SimilarityBatch]):
    """Judge rollouts that the learner collected. With `append`, the earlier ones come first."""

    rollouts: Sequence[Rollout]
    append: bool


@dataclass(frozen=True)
class FollowEncoder(Request[None]):
    """From now on, also explore the tasks that this encoder finds rare."""

    encoder: Encoder


Finding = Literal["memory", "partial memory", "no memory", "constant", "unexplained"]
"""What an expert found in the rewards that it observed. With "unexplained", they vary in a way that
neither the present nor any memory that it tried accounts for. With "partial memory", a memory
helps, but leaves some rewards unexplained although they show no noise."""


class FindMemory(Request[Finding]):
    """Say whether the reward has memory. Only an expert that observes rewards ever denies it."""


class HasReward(Request[bool]):
    """Say whether the expert holds a reward function."""


@dataclass(frozen=True)
class ComputeRewards(Request[list[np.ndarray]]):
    """Give the rewards for each query. This is the only request whose reply holds any.

    It goes only to the expert of `reward_of=`, and no request for a batch ever follows it.
    """

    queries: list[RewardQuery]


class ExpertFailure(Exception):
    """The expert failed in a way that may not recur, so it is worth a restart."""


class ExpertLost(ExpertFailure):
    """The expert can no longer be reached, or will answer no more, so the job goes on without."""


class ExpertClient(ABC):
    """One expert, as the learner sees it. It works on one request at a time.

    Sending and receiving are separate, so that many experts can work at once.
    """

    is_live = True
    """Whether it can judge new episodes."""

    @abstractmethod
    def accepts(self, request: Request[Any]) -> bool:
        """Return whether this expert can answer the request."""

    @abstractmethod
    def send(self, request: Request[Any]) -> None:
        """Start on a request. After `stop`, the expert first gets back the state that it had."""

    @abstractmethod
    def receive(self, timeout: float) -> Any:
        """Return the reply, or raise `TimeoutError` if it is not ready within `timeout` seconds.

        It raises `ExpertFailure` if a restart may help, and `WayfoldError` if none would.
        """

    def silent_seconds(self) -> float:
        """Return how long it has been since the busy expert last gave a sign of life."""
        return 0.0

    def explain(self, cause: str) -> str:
        """Return the cause of a fault, followed by where the expert's owner can find out more."""
        return cause

    def stop(self) -> None:  # noqa: B027
        """Abandon the current request, and release any process or connection."""


class StoredExpert(ExpertClient):
    """An expert that judged its episodes in advance, and left the batches in a folder.

    It answers a request for random episodes with those that it holds out, if it has any to spare.
    """

    is_live = False

    def __init__(self, batches: Sequence[SimilarityBatch]) -> None:
        self.training = [*batches]
        self.held_out: SimilarityBatch | None = None
        largest = max(range(len(batches)), key=lambda index: (len(batches[index].groups), index))
        is_held_out = np.arange(1, len(batches[largest].lengths) + 1) % HELD_OUT_EVERY == 0
        if is_held_out.sum() > 1:
            self.held_out = batches[largest].select_episodes(is_held_out)
            self.training[largest] = batches[largest].select_episodes(~is_held_out)

    def accepts(self, request: Request[Any]) -> bool:
        if isinstance(request, SampleBatch):
            return not request.explore and self.held_out is not None
        return isinstance(request, StoredBatches)

    def send(self, request: Request[Any]) -> None:
        self._reply = self.training if isinstance(request, StoredBatches) else self.held_out

    def receive(self, timeout: float) -> Any:
        return self._reply
