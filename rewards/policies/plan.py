"""`policy='plan'`: value iteration on a model that the systematic exploration has recorded.

The encoder and the plan come from the same episodes, so a small environment takes only a few
thousand steps. The run stores those episodes, and a later run on its encoder starts from them.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from ...algorithms.control.evaluation import Evaluation, evaluate
from ...algorithms.control.exploration import NUM_ENVS
from ...algorithms.control.policies import TablePolicy
from ...algorithms.control.systematic_exploration import SystematicExplorer
from ...algorithms.encoder.encoder import Encoder
from ...algorithms.episodes import Rollout, new_seed
from ...core.errors import WayfoldError
from ...envs.wrappers import RolloutRecorder, TaskAwareObservation
from ...experts.client import JudgeRollouts
from ...experts.reward import RewardQuery
from ...storage.agents import write_policy
from ...storage.rollouts import write_rollouts
from ..encoding import HeldOut, env_identity
from .learner import PolicyLearner, PolicyOutcome

PLAN = "plan"
"""Checkpoint key of the `PolicyOutcome`."""
OUT_OF_STEPS = (
    "The exploration ran out of steps with moves left to try, so the plan may miss a better way. "
    "Raise plan.max_steps, or use `policy='dqn'`."
)


@dataclass
class PlanLearner(PolicyLearner):
    """Explores until the rewards are known, solves the model, and checks the plan by playing."""

    needs_full_exploration = True

    explorer: SystematicExplorer
    _held_out: list[Rollout] = field(default_factory=list)
    """Episodes from outside the exploration, which help to check the model."""
    _tests: list[Evaluation] = field(default_factory=list)
    """One for each plan that was played."""

    def held_out_batches(self) -> HeldOut:
        """Have all experts judge the same few random episodes, since steps may be costly."""
        steps = self.problem.options.plan.held_out_steps
        rollouts = self.explorer.random_rollouts(steps) if self.pool.live else []
        # An explored seed repeats the same random outcomes, so it is no independent check.
        explored_seeds = {rollout.seed for rollout in self.explorer.rollouts}
        self._held_out += [rollout for rollout in rollouts if rollout.seed not in explored_seeds]
        return self.pool.ask(JudgeRollouts(rollouts, append=False))

    def learn(self, encoder: Encoder) -> PolicyOutcome:
        return self.run.checkpointer.load_or_compute(PLAN, partial(self._plan, encoder))

    def _plan(self, encoder: Encoder) -> PolicyOutcome:
        from ...algorithms.control.planning import make_plan

        if not all(block.is_task_machine for block in encoder.blocks):
            raise WayfoldError(
                "A plan needs a task machine, and this memory is too large for one. Use "
                "`policy='dqn'`. The encoder is kept in the run's folder, for `encoder=`."
            )
        problem, explorer, folder = self.problem, self.explorer, self.run.path
        block, gamma = problem.reward_block(encoder), problem.options.plan.gamma
        play = partial(self._play, encoder)
        policy, rewards = make_plan(
            explorer, encoder, block, self._rewards, gamma, play, self._held_out
        )
        write_policy(folder, policy)
        write_rollouts(folder, explorer.rollouts, problem.layouts, *env_identity(problem))

        # The test counted the environment's own rewards, which an expert's may replace.
        test = replace(self._tests[-1], returns=np.array([episode.sum() for episode in rewards]))
        self.run.log({"stage": "plan", "steps": explorer.steps, "return": test.mean})
        details = {"recalled_steps": explorer.reused_steps}
        warnings = [OUT_OF_STEPS] if explorer.is_out_of_steps else []
        return PolicyOutcome(policy, test, explorer.steps, details, warnings)

    def _rewards(self, rollouts: Sequence[Rollout]) -> list[np.ndarray]:
        """Return each rollout's rewards, shape (steps,), from the reward expert if there is one."""
        if self.problem.reward_expert is None:
            return [np.array(rollout.rewards) for rollout in rollouts]
        episodes = [rollout.episode for rollout in rollouts]
        queries = [RewardQuery(episode.observations, episode.actions, 0) for episode in episodes]
        return self.pool.rewards(self.problem.reward_expert, queries)

    def _play(self, encoder: Encoder, policy: TablePolicy) -> list[Rollout]:
        """Play the policy on fresh seeds, and return those episodes."""
        options = self.problem.options
        count = 1 if self.explorer.is_deterministic else options.plan.test_episodes
        rng = np.random.default_rng([options.seed, self.explorer.steps, len(self._tests)])
        seeds = [new_seed(rng) for _ in range(count)]
        rollouts: list[Rollout] = []
        with ExitStack() as stack:
            envs = [stack.enter_context(self.problem.source.make()) for _ in seeds[:NUM_ENVS]]
            recorded = [RolloutRecorder(env, rollouts) for env in envs]
            wrapped = [TaskAwareObservation(env, encoder, binned=True) for env in recorded]
            self._tests.append(evaluate(wrapped, policy.greedy, 0, seeds))
        return rollouts
