"""`train `policy='plan'``: the encoder and a plan, both from one survey of the environment."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import numpy as np

from ...algorithms.batches import SimilarityBatch
from ...algorithms.control.archive import new_seed
from ...algorithms.control.evaluation import Evaluation, evaluate
from ...algorithms.control.exploration import NUM_ENVS
from ...algorithms.control.policies import TablePolicy
from ...algorithms.episodes import Rollout
from ...distributed.expert_pool import ExpertPool
from ...envs.wrappers import RolloutRecorder, TaskAwareObservation
from ...experts.reward import RewardQuery
from ...storage.agents import write_policy
from ...storage.rollouts import write_rollouts
from ...storage.run import RunFolder
from ..encoding import ENCODER_ALONE, Encoding, encode_by_survey, surveying, world_name
from ..problem import Problem
from ..results import played_figures


def encode_and_plan(
    problem: Problem[Any],
    run: RunFolder,
    panel: ExpertPool,
    optimum: float | None,
    found: Encoding | None = None,
) -> tuple[Encoding, dict[str, Any]]:
    """With an encoding that was `found` in another way, only the plan is made."""
    from ...algorithms.control.planning import make_plan

    settings = problem.settings

    def pay(walks: Sequence[Rollout]) -> list[np.ndarray]:
        if problem.payer is None:
            return [np.array(walk.rewards) for walk in walks]
        claims = [RewardQuery(walk.episode.observations, walk.episode.actions, 0) for walk in walks]
        return panel.pay(problem.payer, claims)

    def hold_out() -> dict[str, SimilarityBatch]:
        walks = survey.random_rollouts(settings.plan.held_out_steps) if panel.seats else []
        # A walk on a surveyed seed would repeat that walk's luck, and so mislead the plan's check.
        surveyed = {walk.seed for walk in survey.rollouts}
        others.extend(walk for walk in walks if walk.seed not in surveyed)
        return panel.judge(walks, adding=False)

    def play(policy: TablePolicy) -> list[Rollout]:
        episodes = 1 if survey.is_deterministic else settings.plan.test_episodes
        rng = np.random.default_rng([settings.seed, survey.steps, len(tests)])
        seeds = [new_seed(rng) for _ in range(episodes)]
        walks: list[Rollout] = []
        with ExitStack() as stack:
            envs = [stack.enter_context(problem.source.make()) for _ in seeds[:NUM_ENVS]]
            views = [
                TaskAwareObservation(RolloutRecorder(env, walks), encoder, binned=True)
                for env in envs
            ]
            tests.append(evaluate(views, policy.greedy, 0, seeds))
        return walks

    others: list[Rollout] = []
    tests: list[Evaluation] = []
    with surveying(problem, panel, brief=False) as survey:
        encoding = found or run.checkpointer.load_or_compute(
            ENCODER_ALONE, lambda: encode_by_survey(problem, run, panel, survey, hold_out)
        )
        encoder = encoding.encoder
        block = problem.paying_block(encoder)
        policy, earned = make_plan(survey, encoder, block, pay, settings.plan.gamma, play, others)
    write_policy(run.path, policy)
    world = world_name(problem), problem.source.fingerprint
    write_rollouts(run.path, survey.rollouts, problem.layouts, *world)
    if survey.is_out_of_steps:
        encoding.warn(
            "The survey ran out of steps with moves left to try, so the plan may miss a better "
            "way. Raise plan.max_steps, or use `policy='dqn'`."
        )

    test = replace(tests[-1], returns=np.array([rewards.sum() for rewards in earned]))
    run.log({"stage": "plan", "steps": survey.steps, "return": test.mean})
    return encoding, played_figures(test, optimum) | {
        "policy_steps": survey.steps,
        "recalled_steps": survey.reused_steps,
    }
