"""A trained encoder and policy, as `wayfold.load` returns them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.errors import WayfoldError
from ..encoder.encoder import Encoder
from .policies import Policy, QPolicy, TablePolicy

POLICY_TYPES: dict[str, type[Policy]] = {"plan": TablePolicy, "dqn": QPolicy}
"""Every kind of policy that a run can store, by the `kind` in its description."""


class Agent:
    """Plays one episode at a time, from the environment's own observations."""

    def __init__(self, encoder: Encoder, policy: Policy | None) -> None:
        self.encoder, self.policy = encoder, policy
        self.reset()

    def reset(self) -> None:
        """Forget the episode so far. Call this after every reset of the environment."""
        self._embedding = np.zeros(self.encoder.dimension, dtype=np.float32)
        self._action: int | None = None

    def act(self, observation: Any) -> int:
        """The action for this step. Call it once per step, and take the action that it gives."""
        if self.policy is None:
            raise WayfoldError(
                "This run has an encoder and no policy. Train one with `wayfold train "
                "`encoder=RUN``, or with `resume=True` if its job was stopped, or use `embed`, `tasks` "
                "and `encoder`."
            )
        seen, self._embedding = self.encoder.step_row(
            self._embedding, self.encoder.inputs.row(observation, self._action)
        )
        self._action = self.policy.first_action + int(
            self.policy.act(np.append(seen, self._embedding))
        )
        return self._action

    def embed(
        self, observations: Sequence[Any], actions: Sequence[Any] | None = None
    ) -> np.ndarray:
        """(T, dimension) for one episode. `actions` matter only if `encoder.uses_actions`."""
        return self.encoder.embed(observations, actions)

    def tasks(
        self, observations: Sequence[Any], actions: Sequence[Any] | None = None
    ) -> np.ndarray:
        """(T,) task numbers for one episode."""
        return self.encoder.tasks(observations, actions)
