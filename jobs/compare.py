"""`wayfold compare`: the paper's figure 2, on any environment."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from os import PathLike
from typing import Any, Literal

import numpy as np
from pydantic import Field

from ..algorithms.control.evaluation import Learned
from ..algorithms.encoder.encoder import Encoder
from ..distributed.cluster import Cluster
from ..envs.arms import ARM_LABELS, Arm, ArmName, TrueTasks, reports_true_task
from ..envs.source import EnvFactory
from ..errors import WayfoldError
from ..progress import log, report_progress
from ..settings import Config, Settings
from ..storage.agent_files import write_policy
from ..storage.run_folder import FinishedRun, RunFolder, config_to_resume, new_run
from .agent_steps import ENCODING, convene, encode, finish
from .code_changes import refuse_changed_code
from .experts import Experts, OneExpert
from .figures import encoder_summary, policy_figures, policy_summary
from .launch import launched
from .problem import Problem, ProblemSettings, pose


class ArmSettings(Settings):
    seeds: int = Field(default=5, ge=1, le=100)
    """Trainings of each arm. They share one encoder."""
    steps: int | None = Field(default=None, ge=1, le=100_000_000)
    """Every training's budget. Unset, the steps that `train` takes on this environment."""


class CompareSettings(ProblemSettings):
    policy: Literal["dqn"] = "dqn"
    """What every arm trains."""
    compare: ArmSettings = ArmSettings()


def compare(
    env: str | EnvFactory | None = None,
    expert: Experts | None = None,
    *,
    out: str | PathLike[str],
    trainer: str | None = None,
    encoder: str | PathLike[str] | None = None,
    reward_of: OneExpert | None = None,
    policy: str | None = None,
    seed: int | None = None,
    config: Config = None,
    address: str | None = None,
    overwrite: bool = False,
    resume: bool = False,
) -> FinishedRun:
    """Train DQN on the state alone, with the embedding, with the true task, and with an LSTM.

    The arguments are those of `train`, but `reward_of` is refused. The run loads as the
    embedding arm's first seed.
    """
    flags = {"trainer": trainer, "policy": policy, "seed": seed}
    config = config_to_resume(out, config, resume=resume)
    problem = pose(CompareSettings, config, env, expert, encoder, flags, reward_of)
    if problem.payer:
        raise WayfoldError(
            "The recurrent arm reads each reward as it acts, and an expert pays only afterwards. "
            "Leave out --reward-of, and compare on the environment's own reward."
        )
    problem.require_discrete_actions()
    optimum = problem.optimum()
    names, notes = list(ARM_LABELS), []
    if not reports_true_task(problem.source):
        names.remove("true_task")
        notes.append('The true-task arm is skipped: the environment gives no info["task"].')
        log.info("%s", notes[-1])
    with new_run(out, "compare", problem.settings, overwrite=overwrite, resume=resume) as run:
        with launched(address, problem.settings.cluster, run) as cluster:
            refuse_changed_code(problem, run, cluster)
            if finished := run.begin(problem.data):
                return finished
            with convene(problem, run, cluster) as panel:
                encoding = run.memo.once(ENCODING, lambda: encode(problem, run, panel))
            arms = _train_arms(problem, encoding.encoder, names, run, cluster)
        first = arms["embedding"][0]
        assert first.policy is not None
        write_policy(run.path, first.policy)
        figures = encoding.figures | {
            "optimum": optimum,
            "policy_steps": first.steps,
            "test_episodes": len(first.test.returns),
            "arms": {name: _arm_figures(name, runs, optimum) for name, runs in arms.items()},
            "notes": notes,
        }
        return finish(run, encoding, figures)


def summary(figures: Mapping[str, Any]) -> list[str]:
    arms = figures["arms"].values()
    played = [policy_summary(arm["label"], arm, figures["optimum"]) for arm in arms]
    return [encoder_summary(figures), *played]


def _train_arms(
    problem: Problem[CompareSettings],
    encoder: Encoder,
    names: list[ArmName],
    run: RunFolder,
    cluster: Cluster,
) -> dict[ArmName, list[Learned]]:
    from ..distributed.policy_learning import PolicyLearning
    from ..distributed.side_by_side import learn_side_by_side

    settings = problem.settings

    def learning(name: ArmName, seed: int) -> PolicyLearning:
        arm = partial(Arm, problem.source, encoder, name, TrueTasks(encoder.dimension))
        return PolicyLearning(
            partial(arm, scored=False),
            settings.dqn,
            seed,
            recurrent=name == "recurrent",
            make_scored_view=partial(arm, scored=True),
        )

    def on_pilot_evaluation(steps: int, mean: float) -> None:
        report_progress("Finding the budget", steps, settings.dqn.max_steps, f"return {mean:.4g}")

    # The pilot has a seed of its own, or its arm would get a budget that is known to suffice.
    *seeds, pilot = range(settings.seed, settings.seed + settings.compare.seeds + 1)
    budget = settings.compare.steps or run.memo.once(
        "budget", lambda: learning("embedding", pilot).run(on_pilot_evaluation, run.memo).steps
    )
    trainings = list(product(seeds, names))
    arms: dict[ArmName, list[Learned]] = {name: [] for name in names}
    logged = {(row["seed"], row["arm"]) for row in run.logged("policy")}

    def on_result(number: int, learned: Learned) -> None:
        seed, name = trainings[number]
        arms[name].append(learned)
        for steps, mean in learned.curve if (seed, name) not in logged else ():
            run.log({"stage": "policy", "arm": name, "seed": seed, "steps": steps, "return": mean})
        detail = f"{ARM_LABELS[name]}: return {learned.test.mean:.4g}"
        report_progress("Trainings", number + 1, len(trainings), detail)

    learnings = [replace(learning(name, seed), budget=budget) for seed, name in trainings]
    learn_side_by_side(learnings, on_result, cluster, run.memo)
    return arms


def _arm_figures(name: ArmName, runs: list[Learned], optimum: float | None) -> dict[str, Any]:
    """Medians over the seeds."""
    returns = [learned.test.mean for learned in runs]
    switches = np.median([learned.test.switches.mean() for learned in runs])
    return {
        "label": ARM_LABELS[name],
        **policy_figures(float(np.median(returns)), float(switches), optimum),
        "returns": returns,
        "untrained_return": float(np.median([learned.curve[0][1] for learned in runs])),
    }
