"""One expert's process. It alone imports the expert's module, and it needs no torch."""

import socket

import numpy as np

from ..algorithms.control.agent import Agent
from ..algorithms.encoder.encoder import Encoder
from ..algorithms.experts.batch import SimilarityBatch
from ..algorithms.experts.desk import Desk
from ..algorithms.experts.episode import Walk
from ..algorithms.experts.expert import Expert
from ..algorithms.experts.reward import Claim
from ..envs.expert_source import find_expert
from ..envs.source import EnvSource
from .parcel import Parcel
from .pulse import Pulse


class ExpertActor:
    """Rewards leave only through `pay`, which is called for the expert of `--reward-of` alone."""

    def open(
        self, parcel: Parcel[tuple[Expert | str, EnvSource]], seed: list[int], pulse: Pulse
    ) -> str:
        """Gives the name of its host."""
        pulse.beat()
        named, source = parcel.open()
        expert, env = find_expert(named).wrapped(pulse.after), source.make()
        vars(env).update(step=pulse.after(env.step), reset=pulse.after(env.reset))
        self._desk = Desk(expert, env, np.random.default_rng(seed))
        self._walks: list[Walk] = []
        return socket.gethostname()

    def sample(self, steps: int, explore: bool) -> SimilarityBatch:
        self._walks = self._desk.collect(steps, explore=explore)
        return self._desk.judge(self._walks)

    def judge(self, parcel: Parcel[list[Walk]], adding: bool) -> SimilarityBatch:
        """Walks that the learner took, in place of those held or in addition to them."""
        self._walks = [*(self._walks if adding else []), *parcel.open()]
        return self._desk.judge(self._walks)

    def follow(self, guide: Encoder) -> None:
        self._desk.follow(Agent(guide, None))

    def holds_reward(self) -> bool:
        return self._desk.expert.reward is not None

    def pay(self, claims: list[Claim]) -> list[np.ndarray]:
        assert self._desk.expert.reward is not None
        return [self._desk.expert.reward.pay(claim) for claim in claims]
