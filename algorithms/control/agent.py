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
    """Plays one episode at a time, from the environment's own observations.

    `wayfold.load` returns one for a `train` run. It needs neither Ray nor torch.

    Parameters
    ----------
    encoder : Encoder
        Turns the episode so far into an embedding of the current task.
    policy : Policy or None
        Chooses actions from the observation and that embedding. Without one, the agent can
        `embed` episodes and number their `tasks`, but not `act`.

    Examples
    --------
    >>> import gymnasium as gym
    >>> office, expert = "wayfold/Office1-v0", "wayfold.envs.experts:numbering"
    >>> agent = wayfold.load(wayfold.train(office, expert, policy="plan", out="agent"))
    >>> env = gym.make(office)
    >>> observation, _ = env.reset()
    >>> agent.reset()
    >>> observations, terminated = [observation], False
    >>> while not terminated:
    ...     observation, reward, terminated, _, _ = env.step(agent.act(observation))
    ...     observations.append(observation)
    >>> reward
    1.0
    >>> agent.embed(observations).shape == (16, agent.encoder.dimension)
    True
    >>> len(set(agent.tasks(observations)))  # Fetch the coffee, deliver it, done.
    3
    """

    def __init__(self, encoder: Encoder, policy: Policy | None) -> None:
        self.encoder, self.policy = encoder, policy
        self.reset()

    def reset(self) -> None:
        """Forget the episode so far. Call this after every reset of the environment."""
        self._embedding = np.zeros(self.encoder.dimension, dtype=np.float32)
        self._action: int | None = None

    def act(self, observation: Any) -> int:
        """Choose this step's action. Call it once per step, and take the action that it returns.

        Parameters
        ----------
        observation
            The latest observation, as the environment's `reset` or `step` returned it.

        Returns
        -------
        int
            An action of the environment's `Discrete` space. See `Agent` for an example.
        """
        if self.policy is None:
            raise WayfoldError(
                "This run has an encoder and no policy. Run `train` with `encoder=RUN`, or with "
                "`resume=True` if its job was stopped, or use `embed`, `tasks` and `encoder`."
            )
        row = self.encoder.inputs.row(observation, self._action)
        features, self._embedding = self.encoder.step_row(self._embedding, row)
        action = self.policy.act(np.append(features, self._embedding))
        self._action = self.policy.first_action + int(action)
        return self._action

    def embed(self, observations: Sequence, actions: Sequence | None = None) -> np.ndarray:
        """Embed each step of one episode. This does not affect the episode that `act` plays.

        Parameters
        ----------
        observations : sequence
            The episode's T observations, from the reset on.
        actions : sequence, optional
            The T - 1 actions between them. They are needed only if `encoder.uses_actions`.

        Returns
        -------
        ndarray of shape (T, encoder.dimension)
            The embedding after each observation. See `Agent` for an example.
        """
        return self.encoder.embed(observations, actions)

    def tasks(self, observations: Sequence, actions: Sequence | None = None) -> np.ndarray:
        """Number the task at each step of one episode.

        Parameters
        ----------
        observations : sequence
            The episode's T observations, from the reset on.
        actions : sequence, optional
            The T - 1 actions between them. They are needed only if `encoder.uses_actions`.

        Returns
        -------
        ndarray of shape (T,)
            The encoder's own number for the task after each observation. See `Agent` for an
            example.
        """
        return self.encoder.tasks(observations, actions)
