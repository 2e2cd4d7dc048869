"""`policy='dqn'`: train RLlib's DQN on the observation and the embedding.

Where the environment is small, the replay buffer is first filled with episodes from the systematic
exploration, which reach every observation under every task.
"""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ...algorithms.control.exploration import ActionSequence
from ...algorithms.control.options import DqnOptions
from ...algorithms.encoder.encoder import Encoder
from ...core.progress import report_progress
from ...envs.factory import EnvSource
from ...envs.wrappers import DeferredReward, TaskAwareObservation, fetch_rewards
from ...storage.agents import write_policy
from .learner import PolicyLearner, PolicyOutcome

if TYPE_CHECKING:
    from ...distributed.dqn_training import DqnTraining

WARM_START = "warm_start"
"""Checkpoint key of the episodes that DQN plays first, and of the steps that finding them took."""
NO_GAIN = (
    "DQN did no better than before its training. It may have found no reward: "
    "check the rewards, or raise dqn.max_steps."
)


class DqnLearner(PolicyLearner):
    """Trains until the return stops rising, and stores the best evaluated Q network."""

    def learn(self, encoder: Encoder) -> PolicyOutcome:
        problem, run, options = self.problem, self.run, self.problem.options
        # Other experts' tasks do not bear on the reward expert's, and only multiply the states.
        block = problem.reward_block(encoder)
        relevant = encoder if block is None else encoder.single_block(block)

        expert, details = problem.reward_expert, {}
        training = dqn_training(problem.source, relevant, options.dqn, options.seed, bool(expert))
        if expert:
            from_expert = partial(fetch_rewards, partial(self.pool.rewards, expert))
            training = replace(training, fetch_rewards=from_expert)
        if self.explorer:
            explore = partial(self._finish_exploring, relevant)
            episodes, details["survey_steps"] = run.checkpointer.load_or_compute(
                WARM_START, explore
            )
            training = replace(training, warm_start=episodes)

        outcome = training.run(self._log_evaluation, run.checkpointer)
        policy = outcome.policy
        assert policy is not None
        if block is not None:  # The stored policy takes the whole embedding, and reads one block.
            width = encoder.inputs.observation.size
            embedding_columns = width + np.arange(encoder.dimension)[encoder.block_columns[block]]
            columns = np.concatenate([np.arange(width), embedding_columns])
            policy = policy.widened(columns, width + encoder.dimension)
        write_policy(run.path, policy)
        details |= {"improved": outcome.improved, "counterfactuals": outcome.used_counterfactuals}
        warnings = [] if outcome.improved else [NO_GAIN]
        return PolicyOutcome(outcome.test, outcome.steps, details, warnings)

    def _finish_exploring(self, encoder: Encoder) -> tuple[list[ActionSequence], int]:
        from ...algorithms.control.planning import covering_sequences

        assert self.explorer is not None
        return covering_sequences(self.explorer, encoder), self.explorer.steps

    def _log_evaluation(self, steps: int, mean_return: float) -> None:
        self.run.log({"stage": "policy", "steps": steps, "return": mean_return})
        budget = self.problem.options.dqn.max_steps
        report_progress("DQN steps", steps, budget, f"return {mean_return:.4g}")


def dqn_training(
    source: EnvSource, encoder: Encoder, options: DqnOptions, seed: int, defers_reward: bool = False
) -> "DqnTraining":
    """Describe a training. With `defers_reward`, an expert must supply the rewards afterwards."""
    from ...distributed.dqn_training import DqnTraining

    def make_env() -> TaskAwareObservation:
        env = DeferredReward(source.make()) if defers_reward else source.make()
        return TaskAwareObservation(env, encoder, binned=True)

    # Replaying a step under another task needs blocks that snap to one fixed code for each task.
    has_codes = options.counterfactuals and all(block.snaps for block in encoder.blocks)
    return DqnTraining(make_env, options, seed, task_columns=encoder.dimension if has_codes else 0)
