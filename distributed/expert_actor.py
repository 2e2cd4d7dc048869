"""One expert's process. It alone imports the expert's module, and it needs no torch."""

import socket
from dataclasses import replace

import numpy as np

from ..algorithms.control.agent import Agent
from ..algorithms.encoder.encoder import Encoder
from ..algorithms.experts.batch import SimilarityBatch
from ..algorithms.experts.desk import Desk
from ..algorithms.experts.episode import Walk
from ..algorithms.experts.expert import Expert
from ..algorithms.experts.reward import Claim
from ..envs.expert_source import expert_fingerprint, find_expert
from ..envs.source import EnvSource
from ..errors import blaming_expert
from .expert_log import keeping_errors, redirect_output
from .parcel import Parcel
from .pulse import Pulse


class ExpertActor:
    """Rewards leave only through `pay`, which is called for the expert of `--reward-of` alone."""

    def open_log(self, name: str) -> str:
        """Comes before any of the expert's code. Says where its output goes from now on."""
        return f"{redirect_output(name)} on {socket.gethostname()}"

    @keeping_errors
    def open(
        self,
        log: str,
        expert: Parcel[Expert | str],
        source: Parcel[EnvSource],
        seed: list[int],
        pulse: Pulse,
    ) -> tuple[str, str]:
        """Gives the name of its host, and the fingerprint of a named expert's code.

        It takes the reply of `open_log`, so that Ray runs it only once the learner has that.
        """
        pulse.beat()
        named = expert.open(blaming_expert)
        # The learner watches the pulse, so the environment needs no deadline of its own.
        found, env = find_expert(named), replace(source.open(), deadline=None).make()
        vars(env).update(step=pulse.after(env.step), reset=pulse.after(env.reset))
        self._desk = Desk(found.wrapped(pulse.after), env, np.random.default_rng(seed))
        self._walks: list[Walk] = []
        return socket.gethostname(), expert_fingerprint(named) if isinstance(named, str) else ""

    @keeping_errors
    def sample(self, steps: int, explore: bool) -> SimilarityBatch:
        self._walks = self._desk.collect(steps, explore=explore)
        return self._desk.judge(self._walks)

    @keeping_errors
    def judge(self, parcel: Parcel[list[Walk]], adding: bool) -> SimilarityBatch:
        """Walks that the learner took, in place of those held or in addition to them."""
        self._walks = [*(self._walks if adding else []), *parcel.open()]
        return self._desk.judge(self._walks)

    @keeping_errors
    def follow(self, guide: Encoder) -> None:
        self._desk.follow(Agent(guide, None))

    def holds_reward(self) -> bool:
        return self._desk.expert.reward is not None

    @keeping_errors
    def pay(self, claims: list[Claim]) -> list[np.ndarray]:
        assert self._desk.expert.reward is not None
        return [self._desk.expert.reward.pay(claim) for claim in claims]
