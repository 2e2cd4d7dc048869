"""`train --policy plan`: the encoder and a plan, both from one survey of the environment."""

from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

from ..algorithms.control.evaluation import evaluate
from ..algorithms.control.explorer import ENVS
from ..algorithms.control.routes import new_seed
from ..algorithms.experts.batch import SimilarityBatch
from ..algorithms.experts.episode import Walk
from ..algorithms.experts.reward import Claim
from ..distributed.panel import Panel
from ..storage.agent_files import write_plan
from ..storage.run_folder import RunFolder
from ..storage.walk_files import write_walks
from .agent_steps import Encoding
from .figures import played_figures
from .problem import Problem
from .survey_steps import encode_by_survey, surveying, world_name


def encode_and_plan(
    problem: Problem[Any],
    run: RunFolder,
    panel: Panel,
    optimum: float | None,
    found: Encoding | None = None,
) -> tuple[Encoding, dict[str, Any]]:
    """With an encoding that was `found` in another way, only the plan is made."""
    from ..algorithms.control.surveying import plan

    settings = problem.settings

    def pay(walks: Sequence[Walk]) -> list[np.ndarray]:
        if problem.payer is None:
            return [np.array(walk.rewards) for walk in walks]
        claims = [Claim(walk.episode.observations, walk.episode.actions, 0) for walk in walks]
        return panel.pay(problem.payer, claims)

    def hold_out() -> dict[str, SimilarityBatch]:
        walks = survey.random_walks(settings.plan.held_out_steps) if panel.seats else []
        return panel.judge(walks, adding=False)

    with surveying(problem, panel, brief=False) as survey:
        encoding = found or encode_by_survey(problem, run, panel, survey, hold_out)
        encoder = encoding.encoder
        policy = plan(survey, encoder, problem.paying_block(encoder), pay, settings.plan.gamma)
    write_plan(run.path, policy)
    write_walks(run.path, survey.walks, problem.layouts, world_name(problem))
    if survey.is_cut_short:
        encoding.warn(
            "The survey ran out of steps with moves left to try, so the plan may miss a better "
            "way. Raise plan.max_steps, or use --policy dqn."
        )

    episodes = 1 if survey.always_repeats else settings.plan.test_episodes
    rng = np.random.default_rng([settings.seed, survey.steps])
    seeds = [new_seed(rng) for _ in range(episodes)]
    with ExitStack() as stack:
        views = [stack.enter_context(closing(problem.view(encoder))) for _ in seeds[:ENVS]]
        test = evaluate(views, policy.greedy, 0, seeds, problem.settling(panel.pay))
    run.log({"stage": "plan", "steps": survey.steps, "return": test.mean})
    return encoding, played_figures(test, optimum) | {
        "policy_steps": survey.steps,
        "recalled_steps": survey.recalled_steps,
    }
