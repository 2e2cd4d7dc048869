"""A trained encoder and policy, as `wayfold.load` returns them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...core.errors import WayfoldError
from ..actions import given_mask, read_mask
from ..encoder.encoder import Encoder
from .policies import NetworkPolicy, Policy, TablePolicy

POLICY_TYPES: dict[str, type[Policy]] = {
    "plan": TablePolicy,
    **dict.fromkeys(("dqn", "ppo", "sac"), NetworkPolicy),
}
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
        self._action: Any = None

    def act(self, observation: Any, action_mask: Any = None) -> Any:
        """Choose this step's action. Call it once per step, and take the action that it returns.

        Parameters
        ----------
        observation
            The latest observation, as the environment's `reset` or `step` returned it.
        action_mask : array of bool, optional
            The allowed actions, if the environment gives them in its `info` or by `action_masks()`.
            A mask in the observation needs no passing. With none, the agent avoids the actions that
            were masked at such observations in training.

        Returns
        -------
        object
            An action of the environment's own space. See `Agent` for an example.
        """
        policy, row = self._require_policy(), self.encoder.inputs.row(observation, self._action)
        features, self._embedding = self.encoder.step_row(self._embedding, row)
        mask = self._mask(given_mask(observation) if action_mask is None else action_mask)
        action = policy.act(np.append(features, self._embedding), mask)
        self._action = policy.actions.to_env(action)
        return self._action

    def predict(
        self,
        observations: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, Any]:
        """Choose an action for each environment of a vector, as a model of Stable-Baselines3 does.

        This does not affect the episode that `act` plays.

        Parameters
        ----------
        observations
            One for each environment, stacked as a vector environment stacks them.
        state
            What the last call returned, or None if all the episodes are starting.
        episode_start : array of bool, optional
            Whether each environment has just been reset.
        deterministic
            It has no effect, since the agent always takes its best action.
        action_masks : array of bool, optional
            One mask for each environment, as for `act`.

        Returns
        -------
        actions : ndarray
            One for each environment.
        state
            To pass to the next call.
        """
        policy, encoder = self._require_policy(), self.encoder
        if state is None:
            count = len(encoder.inputs.layout.stacked_rows(observations))
            state = np.zeros((count, encoder.dimension), np.float32), None
            episode_start = np.ones(count)
        embeddings, actions = state
        are_resets = np.broadcast_to(0 if episode_start is None else episode_start, len(embeddings))
        features, embeddings = encoder.step_stacked(
            embeddings, observations, actions, are_resets > 0
        )
        given = given_mask(observations) if action_masks is None else action_masks
        masks = None if given is None else np.array([*map(self._mask, given)])
        chosen = policy.act(np.hstack([features, embeddings]), masks)
        actions = np.array([*map(policy.actions.to_env, chosen)])
        return actions, (embeddings, actions.copy())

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

    def _require_policy(self) -> Policy:
        if self.policy is None:
            raise WayfoldError(
                "This run has an encoder and no policy. Run `train` with `encoder=RUN`, or with "
                "`resume=True` if its job was stopped, or use `embed`, `tasks` and `encoder`."
            )
        return self.policy

    def _mask(self, given: Any) -> np.ndarray | None:
        policy = self._require_policy()
        if given is None or policy.actions.is_continuous:
            return None
        if isinstance(policy, TablePolicy):  # It does not record how many actions there are.
            return np.ravel(given).astype(bool)
        return policy.actions.policy_mask(read_mask(given, policy.actions))
