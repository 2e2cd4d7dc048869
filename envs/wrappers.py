"""Gymnasium wrappers: two that show the task to any RL library, and two that record steps.

`RolloutRecorder` keeps whole episodes. `DeferredReward` keeps steps until an expert is asked for
their rewards, many at a time.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from os import PathLike
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.utils import RecordConstructorArgs
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space, iterate

from ..algorithms.control.agent import Agent
from ..algorithms.encoder.encoder import Encoder
from ..algorithms.episodes import Rollout
from ..core.errors import WayfoldError
from ..experts.reward import RewardQuery
from ..storage.agents import read_encoder

MAX_CACHED_NUMBERS = 250_000
"""The size of a wrapper's cache of encoder steps, which helps where the same steps repeat."""
TASK_KEY = "wayfold_task"

EncoderSource = Encoder | Agent | str | PathLike[str]


class _Augmentation:
    """How both wrappers put an observation and an embedding together."""

    def __init__(
        self, env_spaces: Any, source: EncoderSource, binned: bool, keep_dict: bool
    ) -> None:
        given = source.encoder if isinstance(source, Agent) else source
        self.encoder = encoder = given if isinstance(given, Encoder) else read_encoder(given)
        encoder.check_spaces(*env_spaces)
        self._own_space, self._keep_dict = env_spaces[0], keep_dict
        self._binned = binned or not encoder.inputs.layout.is_numeric
        ones = np.ones(encoder.dimension, np.float32)
        self.space: gym.Space[Any]
        if keep_dict:
            self.space = spaces.Dict(self._with_key(self._own_space, spaces.Box(-ones, ones)))
            return
        flat: Any = None if self._binned else spaces.flatten_space(self._own_space)
        low, high = encoder.inputs.policy_bounds if self._binned else (flat.low, flat.high)
        with np.errstate(over="ignore"):  # Bounds past float32 become infinite.
            low, high = np.append(low, -ones).astype("f4"), np.append(high, ones).astype("f4")
        self.space = spaces.Box(low, high)

    def join(self, observation: Any, features: np.ndarray, embedding: np.ndarray) -> Any:
        """Return one wrapped observation or, for a stack of embeddings, a stack of them."""
        if self._keep_dict:
            return self._with_key(observation, embedding.copy())
        if not self._binned and embedding.ndim == 1:
            features = np.asarray(spaces.flatten(self._own_space, observation))
        elif not self._binned:
            each = iterate(batch_space(self._own_space, len(embedding)), observation)
            features = np.array([spaces.flatten(self._own_space, one) for one in each])
        return np.concatenate([features, embedding], axis=-1, dtype=np.float32)

    def _with_key(self, observation: Any, embedding: Any) -> dict[str, Any]:
        is_dict = isinstance(self._own_space, spaces.Dict)
        own = observation if is_dict else {"observation": observation}
        if "embedding" in own.keys():  # noqa: SIM118  (`in` asks a space about a value.)
            raise WayfoldError("The observation has a key `embedding` already. Rename that key.")
        return {**own, "embedding": embedding}


