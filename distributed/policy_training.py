"""The training loop of DQN, PPO and SAC, which keeps the best evaluated policy. Several can run as
Ray tasks.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from ..algorithms.control.counterfactuals import Counterfactuals
from ..algorithms.control.evaluation import (
    STEPS_PER_SEED,
    EarlyStopping,
    Evaluation,
    TrainingOutcome,
    evaluate,
)
from ..algorithms.control.exploration import NUM_ENVS, ActionSequence, RewardFetcher, TaskAwareEnv
from ..algorithms.control.options import NetworkOptions
from ..algorithms.episodes import new_seed
from ..core.checkpointer import NO_CHECKPOINTER, Checkpointer
from ..core.seeds import repeatable_torch
from ..envs.deadline import exit_when_stuck
from .cluster import Cluster
from .executor import RayExecutor
from .rllib import RlAlgorithm

STEPS_PER_EVALUATION = 4_096
"""It is more where episodes are long, so that evaluating does not take most of the time."""
SHORT_EPISODE_STEPS = 20
"""Shorter episodes are evaluated in greater numbers, or a policy that gambles could win by luck."""
GROWTH_PER_CHECK = 1.1
"""Steps grow by this factor between checks for optimality, which so take little of the time."""
TEST_EPISODES, TEST_PRECISION = 200, 0.01
"""By default a test ends sooner, once its standard error is this share of what training gained."""
SCREENING_PARTS = 3
"""A policy first plays one such part of the best one's episodes, and all only if it does better."""


@dataclass
class TrainingCheckpoint:
    """A training as it stood at its last evaluation."""

    stopping: EarlyStopping
    curve: list[tuple[int, float]] = field(default_factory=list)
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    best_weights: dict[str, np.ndarray] = field(default_factory=dict)
    best: Evaluation | None = None
    reward_scale: float = 0.0
    counterfactuals: bool = False
    next_evaluation: int = 0
    is_finished: bool = False


