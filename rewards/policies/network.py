"""`policy='dqn'`, `'ppo'` or `'sac'`: train RLlib's algorithm on the observation and the embedding.

Where the environment is small, training first replays episodes from the systematic exploration,
which reach every observation under every task.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from ...algorithms.actions import ActionMap
from ...algorithms.control import counterfactuals
from ...algorithms.control.evaluation import is_contextual_bandit, observations_repeat
from ...algorithms.control.exploration import NUM_ENVS, ActionSequence, TaskAwareEnv
from ...algorithms.control.options import NetworkOptions, ReplayOptions
from ...algorithms.encoder.encoder import Encoder
from ...core.progress import log, report_progress
from ...envs.factory import EnvSource
from ...envs.wrappers import DeferredReward, SelectedColumns, TaskAwareObservation, fetch_rewards
from ...storage.agents import write_policy
from .learner import PolicyLearner, PolicyOutcome

if TYPE_CHECKING:
    from ...distributed.policy_training import PolicyTraining

WARM_START = "warm_start"
"""Checkpoint key of the episodes that are played first, and of the steps that finding them took."""
BANDIT_PATIENCE = 8_192
"""A bandit has no values to propagate over steps, so a plateau in its return is final."""


class NetworkLearner(PolicyLearner):
    """Trains until the return stops rising, and stores the best evaluated network."""

    def learn(self, encoder: Encoder) -> PolicyOutcome:
        problem, run, name = self.problem, self.run, self.problem.options.policy
        # Other experts' tasks do not bear on the reward expert's, and only multiply the states.
        block = problem.reward_block(encoder)
        relevant = encoder if block is None else encoder.single_block(block)

        expert, details, options = problem.reward_expert, {}, getattr(problem.options, name)
        if not (expert or encoder.uses_actions) and self._is_bandit():
            log.info("Using a gamma of 0, because an action changes nothing but its own reward.")
            patience = min(options.patience, BANDIT_PATIENCE) if name != "ppo" else options.patience
            # Advantage learning would only slow it, since no later reward narrows the gaps.
            no_penalty = {"regret_penalty": 0} if name == "dqn" else {}
            options = options.model_copy(update={"gamma": 0, "patience": patience, **no_penalty})
        seed = problem.options.seed
        training = policy_training(name, problem.source, relevant, options, seed, bool(expert))
        if expert:
            from_expert = partial(fetch_rewards, partial(self.pool.rewards, expert))
            training = replace(training, fetch_rewards=from_expert)
        if self.explorer and all(block.is_task_machine for block in relevant.blocks):
            explore = partial(self._finish_exploring, relevant)
            episodes, details["survey_steps"] = run.checkpointer.load_or_compute(
                WARM_START, explore
            )
            training = replace(training, warm_start=episodes)

        outcome = training.run(self._log_evaluation, run.checkpointer)
        policy = outcome.policy
        assert policy is not None
        # The stored policy takes the whole embedding, and ignores what it was not trained on.
        width = encoder.inputs.policy_size + encoder.dimension
        policy = policy.widened(_policy_columns(encoder, block), width)
        write_policy(run.path, policy)
        details |= {"improved": outcome.improved, "counterfactuals": outcome.used_counterfactuals}
        no_gain = (
            f"{name.upper()} did no better than before its training. It may have found no reward: "
            f"check the rewards, or raise {name}.max_steps."
        )
        warnings = [] if outcome.improved else [no_gain]
        return PolicyOutcome(policy, outcome.test, outcome.steps, details, warnings)

    def _is_bandit(self) -> bool:
        with self.problem.source.make() as env:
            return is_contextual_bandit(env, np.random.default_rng(self.problem.seed))

    def _finish_exploring(self, encoder: Encoder) -> tuple[list[ActionSequence], int]:
        from ...algorithms.control.planning import covering_sequences

        assert self.explorer is not None
        return covering_sequences(self.explorer, encoder), self.explorer.steps

    def _log_evaluation(self, steps: int, mean_return: float) -> None:
        self.run.log({"stage": "policy", "steps": steps, "return": mean_return})
        name = self.problem.options.policy
        budget = getattr(self.problem.options, name).max_steps
        report_progress(f"{name.upper()} steps", steps, budget, f"return {mean_return:.4g}")


def algorithm_named(name: str) -> Any:
    """Import the `RlAlgorithm` in the file of this name in `distributed/`, which is slow."""
    return getattr(import_module(f"...distributed.{name}", __package__), name.capitalize())


def env_count(source: EnvSource) -> int:
    """Return how many environments step together: a power of two, and one for each runner."""
    return max(NUM_ENVS, 1 << (source.runner_count - 1).bit_length())


def policy_training(
    name: str,
    source: EnvSource,
    encoder: Encoder,
    options: NetworkOptions,
    seed: int,
    defers_reward: bool = False,
) -> "PolicyTraining":
    """Describe a training. With `defers_reward`, an expert must supply the rewards afterwards."""
    from ...distributed.policy_training import PolicyTraining

    columns = _policy_columns(encoder)

    def make_env() -> TaskAwareEnv:
        env = DeferredReward(source.make()) if defers_reward else source.make()
        embedded = TaskAwareObservation(env, encoder, binned=True)
        is_whole = (len(columns),) == embedded.observation_space.shape
        return embedded if is_whole else SelectedColumns(embedded, columns)

    training = PolicyTraining(algorithm_named(name), make_env, options, seed)
    make_counterfactuals = _counterfactuals_for(source, encoder, options)
    return replace(training, make_counterfactuals=make_counterfactuals, env_count=env_count(source))


def _counterfactuals_for(
    source: EnvSource, encoder: Encoder, options: NetworkOptions
) -> Callable[[], counterfactuals.Counterfactuals]:
    # Replaying a step under another task needs blocks that snap to one fixed code for each task.
    has_codes = all(block.snaps for block in encoder.blocks)
    if not (isinstance(options, ReplayOptions) and options.counterfactuals and has_codes):
        return counterfactuals.Counterfactuals
    with source.without_runners().make() as env:
        is_tabular = not ActionMap.of(env.action_space).is_continuous
        if is_tabular and encoder.inputs.layout.images:
            is_tabular = observations_repeat(env, np.random.default_rng(0))
    if is_tabular:
        return partial(counterfactuals.TabularCounterfactuals, encoder.dimension)
    if encoder.uses_actions or encoder.task_count < 2:
        return counterfactuals.Counterfactuals

    def next_tasks(features: np.ndarray, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        next_codes = encoder.step_features(codes, features[:, : encoder.inputs.size])
        return next_codes, encoder.classify(next_codes)

    return partial(counterfactuals.EncoderCounterfactuals, encoder.dimension, next_tasks)


def _policy_columns(encoder: Encoder, block: int | None = None) -> np.ndarray:
    """Return the columns that a policy reads: the observation's, and one block's or all."""
    width = encoder.inputs.policy_size
    visible = [
        width + own.start + np.arange(encoder.blocks[index].visible_dimension)
        for index, own in enumerate(encoder.block_columns)
        if block in (None, index)
    ]
    return np.concatenate([np.arange(width), *visible])
