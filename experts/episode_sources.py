"""Where an expert's episodes come from: the `EpisodeSource` interface, a simulator and a log.

To add another source, implement `EpisodeSource` and pass it to `ExpertWorker`.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Protocol

import gymnasium as gym
import numpy as np

from ..algorithms.batches import SimilarityBatch
from ..algorithms.control.agent import Agent
from ..algorithms.control.exploration import ActionSequence, CountBasedExplorer, GoExploreArchive
from ..algorithms.encoder.inputs import layout_for
from ..algorithms.episodes import Rollout, new_seed
from ..algorithms.spaces import Layout

MIN_EPISODES = 16
"""The fewest episodes in a batch. A task that is set at the reset differs only between episodes."""
MIN_EXPLORING_STEPS = 100
"""After returning to an archived state, explore this far, or as far as returning took."""
GUIDE_EPISODES = 4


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
    from there (Ecoffet et al., 2021). Exploring episodes make up half of the steps.
    """

    def __init__(self, env: gym.Env[Any, Any], rng: np.random.Generator) -> None:
        self.env, self._rng = env, rng
        self._actions: Any = env.action_space
        self.layouts = layout_for(env.observation_space), layout_for(env.action_space)
        self._actions.seed(new_seed(rng))
        # One archive goes by the expert's tasks, and the other by those of the guide's encoder.
        self._archive, self._guide_archive = GoExploreArchive(), GoExploreArchive()
        self._guide: Agent | None = None
        self._count_based = None
        if isinstance(env.action_space, gym.spaces.Discrete):
            self._count_based = CountBasedExplorer(int(env.action_space.n), rng)

    def episodes(self, steps: int, *, explore: bool) -> Iterator[Rollout]:
        count = random_steps = exploring_steps = 0
        while random_steps + exploring_steps < steps or count < MIN_EPISODES:
            archives = [archive for archive in (self._archive, self._guide_archive) if len(archive)]
            if explore and archives and exploring_steps < random_steps:
                archive = archives[self._rng.integers(len(archives))]
                rollout = self._explore_after(archive.draw(self._rng))
                exploring_steps += rollout.steps + 1
            else:
                rollout = Rollout.begin(self.env, new_seed(self._rng))
                # Episodes that only make up the number need not be long.
                limit = MIN_EXPLORING_STEPS if random_steps + exploring_steps >= steps else None
                while not (rollout.ended or rollout.steps == limit):
                    rollout.step(self.env, self._actions.sample())
                random_steps += rollout.steps + 1
            count += 1
            yield rollout

    def observe(self, rollouts: Sequence[Rollout], tasks: Sequence[Sequence[Hashable]]) -> None:
        for rollout, expert_tasks in zip(rollouts, tasks, strict=True):
            self._add_to(self._archive, rollout, expert_tasks)
        if self._guide and rollouts:
            batch = rollouts_to_batch(rollouts, self.layouts)
            predicted = np.split(self._guide.encoder.batch_tasks(batch), batch.starts[1:])
            for rollout, guide_tasks in zip(rollouts, predicted, strict=True):
                self._add_to(self._guide_archive, rollout, guide_tasks.tolist())

    def follow(self, guide: Agent) -> list[Rollout]:
        self._guide, self._guide_archive = guide, GoExploreArchive()
        played = []
        for _ in range(GUIDE_EPISODES if guide.policy else 0):
            played.append(rollout := Rollout.begin(self.env, new_seed(self._rng)))
            guide.reset()
            while not rollout.ended:
                rollout.step(self.env, guide.act(rollout.episode.observations[-1]))
        return played

    def _add_to(
        self, archive: GoExploreArchive, rollout: Rollout, tasks: Sequence[Hashable]
    ) -> None:
        observations = [*rollout.rows(self.layouts)[0]]
        archive.add(ActionSequence(rollout.seed, rollout.episode.actions), tasks, observations)

    def _explore_after(self, opening: ActionSequence) -> Rollout:
        """Replay the opening, then take the least tried actions, or random ones if not discrete."""
        rollout, replayed = Rollout.begin(self.env, opening.seed), len(opening.actions)
        previous: list[int] = []
        while not rollout.ended and rollout.steps < replayed + max(MIN_EXPLORING_STEPS, replayed):
            if rollout.steps < replayed:
                action = opening.actions[rollout.steps]
            elif self._count_based:
                observation = self.layouts[0].row(rollout.episode.observations[-1])
                previous = [self._count_based.choose(observation, previous)]
                action = self._actions.start + previous[0]
            else:
                action = self._actions.sample()
            rollout.step(self.env, action)
        return rollout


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
