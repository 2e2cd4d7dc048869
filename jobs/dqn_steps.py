"""`train --policy dqn`: the encoder, then RLlib's DQN on it."""

from functools import partial
from typing import Any

import numpy as np

from ..distributed.panel import Panel
from ..progress import report_progress
from ..storage.agent_files import write_policy
from ..storage.run_folder import RunFolder
from .agent_steps import Encoding, hold_out
from .figures import played_figures
from .problem import Problem
from .survey_steps import encode_by_survey, surveying


def encode_and_learn(
    problem: Problem[Any], run: RunFolder, panel: Panel, optimum: float | None
) -> tuple[Encoding, dict[str, Any]]:
    from ..algorithms.control.surveying import tour

    settings = problem.settings
    with surveying(problem, panel, brief=True) as survey:
        encoding = encode_by_survey(problem, run, panel, survey, partial(hold_out, problem, panel))
        panel.dismiss(but=problem.payer)
        # The other experts' tasks do not bear on this reward, and would only multiply the states.
        whole, block = encoding.encoder, problem.paying_block(encoding.encoder)
        encoder = whole if block is None else whole.only(block)
        routes = tour(survey, encoder)

    from ..distributed.policy_learning import PolicyLearning

    def on_evaluation(steps: int, mean: float) -> None:
        run.log({"stage": "policy", "steps": steps, "return": mean})
        report_progress("DQN steps", steps, settings.dqn.max_steps, f"return {mean:.4g}")

    has_codes = settings.dqn.counterfactuals and all(one.snaps for one in encoder.blocks)
    learned = PolicyLearning(
        partial(problem.view, encoder),
        settings.dqn,
        settings.seed,
        settle=problem.settling(panel.pay),
        task_columns=encoder.dimension if has_codes else 0,
        tour=routes,
    ).run(on_evaluation)
    policy = learned.policy
    assert policy is not None
    if block is not None:
        seen = whole.inputs.observation.features.size
        columns = np.r_[:seen, seen + np.r_[whole.slices[block][1]]]
        policy = policy.among(columns, seen + whole.dimension)
    write_policy(run.path, policy)
    if not learned.improved:
        encoding.warn(
            "DQN did no better than before its training. It may have found no reward: "
            "check the rewards, or raise dqn.max_steps."
        )
    return encoding, played_figures(learned.test, optimum) | {
        "policy_steps": learned.steps,
        "survey_steps": survey.steps,
        "improved": learned.improved,
        "counterfactuals": learned.used_counterfactuals,
    }
