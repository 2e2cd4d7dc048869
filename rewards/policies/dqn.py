"""`train `policy='dqn'``: the encoder, then RLlib's DQN on it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ...algorithms.control.archive import ActionSequence
from ...algorithms.control.options import DqnOptions
from ...algorithms.encoder.encoder import Encoder
from ...core.progress import report_progress
from ...distributed.expert_pool import ExpertPool
from ...storage.agents import write_policy
from ...storage.run import RunFolder
from ..encoding import ENCODER_ALONE, ENCODING, Encoding, encode_by_survey, hold_out, surveying
from ..problem import Problem
from ..results import played_figures

if TYPE_CHECKING:
    from ...distributed.policy_training import PolicyTraining


def encode_and_learn(
    problem: Problem[Any],
    run: RunFolder,
    panel: ExpertPool,
    optimum: float | None,
    found: Encoding | None = None,
) -> tuple[Encoding, dict[str, Any]]:
    """With an encoding that was `found` in another way, only the policy is learned."""
    from ...algorithms.control.task_exploration import covering_sequences

    def encode_and_tour() -> tuple[Encoding, list[ActionSequence], int]:
        with surveying(problem, panel, brief=True) as survey:
            held_back = partial(hold_out, problem, panel)
            encoding = found or run.checkpointer.load_or_compute(
                ENCODER_ALONE, lambda: encode_by_survey(problem, run, panel, survey, held_back)
            )
            return (
                encoding,
                covering_sequences(survey, problem.paid_part(encoding.encoder)),
                survey.steps,
            )

    encoding, routes, surveyed = run.checkpointer.load_or_compute(ENCODING, encode_and_tour)
    panel.dismiss(but=problem.payer)
    figures = learn_policy(problem, run, panel, encoding, routes, optimum)
    return encoding, figures | {"survey_steps": surveyed}


def learn_policy(
    problem: Problem[Any],
    run: RunFolder,
    panel: ExpertPool,
    encoding: Encoding,
    routes: Sequence[ActionSequence],
    optimum: float | None,
) -> dict[str, Any]:
    settings, whole = problem.settings, encoding.encoder
    block = problem.paying_block(whole)

    def on_evaluation(steps: int, mean: float) -> None:
        run.log({"stage": "policy", "steps": steps, "return": mean})
        report_progress("DQN steps", steps, settings.dqn.max_steps, f"return {mean:.4g}")

    learning = replace(
        policy_learning(problem, problem.paid_part(whole), settings.dqn),
        fetch_rewards=problem.settling(panel.pay),
        warm_start=routes,
    )
    learned = learning.run(on_evaluation, run.checkpointer)
    policy = learned.policy
    assert policy is not None
    if block is not None:
        seen = whole.inputs.observation.size
        columns = np.r_[:seen, seen + np.r_[whole.block_columns[block]]]
        policy = policy.widened(columns, seen + whole.dimension)
    write_policy(run.path, policy)
    if not learned.improved:
        encoding.warn(
            "DQN did no better than before its training. It may have found no reward: "
            "check the rewards, or raise dqn.max_steps."
        )
    return played_figures(learned.test, optimum) | {
        "policy_steps": learned.steps,
        "improved": learned.improved,
        "counterfactuals": learned.used_counterfactuals,
    }


def policy_learning(
    problem: Problem[Any], encoder: Encoder, settings: DqnOptions
) -> "PolicyTraining":
    from ...distributed.policy_training import PolicyTraining

    has_codes = settings.counterfactuals and all(one.snaps for one in encoder.blocks)
    columns = encoder.dimension if has_codes else 0
    view = partial(problem.view, encoder)
    return PolicyTraining(view, settings, problem.settings.seed, task_columns=columns)
