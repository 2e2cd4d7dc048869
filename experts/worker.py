"""An expert at work on its own copy of the environment: collect episodes, then judge them."""

from collections.abc import Hashable, Sequence
from importlib import import_module
from typing import Any

import gymnasium as gym
import numpy as np

from ..algorithms.batches import SimilarityBatch
from ..algorithms.control.agent import Agent
from ..algorithms.control.archive import (
    ActionSequence,
    CountBasedExplorer,
    GoExploreArchive,
    new_seed,
)
from ..algorithms.encoder.inputs import layout_for
from ..algorithms.episodes import Rollout
from ..algorithms.spaces import Layout
from ..core.errors import WayfoldError, blaming_expert, public_type
from ..core.fingerprint import fingerprint
from ..core.user_modules import search_current_folder
from .expert import Expert, shuffled_groups
from .reward import RewardMachineLearner

# From the user's `module:name` to an expert, in the one process that may import it.


def find_expert(expert: Expert | str) -> Expert:
    if isinstance(expert, Expert):
        return expert
    module_name, _, attribute = expert.partition(":")
    search_current_folder()
    with blaming_expert("Importing it", "Its module must be installed or in the current folder."):
        module = import_module(module_name)
        found = getattr(module, attribute, None)
    if not isinstance(found, Expert):
        cause = "does not exist" if found is None else f"is a {public_type(found)}"
        raise WayfoldError(
            f"{attribute} in {module_name} {cause}. Define it as "
            f"`{attribute} = wayfold.Expert.from_task(judge)`, or with `from_reward`."
        )
    return found


def expert_fingerprint(expert: Expert | str) -> str:
    """A named expert must have been imported, by `find_expert`."""
    if isinstance(expert, str):
        return fingerprint(None, [expert.partition(":")[0]])
    return fingerprint(expert, [getattr(expert.function, "__module__", None) or ""])


MIN_EPISODES = 16
"""A task that is set at the reset shows only between episodes."""
SCOUTING_STEPS = 100
"""How far a walk goes past its route's end, or as far as the route is long."""
STEPS_PER_STUDY = 2_500
GUIDED_EPISODES = 4


class ExpertWorker:
    def __init__(self, expert: Expert, env: gym.Env[Any, Any], rng: np.random.Generator) -> None:
        self.expert, self._env, self._rng = expert, env, rng
        self.layouts = layout_for(env.observation_space), layout_for(env.action_space)
        env.action_space.seed(new_seed(rng))
        # With a generator of its own, the walks do not depend on how long probing takes.
        self.prober = expert.reward and RewardMachineLearner(expert.reward, rng.spawn(1)[0])
        self._routes, self._guided_routes = GoExploreArchive(), GoExploreArchive()
        self._guide: Agent | None = None
        self._recent: list[Rollout] = []
        space = env.action_space
        is_discrete = isinstance(space, gym.spaces.Discrete)
        self._scout = CountBasedExplorer(int(space.n), rng) if is_discrete else None  # type: ignore[attr-defined]

    @classmethod
    def with_simulator(
        cls, expert: Expert, env: gym.Env[Any, Any], rng: np.random.Generator
    ) -> "ExpertWorker":
        return cls(expert, env, rng)

    def collect(self, steps: int, *, explore: bool = False) -> list[Rollout]:
        """Random walks. With `explore`, half of the steps return to rare places and scout on."""
        walks: list[Rollout] = []
        plain = scouted = unstudied = 0
        while plain + scouted < steps or len(walks) < MIN_EPISODES:
            archives = [routes for routes in (self._routes, self._guided_routes) if len(routes)]
            if explore and archives and scouted < plain:
                walk = self._scout_from(archives[self._rng.integers(len(archives))].draw(self._rng))
                scouted += walk.steps + 1
            else:
                walk = Rollout.begin(self._env, new_seed(self._rng))
                while not walk.ended:
                    walk.step(self._env, self._env.action_space.sample())
                plain += walk.steps + 1
            walks.append(walk)
            if explore:
                self._note([walk])
                if (unstudied := unstudied + walk.steps) >= STEPS_PER_STUDY:
                    unstudied = 0
                    self._note(walks if self._study(walks) else [])
        self._recent = walks if explore else self._recent
        return walks

    def judge(self, walks: Sequence[Rollout]) -> SimilarityBatch:
        """Given no walk that is new to it, an expert that probes its reward finishes that."""
        if self.prober and all(walk.probed for walk in walks):
            self.prober.settle(walks)
        self._study(walks)
        tasks = [task for walk in walks for task in self._tasks(walk)]
        return rollouts_to_batch(walks, self.layouts, shuffled_groups(tasks, self._rng))

    def follow(self, guide: Agent) -> list[Rollout]:
        """Also return to the tasks that `guide` finds rare. Gives the episodes that it played."""
        self._guide, self._guided_routes = guide, GoExploreArchive()
        played = []
        for _ in range(GUIDED_EPISODES if guide.policy else 0):
            played.append(walk := Rollout.begin(self._env, new_seed(self._rng)))
            guide.reset()
            while not walk.ended:
                walk.step(self._env, guide.act(walk.episode.observations[-1]))
        self._note(self._recent + played)
        return played

    def _tasks(self, walk: Rollout) -> list[Hashable]:
        if self.prober:
            return self.prober.tasks(walk.episode)
        walk.tasks = walk.tasks or self.expert.tasks(walk.episode)
        return walk.tasks

    def _study(self, walks: Sequence[Rollout]) -> bool:
        """Whether probing on the walks that are new to it has split a task."""
        if not self.prober:
            return False
        known, new = self.prober.task_count, [walk for walk in walks if not walk.probed]
        self.prober.study(new)
        for walk in new:
            walk.probed = True
        return self.prober.task_count > known

    def _note(self, walks: list[Rollout]) -> None:
        for walk in walks:
            route, rows = (
                ActionSequence(walk.seed, walk.episode.actions),
                [*walk.rows(self.layouts)[0]],
            )
            self._routes.add(route, self._tasks(walk), rows)
        if self._guide and walks:
            batch = rollouts_to_batch(walks, self.layouts)
            tasks = np.split(self._guide.encoder.batch_tasks(batch), batch.starts[1:])
            for walk, seen in zip(walks, tasks, strict=True):
                route, rows = (
                    ActionSequence(walk.seed, walk.episode.actions),
                    [*walk.rows(self.layouts)[0]],
                )
                self._guided_routes.add(route, seen.tolist(), rows)

    def _scout_from(self, route: ActionSequence) -> Rollout:
        walk, space = Rollout.begin(self._env, route.seed), self._env.action_space
        followed = len(route.actions)
        last: list[int] = []
        while not walk.ended and walk.steps < followed + max(SCOUTING_STEPS, followed):
            if walk.steps < followed:
                action = route.actions[walk.steps]
            elif self._scout:
                last = [
                    self._scout.choose(self.layouts[0].row(walk.episode.observations[-1]), last)
                ]
                action = space.start + last[0]  # type: ignore[attr-defined]
            else:
                action = space.sample()
            walk.step(self._env, action)
        return walk


def rollouts_to_batch(
    walks: Sequence[Rollout], layouts: tuple[Layout, Layout], groups: np.ndarray | None = None
) -> SimilarityBatch:
    """Without `groups`, every step is in one."""
    observations, actions = map(
        np.concatenate, zip(*(walk.rows(layouts) for walk in walks), strict=True)
    )
    groups = np.zeros(len(observations), np.int32) if groups is None else groups
    return SimilarityBatch(observations, actions, groups, np.array([w.steps + 1 for w in walks]))