class TaskAwareObservation(gym.Wrapper[Any, Any, Any, Any], RecordConstructorArgs):
    """Adds the episode's embedding to each observation, which makes the problem Markov.

    Observations become one flat float32 Box: the observation, then the embedding. Any RL library
    can train on the result. Each wrapper follows its own episode, so copies may share one encoder.
    The encoder's number for the current task is `info["wayfold_task"]`.

    Parameters
    ----------
    env : gymnasium.Env
        An environment with the spaces that the encoder was trained on.
    encoder : Encoder, Agent or path
        A run's folder, the agent that `wayfold.load` returned for it, or that agent's `encoder`.
    binned : bool
        By default the observation is flattened as Gymnasium does it, so categories are one-hot.
        If true, it is given as the encoder reads it: real numbers are scaled and spread over soft
        bins. An observation with images or text is always given so, as the learnt features.
    keep_dict : bool
        If true, the observation stays as it is, in a Dict with the new key "embedding". One that
        is no Dict gets the key "observation".

    Examples
    --------
    >>> import gymnasium as gym
    >>> office, expert = "wayfold/Office1-v0", "wayfold.envs.experts:numbering"
    >>> run = wayfold.train(office, expert, policy="none", out="office")
    >>> encoder = wayfold.load(run).encoder
    >>> env = wayfold.TaskAwareObservation(gym.make(office), encoder)
    >>> observation, info = env.reset(seed=0)
    >>> observation.shape == (12 + 9 + encoder.dimension,)  # One-hot x and y, then the embedding.
    True
    """

    def __init__(
        self,
        env: gym.Env[Any, Any],
        encoder: EncoderSource,
        *,
        binned: bool = False,
        keep_dict: bool = False,
    ) -> None:
        given = {"encoder": encoder, "binned": binned, "keep_dict": keep_dict}
        RecordConstructorArgs.__init__(self, _disable_deepcopy=True, **given)
        super().__init__(env)
        env_spaces = env.observation_space, env.action_space
        self._augmentation = _Augmentation(env_spaces, encoder, binned, keep_dict)
        self._encoder, self.observation_space = self._augmentation.encoder, self._augmentation.space
        self._embedding = np.zeros(self._encoder.dimension, dtype=np.float32)
        self._task = int(self._encoder.classify(self._embedding))
        self._cache: dict[bytes, tuple[np.ndarray, np.ndarray, int]] = {}

    @property
    def task(self) -> int:
        """The encoder's number for the current task."""
        return self._task

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Reset the environment and the embedding. The arguments and results are Gymnasium's."""
        observation, info = self.env.reset(seed=seed, options=options)
        self._embedding = np.zeros_like(self._embedding)
        return self._observe(observation, None), {**info, TASK_KEY: self._task}

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        """Take a step and update the embedding. The argument and results are Gymnasium's."""
        observation, reward, terminated, truncated, info = self.env.step(action)
        wrapped = self._observe(observation, action)
        return wrapped, reward, terminated, truncated, {**info, TASK_KEY: self._task}

    def _observe(self, observation: Any, action: Any) -> Any:
        """Advance the embedding and the task, and return the wrapped observation."""
        row = self._encoder.inputs.row(observation, action)
        if not (entry := self._cache.get(key := self._embedding.tobytes() + row.tobytes())):
            features, embedding = self._encoder.step_row(self._embedding, row)
            entry = features, embedding, int(self._encoder.classify(embedding))
            if len(self._cache) * (len(features) + len(key)) < MAX_CACHED_NUMBERS:
                self._cache[key] = entry
        features, self._embedding, self._task = entry
        return self._augmentation.join(observation, features, self._embedding)


class TaskAwareVectorObservation(VectorWrapper):
    """`TaskAwareObservation` for a vector environment. One call embeds all its environments.

    Parameters
    ----------
    env : gymnasium.vector.VectorEnv
        It may have any of Gymnasium's modes of autoreset.
    encoder, binned, keep_dict
        As for `TaskAwareObservation`.

    Examples
    --------
    >>> import gymnasium as gym
    >>> office, expert = "wayfold/Office1-v0", "wayfold.envs.experts:numbering"
    >>> run = wayfold.train(office, expert, policy="none", out="office")
    >>> envs = wayfold.TaskAwareVectorObservation(gym.make_vec(office, 3), run)
    >>> observations, infos = envs.reset(seed=0)
    >>> observations.shape, infos["wayfold_task"].shape
    ((3, 37), (3,))
    """

    def __init__(
        self,
        env: VectorEnv,
        encoder: EncoderSource,
        *,
        binned: bool = False,
        keep_dict: bool = False,
    ) -> None:
        super().__init__(env)
        env_spaces = env.single_observation_space, env.single_action_space
        self._augmentation = _Augmentation(env_spaces, encoder, binned, keep_dict)
        self._encoder = self._augmentation.encoder
        self.single_observation_space = self._augmentation.space
        self.observation_space = batch_space(self._augmentation.space, env.num_envs)
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._embeddings = np.zeros((env.num_envs, self._encoder.dimension), np.float32)
        self._have_ended = np.zeros(env.num_envs, bool)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> tuple[Any, Any]:
        """Reset the environments, or those of `options["reset_mask"]`, and their embeddings."""
        are_resets = np.array((options or {}).get("reset_mask", [True] * self.num_envs))
        observations, infos = self.env.reset(seed=seed, options=options)
        features, fresh = self._encoder.step_stacked(
            self._embeddings, observations, None, np.ones_like(are_resets)
        )
        self._embeddings = np.where(are_resets[:, None], fresh, self._embeddings)
        self._have_ended &= ~are_resets
        wrapped = self._augmentation.join(observations, features, self._embeddings)
        return wrapped, self._with_tasks(infos)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        """Take a step in each environment. The argument and the results are Gymnasium's."""
        observations, rewards, terminated, truncated, infos = self.env.step(actions)
        ended, are_resets = terminated | truncated, self._have_ended
        if self._mode == AutoresetMode.SAME_STEP:
            are_resets, taken = ended, [*iterate(self.action_space, actions)]
            for index in np.flatnonzero(ended):
                final = infos["final_obs"][index]
                row = self._encoder.inputs.row(final, taken[index])
                stepped = self._encoder.step_row(self._embeddings[index], row)
                infos["final_obs"][index] = self._augmentation.join(final, *stepped)
        features, self._embeddings = self._encoder.step_stacked(
            self._embeddings, observations, actions, are_resets
        )
        self._have_ended = ended
        wrapped = self._augmentation.join(observations, features, self._embeddings)
        return wrapped, rewards, terminated, truncated, self._with_tasks(infos)

    def _with_tasks(self, infos: dict[str, Any]) -> dict[str, Any]:
        tasks = self._encoder.classify(self._embeddings)
        return {**infos, TASK_KEY: tasks, f"_{TASK_KEY}": np.ones(self.num_envs, bool)}


