"""Where an expert's episodes come from: the `EpisodeSource` interface, a simulator and a log.

To add another source, implement `EpisodeSource` and pass it to `ExpertWorker`.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, Protocol

import gymnasium as gym
import numpy as np

from ..algorithms.actions import MASK_KEY, ActionMap
from ..algorithms.batches import SimilarityBatch
from ..algorithms.control.agent import Agent
from ..algorithms.control.exploration import ActionSequence, CountBasedExplorer, GoExploreArchive
from ..algorithms.encoder.inputs import layout_for
from ..algorithms.episodes import Rollout, Script, new_seed, play_together
from ..algorithms.spaces import Layout
from ..core.errors import WayfoldError

MIN_EPISODES = 16
"""The fewest episodes in a batch. A task that is set at the reset differs only between episodes."""
MIN_EXPLORING_STEPS = 100
"""After returning to an archived state, explore this far, or as far as returning took."""
GUIDE_EPISODES = 4
OWN_POLICY_EPSILONS = 0.01, 0.3
"""The range of the share of random actions in an episode of the expert's own policy."""


class EpisodeSource(Protocol):
    """Supplies the episodes that an expert judges. It runs on the expert's side."""

    layouts: tuple[Layout, Layout]
    """The layouts of the observations and of the actions."""

    def episodes(self, steps: int, *, explore: bool) -> Iterator[Rollout]:
        """Yield episodes with at least `steps` observations in all.

        With `explore`, favour rare tasks. `observe` is then called after each episode.
        """

    def observe(self, rollouts: Sequence[Rollout], tasks: Sequence[Sequence[Hashable]]) -> None:
        """Learn the expert's task at each step of these rollouts, to guide later exploration."""

    def follow(self, guide: Agent) -> list[Rollout]:
        """Also favour the tasks that the agent's encoder finds rare.

        Returns any episodes that the agent's policy played.
        """


