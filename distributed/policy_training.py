"""Several policy trainings at once, as Ray tasks."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ..algorithms.control.evaluation import Evaluation, Plateau, TrainingOutcome, evaluate
from ..algorithms.control.exploration import (
    NUM_ENVS,
    ActionSequence,
    RewardFetcher,
    TaskAwareEnv,
    new_seed,
)
from ..algorithms.control.options import DqnOptions
from ..core.checkpointer import NO_CHECKPOINTER, Checkpointer
from ..core.seeds import repeatable_torch
from ..envs.deadline import exit_when_stuck
from .cluster import Cluster
from .dqn import RingDQN
from .executor import RayExecutor

# Training DQN on a view of an environment, and keeping its best evaluated policy.

STEPS_PER_EVALUATION = 4_096
"""Or more where episodes are long, so that evaluating does not take most of the time."""
GROWTH_PER_CHECK = 1.1
"""Of the steps between two value iterations, which so take little of a long training's time."""


@dataclass
class Progress:
    """A training as it stood at its last evaluation."""

    plateau: Plateau
    curve: list[tuple[int, float]] = field(default_factory=list)
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    best: dict[str, np.ndarray] = field(default_factory=dict)
    largest_reward: float = 0.0
    counterfactuals: bool = False
    next_evaluation: int = 0
    is_over: bool = False


@dataclass(frozen=True)
class PolicyTraining:
    make_env: Callable[[], TaskAwareEnv]
    options: DqnOptions
    seed: int
    recurrent: bool = False
    budget: int | None = None
    """Train for just this many steps. Unset, until the return stops rising."""
    make_evaluation_env: Callable[[], TaskAwareEnv] | None = None
    """A view for evaluating alone, if its task switches are counted in another way."""
    fetch_rewards: RewardFetcher | None = None
    task_columns: int = 0
    """How many of a view's last columns are a code for its task. 0 forgoes counterfactuals."""
    warm_start: Sequence[ActionSequence] = ()
    """Walks to take first."""

    def run(
        self,
        on_evaluation: Callable[[int, float], None] = lambda *_: None,
        checkpointer: Checkpointer = NO_CHECKPOINTER,
    ) -> TrainingOutcome:
        with repeatable_torch(self.seed), ExitStack() as stack:
            exploring, scored = (
                [stack.enter_context(closing(make())) for _ in range(NUM_ENVS)]
                for make in (self.make_env, self.make_evaluation_env or self.make_env)
            )
            rng = np.random.default_rng(self.seed)
            test_seeds = [new_seed(rng) for _ in range(self.options.test_episodes)]
            seeds = [new_seed(rng) for _ in range(self.options.evaluation_episodes)]
            earlier: Progress | None = checkpointer.load("dqn")
            dqn = RingDQN(
                exploring,
                self.options,
                rng.spawn(1)[0] if earlier else rng,
                recurrent=self.recurrent,
                settle=self.fetch_rewards,
                task_columns=self.task_columns,
                tour=self.warm_start,
            )
            stack.callback(dqn.stop)

            def at_random(rows: np.ndarray, memories: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
                return rng.integers(scored[0].action_space.n, size=len(rows)), memories

            play = partial(evaluate, scored, settle=self.fetch_rewards)
            score = partial(play, dqn.greedy, dqn.memory_size, seeds)
            if progress := earlier:
                dqn.set_to(earlier.weights)
                dqn.counterfactuals.is_sound &= earlier.counterfactuals
                dqn.refill(earlier.curve[-1][0], earlier.largest_reward)
            else:
                untrained = score()
                # An untrained network can be right by luck, and then nothing would ever beat it.
                floor = min(untrained.mean, play(at_random, 0, seeds).mean)
                progress = Progress(Plateau(floor, self.options.patience))
                self._note(progress, dqn, untrained, on_evaluation)
            while not progress.is_over:
                self._train(dqn, until=progress.next_evaluation)
                self._note(progress, dqn, score(), on_evaluation)
                checkpointer.save("dqn", progress)

            dqn.set_to(progress.best)
            policy = None if self.recurrent else dqn.q_policy()
            greedy = policy.greedy if policy else dqn.greedy
            test = play(greedy, dqn.memory_size, test_seeds)
            improved = progress.plateau.has_risen
            return TrainingOutcome(
                policy, test, dqn.steps, progress.curve, improved, progress.counterfactuals
            )

    def _train(self, dqn: RingDQN, until: int) -> None:
        """An optimal policy does not wait for its evaluation."""
        checked_at = dqn.steps
        while dqn.steps < until:
            dqn.train()
            if not self.budget and dqn.steps >= GROWTH_PER_CHECK * checked_at:
                if dqn.is_optimal():
                    return
                checked_at = dqn.steps

    def _note(
        self,
        progress: Progress,
        dqn: RingDQN,
        found: Evaluation,
        on_evaluation: Callable[[int, float], None],
    ) -> None:
        progress.curve.append((dqn.steps, found.mean))
        on_evaluation(*progress.curve[-1])
        progress.weights, progress.largest_reward = dqn.weights(), dqn.largest_reward
        progress.counterfactuals = dqn.counterfactuals.is_sound
        # A tie goes to the later policy, which has learned more about other episodes.
        if found.mean >= max(mean for _, mean in progress.curve):
            progress.best = progress.weights
        routes, limit = dqn.explorer.routes, self.budget or self.options.max_steps
        is_flat = progress.plateau.reached(
            dqn.steps, found.mean, tasks=len(routes), places=routes.place_count
        )
        is_done = is_flat or (progress.plateau.has_risen and dqn.is_optimal())
        progress.is_over = dqn.steps >= limit or (is_done and not self.budget)
        pause = max(STEPS_PER_EVALUATION, found.steps // 2)
        progress.next_evaluation = min(limit, dqn.steps + pause)


def train_in_parallel(
    learnings: Sequence[PolicyTraining],
    on_result: Callable[[int, TrainingOutcome], None],
    cluster: Cluster | None = None,
    checkpointer: Checkpointer = NO_CHECKPOINTER,
) -> None:
    """Results come in the order of `learnings`, whichever finishes first."""
    found = [checkpointer.load(f"training{number}") for number in range(len(learnings))]
    with RayExecutor(cluster or Cluster(), "Training") as errands:
        for number, learning in enumerate(learnings):
            if found[number] is None:
                errands.send(number, partial(_learn, learning))
        for number in range(len(learnings)):
            while found[number] is None:
                done = errands.next_done()
                checkpointer.save(f"training{done.number}", done.value)
                found[done.number] = done.value
            on_result(number, found[number])


def _learn(learning: PolicyTraining) -> TrainingOutcome:
    exit_when_stuck()
    return learning.run()