class SelectedColumns(gym.ObservationWrapper[np.ndarray, Any, np.ndarray]):
    """Keeps only some columns of a `TaskAwareObservation`."""

    env: TaskAwareObservation

    def __init__(self, env: TaskAwareObservation, columns: np.ndarray) -> None:
        super().__init__(env)
        whole: Any = env.observation_space
        self.observation_space = spaces.Box(whole.low[columns], whole.high[columns])
        self._columns = columns

    @property
    def task(self) -> int:
        return self.env.task

    def observation(self, observation: np.ndarray) -> np.ndarray:
        return observation[self._columns]


class RolloutRecorder(gym.Wrapper[Any, Any, Any, Any]):
    """Adds each episode to `rollouts` at its reset, which must have a seed."""

    def __init__(self, env: gym.Env[Any, Any], rollouts: list[Rollout]) -> None:
        super().__init__(env)
        self._rollouts = rollouts

    def reset(self, *, seed: int | None = None, **_: Any) -> tuple[Any, dict[str, Any]]:
        assert seed is not None
        self._rollout = Rollout.begin(self.env, seed)
        self._rollouts.append(self._rollout)
        return self._rollout.episode.observations[0], self._rollout.episode.infos[0]

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        rollout, episode = self._rollout, self._rollout.episode
        rollout.step(self.env, action)
        ends = rollout.terminated, rollout.ended and not rollout.terminated
        return episode.observations[-1], rollout.rewards[-1], *ends, episode.infos[-1]


class DeferredReward(gym.Wrapper[Any, Any, Any, Any]):
    """Gives a reward of 0 and records the step for `fetch_rewards`. Episodes end as before."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self._queries: list[RewardQuery] = []

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**arguments)
        self._queries.append(RewardQuery([deepcopy(observation)], [], 0))
        return observation, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, _, terminated, truncated, info = self.env.step(action)
        self._queries[-1].observations.append(deepcopy(observation))
        self._queries[-1].actions.append(action)
        return observation, 0.0, terminated, truncated, info

    def take_queries(self) -> list[RewardQuery]:
        """Return one query per episode, for the steps since the last call."""
        queries, last = self._queries, self._queries[-1]
        self._queries = [RewardQuery(last.observations[:], last.actions[:], len(last.actions))]
        return queries


def fetch_rewards(
    ask_expert: Callable[[list[RewardQuery]], list[np.ndarray]], envs: Sequence[Any]
) -> list[np.ndarray]:
    """Return each environment's rewards since the last call. Each must hold a `DeferredReward`."""
    by_env = [env.get_wrapper_attr("take_queries")() for env in envs]
    rewards = iter(ask_expert([query for queries in by_env for query in queries]))
    return [np.concatenate([next(rewards) for _ in queries]) for queries in by_env]