class Simulator:
    """Episodes from a Gymnasium environment: random ones, and ones that explore as Go-Explore does.

    An exploring episode repeats the seed and the actions that once led to a rare task, and goes on
    from there (Ecoffet et al., 2021). Exploring episodes make up half of the steps. Half of them
    follow `own_policy` instead, if the expert has one. An episode runs in each of `envs` at a time.
    """

    def __init__(
        self,
        envs: Sequence[gym.Env[Any, Any]],
        rng: np.random.Generator,
        own_policy: Callable[[Any], Any] | None = None,
    ) -> None:
        self.envs, self._rng, self._own_policy = envs, rng, own_policy
        self._actions: Any = envs[0].action_space
        self.layouts = layout_for(envs[0].observation_space), layout_for(self._actions)
        self._actions.seed(new_seed(rng))
        self._count_based = self._action_map = None
        if isinstance(self._actions, gym.spaces.Discrete):
            self._count_based = CountBasedExplorer(int(self._actions.n), rng)
        else:
            with suppress(WayfoldError):  # Any other space is only sampled.
                self._action_map = ActionMap.of(self._actions)
        # One archive goes by the expert's tasks, and the other by those of the guide's encoder.
        self._archive, self._guide_archive = self._new_archive(), self._new_archive()
        self._guide: Agent | None = None

    def episodes(self, steps: int, *, explore: bool) -> Iterator[Rollout]:
        rng, done = self._rng, Counter[str]()

        def counted(kind: str, actions: Callable[..., Iterator[Any]], rollout: Rollout) -> Iterator:
            for action in actions(rollout):
                done[kind] += 1
                yield action

        def next_script() -> Script | None:
            is_enough = done["random"] + done["exploring"] >= steps
            if is_enough and done["episodes"] >= MIN_EPISODES:
                return None
            archives = [archive for archive in (self._archive, self._guide_archive) if len(archive)]
            kind = "exploring"
            if not (explore and done[kind] < done["random"] and (archives or self._own_policy)):
                # Episodes that only make up the number need not be long.
                limit = MIN_EXPLORING_STEPS if is_enough else None
                kind, script = "random", Script(new_seed(rng), partial(self._at_random, limit))
            elif self._own_policy and (not archives or rng.random() < 0.5):
                script = Script(new_seed(rng), self._by_own_policy)
            else:
                prefix = archives[rng.integers(len(archives))].draw(rng)
                script = Script(prefix.seed, partial(self._explore_after, prefix))
            done.update([kind, "episodes"])
            return Script(script.seed, partial(counted, kind, script.actions))

        return play_together(self.envs, next_script)

    def random_actions(self) -> Iterator[Any]:
        """Yield random actions for ever. Real numbers are held for a while, or they cancel out."""
        if self._action_map and self._action_map.is_continuous:
            yield from map(self._action_map.to_env, self._action_map.held_actions(self._rng))
        while True:
            yield self._actions.sample()

    def observe(self, rollouts: Sequence[Rollout], tasks: Sequence[Sequence[Hashable]]) -> None:
        for rollout, expert_tasks in zip(rollouts, tasks, strict=True):
            self._add_to(self._archive, rollout, expert_tasks)
        if self._guide and rollouts:
            batch = rollouts_to_batch(rollouts, self.layouts)
            predicted = np.split(self._guide.encoder.batch_tasks(batch), batch.starts[1:])
            for rollout, guide_tasks in zip(rollouts, predicted, strict=True):
                self._add_to(self._guide_archive, rollout, guide_tasks.tolist())

    def follow(self, guide: Agent) -> list[Rollout]:
        self._guide, self._guide_archive = guide, self._new_archive()
        env, played = self.envs[0], []
        for _ in range(GUIDE_EPISODES if guide.policy else 0):
            played.append(rollout := Rollout.begin(env, new_seed(self._rng)))
            guide.reset()
            while not rollout.ended:
                observation, info = rollout.episode.observations[-1], rollout.episode.infos[-1]
                rollout.step(env, guide.act(observation, info.get(MASK_KEY)))
        return played

    def _new_archive(self) -> GoExploreArchive:
        return GoExploreArchive(is_coarse=bool(self._action_map and self._action_map.is_continuous))

    def _add_to(
        self, archive: GoExploreArchive, rollout: Rollout, tasks: Sequence[Hashable]
    ) -> None:
        observations = [*rollout.rows(self.layouts)[0]]
        archive.add(ActionSequence(rollout.seed, rollout.episode.actions), tasks, observations)

    def _at_random(self, limit: int | None, rollout: Rollout) -> Iterator[Any]:
        return islice(self.random_actions(), limit)

    def _by_own_policy(self, rollout: Rollout) -> Iterator[Any]:
        assert self._own_policy
        epsilon = np.exp(self._rng.uniform(*np.log(OWN_POLICY_EPSILONS)))
        for drawn in self.random_actions():
            action = self._own_policy(rollout.episode.observations[-1])
            self.layouts[1].row(action)  # It raises for one that is not in the space.
            yield drawn if self._rng.random() < epsilon else action

    def _explore_after(self, prefix: ActionSequence, rollout: Rollout) -> Iterator[Any]:
        """Replay the prefix, then take the least tried actions, or random ones if not discrete."""
        yield from prefix.actions
        steps, previous = max(MIN_EXPLORING_STEPS, len(prefix.actions)), list[int]()
        if not self._count_based:
            yield from islice(self.random_actions(), steps)
            return
        for _ in range(steps):
            observation = self.layouts[0].row(rollout.episode.observations[-1])
            mask = rollout.episode.infos[-1].get(MASK_KEY)
            previous = [self._count_based.choose(observation, previous, mask)]
            yield self._actions.start + previous[0]


class LoggedEpisodes:
    """Episodes that were played before, in their order. Nothing can steer them."""

    def __init__(
        self, rollouts: Sequence[Rollout], observation_space: gym.Space, action_space: gym.Space
    ) -> None:
        self._unread = iter(rollouts)
        self.layouts = layout_for(observation_space), layout_for(action_space)

    def episodes(self, steps: int, *, explore: bool) -> Iterator[Rollout]:
        """Yield the next episodes, which fall short of `steps` only at the end of the log."""
        while steps > 0 and (rollout := next(self._unread, None)):
            steps -= rollout.steps + 1
            yield rollout

    def observe(self, rollouts: Sequence[Rollout], tasks: Sequence[Sequence[Hashable]]) -> None:
        pass

    def follow(self, guide: Agent) -> list[Rollout]:
        return []


def rollouts_to_batch(
    rollouts: Sequence[Rollout], layouts: tuple[Layout, Layout], groups: np.ndarray | None = None
) -> SimilarityBatch:
    """Lay the rollouts end to end. `groups` has shape (steps,), and defaults to a single group."""
    rows = zip(*(rollout.rows(layouts) for rollout in rollouts), strict=True)
    observations, actions = map(np.concatenate, rows)
    groups = np.zeros(len(observations), np.int32) if groups is None else groups
    lengths = np.array([rollout.steps + 1 for rollout in rollouts])
    return SimilarityBatch(observations, actions, groups, lengths)
