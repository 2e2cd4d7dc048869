"""DQN's training loop, which keeps the best evaluated policy, and several of them as Ray tasks."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from ..algorithms.control.evaluation import (
    STEPS_PER_SEED,
    EarlyStopping,
    Evaluation,
    TrainingOutcome,
    evaluate,
)
from ..algorithms.control.exploration import NUM_ENVS, ActionSequence, RewardFetcher, TaskAwareEnv
from ..algorithms.control.options import DqnOptions
from ..algorithms.episodes import new_seed
from ..core.checkpointer import NO_CHECKPOINTER, Checkpointer
from ..core.seeds import repeatable_torch
from ..envs.deadline import exit_when_stuck
from .cluster import Cluster
from .dqn import Dqn
from .executor import RayExecutor

STEPS_PER_EVALUATION = 4_096
"""It is more where episodes are long, so that evaluating does not take most of the time."""
SHORT_EPISODE_STEPS = 20
"""Shorter episodes are evaluated in greater numbers, or a policy that gambles could win by luck."""
GROWTH_PER_CHECK = 1.1
"""Steps grow by this factor between checks for optimality, which so take little of the time."""


@dataclass
class DqnCheckpoint:
    """A training as it stood at its last evaluation."""

    stopping: EarlyStopping
    curve: list[tuple[int, float]] = field(default_factory=list)
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    best_weights: dict[str, np.ndarray] = field(default_factory=dict)
    reward_scale: float = 0.0
    counterfactuals: bool = False
    next_evaluation: int = 0
    is_finished: bool = False


@dataclass(frozen=True)
class DqnTraining:
    """All that one DQN training needs, in a form that can be sent to another process."""

    make_env: Callable[[], TaskAwareEnv]
    options: DqnOptions
    seed: int
    recurrent: bool = False
    budget: int | None = None
    """Train for just this many steps. Unset, train until the return stops rising."""
    make_evaluation_env: Callable[[], TaskAwareEnv] | None = None
    """Makes the environments for evaluating, if their task switches are counted in another way."""
    fetch_rewards: RewardFetcher | None = None
    """Set if the rewards come from an expert, and not from the environment."""
    task_columns: int = 0
    """How many of an observation's last columns are a task's code. 0 turns counterfactuals off."""
    warm_start: Sequence[ActionSequence] = ()
    """Episodes to play before any others."""

    def run(
        self,
        on_evaluation: Callable[[int, float], None] = lambda *_: None,
        checkpointer: Checkpointer = NO_CHECKPOINTER,
    ) -> TrainingOutcome:
        """Train, or resume. `on_evaluation` gets the steps and the mean return at each one."""
        with repeatable_torch(self.seed), ExitStack() as stack:
            training_envs, evaluation_envs = (
                [stack.enter_context(closing(make())) for _ in range(NUM_ENVS)]
                for make in (self.make_env, self.make_evaluation_env or self.make_env)
            )
            rng = np.random.default_rng(self.seed)
            test_seeds = [new_seed(rng) for _ in range(self.options.test_episodes)]
            seeds = [new_seed(rng) for _ in range(self.options.evaluation_episodes)]
            state: DqnCheckpoint | None = checkpointer.load("dqn")
            # A resumed training must not repeat its steps.
            dqn_rng = rng.spawn(1)[0] if state else rng
            variant = self.recurrent, self.fetch_rewards, self.task_columns, self.warm_start
            dqn = Dqn(training_envs, self.options, dqn_rng, *variant)

            def at_random(rows: np.ndarray, memories: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
                return rng.integers(evaluation_envs[0].action_space.n, size=len(rows)), memories

            play = partial(evaluate, evaluation_envs, fetch_rewards=self.fetch_rewards)

            def evaluate_dqn() -> Evaluation:
                evaluation = play(dqn.greedy, dqn.memory_size, seeds)
                if (
                    evaluation.steps > SHORT_EPISODE_STEPS * len(seeds)
                    or not evaluation.standard_error
                ):
                    return evaluation
                more = [seed + offset for offset in range(SHORT_EPISODE_STEPS) for seed in seeds]
                return play(dqn.greedy, dqn.memory_size, more, budget=STEPS_PER_SEED * len(seeds))

            if state:
                dqn.set_weights(state.weights)
                dqn.counterfactuals.is_sound &= state.counterfactuals
                dqn.resume(state.curve[-1][0], state.reward_scale)
            else:
                untrained = evaluate_dqn()
                # An untrained network can be right by luck, and then nothing would ever beat it.
                baseline = min(untrained.mean, play(at_random, 0, seeds).mean)
                patience, looks_ahead = self.options.patience, self.options.gamma > 0
                state = DqnCheckpoint(EarlyStopping(baseline, patience, waits_longer=looks_ahead))
                self._record(state, dqn, untrained)
                on_evaluation(*state.curve[-1])
            while not state.is_finished:
                self._train(dqn, until=state.next_evaluation)
                self._record(state, dqn, evaluate_dqn())
                on_evaluation(*state.curve[-1])
                checkpointer.save("dqn", state)

            dqn.set_weights(state.best_weights)
            policy = None if self.recurrent else dqn.q_policy()
            test = play(policy.greedy if policy else dqn.greedy, dqn.memory_size, test_seeds)
            improved, curve = state.stopping.has_improved, state.curve
            return TrainingOutcome(policy, test, dqn.steps, curve, improved, state.counterfactuals)

    def _train(self, dqn: Dqn, until: int) -> None:
        """Train up to that step, or until the policy is proved optimal."""
        checked_at = dqn.steps
        while dqn.steps < until:
            dqn.train()
            if not self.budget and dqn.steps >= GROWTH_PER_CHECK * checked_at:
                if dqn.is_optimal():
                    return
                checked_at = dqn.steps

    def _record(self, state: DqnCheckpoint, dqn: Dqn, evaluation: Evaluation) -> None:
        """Update the state after an evaluation: the best weights, and when to evaluate or stop."""
        state.curve.append((dqn.steps, evaluation.mean))
        state.weights, state.reward_scale = dqn.get_weights(), dqn.reward_scale
        state.counterfactuals = dqn.counterfactuals.is_sound
        # A tie goes to the later policy, which has learned more about other episodes.
        if evaluation.mean >= max(mean for _, mean in state.curve):
            state.best_weights = state.weights
        archive, limit = dqn.explorer.archive, self.budget or self.options.max_steps
        is_flat = state.stopping.should_stop(
            dqn.steps, evaluation.mean, tasks=len(archive), cells=archive.cell_count
        )
        has_converged = is_flat or (state.stopping.has_improved and dqn.is_optimal())
        state.is_finished = dqn.steps >= limit or (has_converged and not self.budget)
        interval = max(STEPS_PER_EVALUATION, evaluation.steps // 2)
        state.next_evaluation = min(limit, dqn.steps + interval)


def train_in_parallel(
    trainings: Sequence[DqnTraining],
    on_result: Callable[[int, TrainingOutcome], None],
    cluster: Cluster | None = None,
    checkpointer: Checkpointer = NO_CHECKPOINTER,
) -> None:
    """Run each training as a Ray task. `on_result` gets them in order, whichever finishes first."""
    outcomes = [checkpointer.load(f"training{number}") for number in range(len(trainings))]
    with RayExecutor(cluster or Cluster(), "Training") as executor:
        for number, training in enumerate(trainings):
            if outcomes[number] is None:
                executor.send(number, partial(_run_in_task, training))
        for number in range(len(trainings)):
            while outcomes[number] is None:
                done = executor.next_done()
                checkpointer.save(f"training{done.number}", done.value)
                outcomes[done.number] = done.value
            on_result(number, outcomes[number])


def _run_in_task(training: DqnTraining) -> TrainingOutcome:
    exit_when_stuck()
    return training.run()
