"""Runners: Ray actors that step copies of a slow environment, for the experts and for the policy.

A copy looks like any other environment to its user, who may `announce` the next call so that all
runners work at once. Every decision is still made by that user, so the number of runners changes no
result. Ray restarts a runner that is lost, and each of its episodes is then played again so far.
"""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any
from uuid import uuid4

import numpy as np
import ray
from ray import cloudpickle
from ray.exceptions import RayError, RayTaskError

from ..algorithms.encoder.inputs import Spaces, layout_for
from ..algorithms.episodes import AsyncEnv, Rollout
from ..core.progress import log
from ..envs.deadline import exit_when_stuck
from ..envs.factory import CheckedEnv, EnvSource
from .cluster import RESTARTING_ACTOR
from .retries import out_of_attempts
from .serialisation import PickledWithModules, fetch

MIN_SLOW_SECONDS = 0.003
"""A faster step gains too little from a runner, since a call through Ray takes about 1 ms."""
TIMED_STEPS = 8
IO_BOUND_RUNNERS, MAX_CHOSEN_RUNNERS = 8, 16


class Runner:
    """Holds copies of the environment. One that has been restarted holds none.

    Values cross as pickles, since Ray would hand their arrays over read-only.
    """

    def __init__(self, source: PickledWithModules[EnvSource]) -> None:
        exit_when_stuck()
        self._source, self._envs = source, dict[str, CheckedEnv]()

    def reset(self, copy: str, seed: bytes) -> bytes:
        if copy not in self._envs:
            self._envs[copy] = self._source.open().make()
        return cloudpickle.dumps(self._envs[copy].reset(seed=cloudpickle.loads(seed)))

    def step(self, copy: str, action: bytes) -> bytes:
        """The result is None if the copy was lost."""
        env = self._envs.get(copy)
        return cloudpickle.dumps(env and env.step(cloudpickle.loads(action)))

    def close(self, copy: str) -> None:
        if env := self._envs.pop(copy, None):
            env.close()


class RemoteEnv(AsyncEnv):
    """One copy of the environment on a runner."""

    def __init__(self, runner: Any, spaces: Spaces) -> None:
        self.observation_space, self.action_space = deepcopy(spaces)
        self._runner, self._name = runner, uuid4().hex
        self._announced: Any = None

    def announce(self, method: str, argument: Any) -> None:
        self._announced = getattr(self._runner, method).remote(
            self._name, cloudpickle.dumps(argument)
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self._seed, self._actions = seed, list[Any]()
        self._observation, self._info = self._call("reset", seed)
        return self._observation, self._info

    def step(self, action: Any) -> Any:
        while (result := self._call("step", action)) is None:
            if not self._replay_episode():
                return self._observation, 0.0, False, True, self._info
        self._actions.append(action)
        self._observation, *_, self._info = result
        return result

    def close(self) -> None:
        with suppress(RayError):
            ray.get(self._runner.close.remote(self._name))

    def _call(self, method: str, argument: Any) -> Any:
        if self._announced is None:
            self.announce(method, argument)
        reference, self._announced = self._announced, None
        try:
            return cloudpickle.loads(fetch(reference))
        except RayTaskError:
            raise
        except RayError as error:
            raise out_of_attempts("A runner", "The environment itself may be crashing.") from error

    def _replay_episode(self) -> bool:
        """Return whether the episode could be restored. If not, the caller cuts it short."""
        log.info("A runner was lost and restarted. Its episode is played again so far.")
        observation, _ = self._call("reset", self._seed)
        for action in self._actions:
            if (result := self._call("step", action)) is None or result[2] or result[3]:
                return False
            observation = result[0]
        return np.array_equal(
            *layout_for(self.observation_space).rows([observation, self._observation])
        )


@dataclass
class _RoundRobinFactory:
    """Makes each copy on the next runner."""

    runners: Sequence[Any]
    spaces: Spaces
    made: int = 0

    def __call__(self) -> RemoteEnv:
        self.made += 1
        return RemoteEnv(self.runners[self.made % len(self.runners)], self.spaces)


@contextmanager
def start_runners(source: EnvSource, spaces: Spaces, count: int | None) -> Iterator[EnvSource]:
    """Yield a source whose copies `count` runners step. If that is None, time a step and choose."""
    if source.can_play and count is None:
        count = _suitable_count(source)
    if not (source.can_play and count):
        yield source
        return
    actor: Any = ray.remote(Runner).options(**RESTARTING_ACTOR)
    runners = [actor.remote(PickledWithModules(source)) for _ in range(count)]
    try:
        yield replace(source, on_runners=_RoundRobinFactory(runners, spaces), runner_count=count)
    finally:
        for runner in runners:
            ray.kill(runner)


def _suitable_count(source: EnvSource) -> int:
    """Return 0 for a fast step, one runner per CPU if it is CPU-bound, and more if I/O-bound."""
    seconds, cpu_seconds = list[float](), list[float]()
    with source.make() as env:
        env.action_space.seed(0)
        rollout = Rollout.begin(env, 0)
        while len(seconds) < TIMED_STEPS and not rollout.ended:
            began, cpu_began = time.perf_counter(), time.thread_time()
            rollout.step(env, env.action_space.sample())
            seconds.append(time.perf_counter() - began)
            cpu_seconds.append(time.thread_time() - cpu_began)
    if min(seconds) < MIN_SLOW_SECONDS:
        return 0
    count = min(int(ray.cluster_resources().get("CPU", 1)), MAX_CHOSEN_RUNNERS)
    if 2 * min(cpu_seconds) < min(seconds):
        count = max(count, IO_BOUND_RUNNERS)
    elif count == 1:
        return 0
    if count:
        log.info(f"Starting {count} runners, because a step takes {1000 * min(seconds):.0f} ms.")
    return count