@dataclass(frozen=True)
class PolicyTraining:
    """All that one training needs, in a form that can be sent to another process."""

    algorithm: type[RlAlgorithm]
    make_env: Callable[[], TaskAwareEnv]
    options: NetworkOptions
    seed: int
    budget: int | None = None
    """Train for just this many steps. Unset, train until the return stops rising."""
    make_evaluation_env: Callable[[], TaskAwareEnv] | None = None
    """Makes the environments for evaluating, if their task switches are counted in another way."""
    fetch_rewards: RewardFetcher | None = None
    """Set if the rewards come from an expert, and not from the environment."""
    make_counterfactuals: Callable[[], Counterfactuals] = Counterfactuals
    warm_start: Sequence[ActionSequence] = ()
    """Episodes to play before any others."""
    env_count: int = NUM_ENVS

    def run(
        self,
        on_evaluation: Callable[[int, float], None] = lambda *_: None,
        checkpointer: Checkpointer = NO_CHECKPOINTER,
    ) -> TrainingOutcome:
        """Train, or resume. `on_evaluation` gets the steps and the mean return at each one."""
        with repeatable_torch(self.seed), ExitStack() as stack:
            training_envs, evaluation_envs = (
                [stack.enter_context(closing(make())) for _ in range(self.env_count)]
                for make in (self.make_env, self.make_evaluation_env or self.make_env)
            )
            rng = np.random.default_rng(self.seed)
            test_seeds = [new_seed(rng) for _ in range(self.options.test_episodes or TEST_EPISODES)]
            seeds = [new_seed(rng) for _ in range(self.options.evaluation_episodes)]
            state: TrainingCheckpoint | None = checkpointer.load("policy")
            # A resumed training must not repeat its steps.
            own_rng = rng.spawn(1)[0] if state else rng
            extras = self.fetch_rewards, self.make_counterfactuals(), self.warm_start
            algorithm = self.algorithm(training_envs, self.options, own_rng, *extras)
            evaluator = _Evaluator(algorithm, evaluation_envs, seeds, self.fetch_rewards)

            if state:
                algorithm.set_weights(state.weights)
                algorithm.counterfactuals.is_sound &= state.counterfactuals
                algorithm.resume(state.curve[-1][0], state.reward_scale)
            else:
                untrained = evaluator.evaluate_greedy()
                # An untrained network can be right by luck, and then nothing would ever beat it.
                baseline = min(untrained.mean, evaluator.evaluate_random(rng).mean)
                patience, looks_ahead = self.options.patience, self.options.gamma > 0
                state = TrainingCheckpoint(
                    EarlyStopping(baseline, patience, looks_ahead=looks_ahead)
                )
                self._record(state, algorithm, 0, lambda: untrained)
                on_evaluation(*state.curve[-1])
            while not state.is_finished:
                self._train(algorithm, until=state.next_evaluation)
                assert state.best is not None
                gain = evaluator.gain_over(state.best, len(state.curve))
                self._record(state, algorithm, gain, evaluator.evaluate_greedy)
                on_evaluation(*state.curve[-1])
                checkpointer.save("policy", state)

            algorithm.set_weights(state.best_weights)
            policy = None if algorithm.memory_size else algorithm.policy()
            assert state.best is not None
            is_fixed = self.budget or self.options.test_episodes
            rise = 0 if is_fixed else state.best.mean - state.stopping.baseline
            test = evaluator.test(test_seeds, precision=TEST_PRECISION * rise)
            improved, curve = state.stopping.has_improved, state.curve
            return TrainingOutcome(
                policy, test, algorithm.steps, curve, improved, state.counterfactuals
            )

    def _train(self, algorithm: RlAlgorithm, until: int) -> None:
        """Train up to that step, or until the policy is proved optimal."""
        checked_at = algorithm.steps
        while algorithm.steps < until:
            algorithm.train()
            if not self.budget and algorithm.steps >= GROWTH_PER_CHECK * checked_at:
                if algorithm.is_optimal():
                    return
                checked_at = algorithm.steps

    def _record(
        self,
        state: TrainingCheckpoint,
        algorithm: RlAlgorithm,
        gain: float,
        evaluate_fully: Callable[[], Evaluation],
    ) -> None:
        """Update the best weights, and when to evaluate or stop.

        `gain` is the policy's lead over the best one, on a part of that one's episodes.
        """
        steps, archive = algorithm.steps, algorithm.explorer.archive
        state.weights, state.reward_scale = algorithm.get_weights(), algorithm.reward_scale
        state.counterfactuals = algorithm.counterfactuals.is_sound
        limit, is_optimal = self.budget or self.options.max_steps, algorithm.is_optimal()

        def full_mean() -> float:
            evaluation = evaluate_fully()
            # A tie goes to the later policy, which has learned more about other episodes.
            if state.best is None or evaluation.mean >= state.best.mean:
                state.best, state.best_weights = evaluation, state.weights
            return evaluation.mean

        is_screened_out = state.best is not None and gain <= 0 and not is_optimal
        mean = state.best.mean + gain if state.best and is_screened_out else full_mean()
        assert state.best is not None
        has_plateaued = state.stopping.should_stop(
            steps,
            mean,
            noise=state.best.standard_error,
            tasks=len(archive),
            cells=archive.cell_count,
        )
        has_converged = has_plateaued or (state.stopping.has_improved and is_optimal)
        state.is_finished = steps >= limit or (has_converged and not self.budget)
        if state.is_finished and is_screened_out and gain == 0:
            mean = full_mean()
        state.curve.append((steps, mean))
        state.next_evaluation = min(limit, steps + max(STEPS_PER_EVALUATION, state.best.steps // 2))


class _Evaluator:
    """Plays an algorithm's current policy, on the same `seeds` at every evaluation."""

    def __init__(
        self,
        algorithm: RlAlgorithm,
        envs: Sequence[TaskAwareEnv],
        seeds: list[int],
        fetch_rewards: RewardFetcher | None,
    ) -> None:
        self._algorithm, self._memory_size, self._seeds = algorithm, algorithm.memory_size, seeds
        self._play = partial(evaluate, envs, fetch_rewards=fetch_rewards, actions=algorithm.actions)
        self._more_seeds = [
            seed + offset for offset in range(SHORT_EPISODE_STEPS) for seed in seeds
        ]
        """`seeds`, followed by those that only short episodes need."""
        self._budget = STEPS_PER_SEED * len(seeds)

    def evaluate_random(self, rng: np.random.Generator) -> Evaluation:
        actions = self._algorithm.actions

        def act(rows: np.ndarray, memories: np.ndarray, masks: np.ndarray) -> Any:
            if actions.is_continuous:
                return rng.uniform(-1, 1, (len(rows), actions.low.size)), memories
            return actions.best(rng.random(masks.shape), masks), memories

        return self._play(act, 0, self._seeds)

    def evaluate_greedy(self) -> Evaluation:
        """Play each seed, and more of them if the episodes are short and their returns vary."""
        greedy = self._algorithm.greedy()
        evaluation = self._play(greedy, self._memory_size, self._seeds)
        is_long = evaluation.steps > SHORT_EPISODE_STEPS * len(self._seeds)
        if is_long or not evaluation.standard_error:
            return evaluation
        return self._play(greedy, self._memory_size, self._more_seeds, budget=self._budget)

    def gain_over(self, best: Evaluation, turn: int) -> float:
        """Return the mean lead over `best` on a part of its episodes, which `turn` chooses."""
        part = slice(turn % SCREENING_PARTS, len(best.returns), SCREENING_PARTS)
        if not (seeds := self._more_seeds[part]):
            return math.inf
        greedy, budget = self._algorithm.greedy(), self._budget // SCREENING_PARTS + 1
        returns = self._play(greedy, self._memory_size, seeds, budget=budget).returns
        gain = (returns - best.returns[part][: len(returns)]).mean()
        # The curve shows the best mean plus this, which must be a return that can occur.
        return float(max(gain, min(returns.min() - best.mean, 0)))

    def test(self, seeds: list[int], precision: float) -> Evaluation:
        """Play fresh seeds, until they run out or the standard error falls to `precision`."""
        return self._play(self._algorithm.greedy(), self._memory_size, seeds, precision=precision)


def train_in_parallel(
    trainings: Sequence[PolicyTraining],
    on_result: Callable[[int, TrainingOutcome], None],
    cluster: Cluster,
    checkpointer: Checkpointer,
) -> None:
    """Run each training as a Ray task. `on_result` gets them in order, whichever finishes first."""
    outcomes = [checkpointer.load(f"training{number}") for number in range(len(trainings))]
    executor = RayExecutor(cluster, "Training")
    try:
        for number, training in enumerate(trainings):
            if outcomes[number] is None:
                executor.send(number, partial(_run_in_task, training))
        for number in range(len(trainings)):
            while outcomes[number] is None:
                done = executor.next_done()
                checkpointer.save(f"training{done.number}", done.value)
                outcomes[done.number] = done.value
            on_result(number, outcomes[number])
    finally:
        executor.cancel()


def _run_in_task(training: PolicyTraining) -> TrainingOutcome:
    exit_when_stuck()
    return training.run()
