"""`policy='dqn'`: train RLlib's DQN on the observation and the embedding.

Where the environment is small, the replay buffer is first filled with episodes from the systematic
exploration, which reach every observation under every task.
"""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ...algorithms.control.evaluation import is_contextual_bandit
from ...algorithms.control.exploration import ActionSequence, TaskAwareEnv
from ...algorithms.control.options import DqnOptions
from ...algorithms.encoder.encoder import Encoder
from ...core.progress import log, report_progress
from ...envs.factory import EnvSource
from ...envs.wrappers import DeferredReward, SelectedColumns, TaskAwareObservation, fetch_rewards
from ...storage.agents import write_policy
from .learner import PolicyLearner, PolicyOutcome

if TYPE_CHECKING:
    from ...distributed.dqn_training import DqnTraining

WARM_START = "warm_start"
"""Checkpoint key of the episodes that DQN plays first, and of the steps that finding them took."""
BANDIT_PATIENCE = 8_192
"""With no values to pass back through time, a return that has stopped rising will not go on."""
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

        expert, details, dqn = problem.reward_expert, {}, options.dqn
        if not (expert or encoder.uses_actions) and self._is_bandit():
            log.info("DQN uses a gamma of 0, because an action changes nothing but its own reward.")
            dqn = dqn.model_copy(
                update={"gamma": 0, "patience": min(dqn.patience, BANDIT_PATIENCE)}
            )
        training = dqn_training(problem.source, relevant, dqn, options.seed, bool(expert))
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
        width = encoder.inputs.observation.size + encoder.dimension
        policy = policy.widened(_policy_columns(encoder, block), width)
        write_policy(run.path, policy)
        details |= {"improved": outcome.improved, "counterfactuals": outcome.used_counterfactuals}
        warnings = [] if outcome.improved else [NO_GAIN]
        return PolicyOutcome(outcome.test, outcome.steps, details, warnings)

    def _is_bandit(self) -> bool:
        with self.problem.source.make() as env:
            return is_contextual_bandit(env, np.random.default_rng(self.problem.seed))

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

    columns = _policy_columns(encoder)

    def make_env() -> TaskAwareEnv:
        env = DeferredReward(source.make()) if defers_reward else source.make()
        embedded = TaskAwareObservation(env, encoder, binned=True)
        is_whole = (len(columns),) == embedded.observation_space.shape
        return embedded if is_whole else SelectedColumns(embedded, columns)

    # Replaying a step under another task needs blocks that snap to one fixed code for each task.
    has_codes = options.counterfactuals and all(block.snaps for block in encoder.blocks)
    return DqnTraining(make_env, options, seed, task_columns=encoder.dimension if has_codes else 0)


def _policy_columns(encoder: Encoder, block: int | None = None) -> np.ndarray:
    """Return the columns that DQN reads: the observation's, and those of one block or of all."""
    width = encoder.inputs.observation.size
    visible = [
        width + own.start + np.arange(encoder.blocks[index].visible_dimension)
        for index, own in enumerate(encoder.block_columns)
        if block in (None, index)
    ]
    return np.concatenate([np.arange(width), *visible])
