"""The policy of `train --policy dqn`."""

from functools import partial
from typing import Any

import numpy as np

from ..algorithms.encoder.encoder import Encoder
from ..distributed.panel import Panel
from ..envs.ledger import Ledger, settle
from ..envs.wrapper import TaskAwareObservation
from ..progress import log, report_progress
from ..storage.agent_files import write_policy
from ..storage.run_folder import RunFolder
from .agent_steps import Encoding
from .figures import played_figures
from .problem import Problem


def learn_dqn(
    problem: Problem[Any], run: RunFolder, panel: Panel, encoding: Encoding, optimum: float | None
) -> dict[str, Any]:
    from ..distributed.policy_learning import PolicyLearning

    settings, whole = problem.settings, encoding.encoder
    # The other experts' tasks do not bear on this reward, and would only multiply the states.
    block = problem.paying_block(whole)
    encoder = whole if block is None else whole.only(block)
    has_codes = all(one.snaps for one in encoder.blocks) and settings.dqn.counterfactuals

    def on_evaluation(steps: int, mean: float) -> None:
        run.log({"stage": "policy", "steps": steps, "return": mean})
        report_progress("DQN steps", steps, settings.dqn.max_steps, f"return {mean:.4g}")

    learned = PolicyLearning(
        partial(view, problem, encoder),
        settings.dqn,
        settings.seed,
        settle=partial(settle, partial(panel.pay, problem.payer)) if problem.payer else None,
        task_columns=encoder.dimension if has_codes else 0,
    ).run(on_evaluation)
    policy = learned.policy
    assert policy is not None
    if block is not None:
        seen = whole.inputs.observation.features.size
        columns = np.r_[:seen, seen + np.r_[whole.slices[block][1]]]
        policy = policy.among(columns, seen + whole.dimension)
    write_policy(run.path, policy)
    if not learned.improved:
        encoding.figures["warnings"].append(
            "DQN did no better than before its training. It may have found no reward: "
            "check the rewards, or raise dqn.max_steps."
        )
        log.warning("%s", encoding.figures["warnings"][-1])
    return played_figures(learned.test, optimum) | {
        "policy_steps": learned.steps,
        "improved": learned.improved,
        "counterfactuals": learned.used_counterfactuals,
    }


def view(problem: Problem[Any], encoder: Encoder) -> TaskAwareObservation:
    """The environment as a policy sees it."""
    env = problem.source.make()
    return TaskAwareObservation(Ledger(env) if problem.payer else env, encoder, binned=True)
