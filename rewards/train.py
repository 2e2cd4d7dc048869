"""`wayfold train`: an encoder from the experts, then a policy on it."""

from collections.abc import Mapping
from typing import Any

from ..core.options import command
from ..core.progress import report_result
from ..distributed.cluster import Cluster
from ..distributed.runtime import ray_for_job
from ..storage.run import RunFolder, RunResult
from ..storage.run_folder import new_run
from .encoding import ENCODING, SLOW_IMPORTS, Encoding, encode_alone, finish, start_experts
from .options import TrainOptions
from .policies.dqn import encode_and_learn
from .policies.plan import encode_and_plan
from .problem import Problem, refuse_changed_code, resolve_problem
from .results import encoder_summary, policy_summary


@command(TrainOptions)
def train(options: TrainOptions) -> RunResult:
    """Learn an encoder (or reuse that of the run `encoder`), then a policy, into the folder `out`.

    `env` is a Gymnasium id, a `module:factory` or a function that makes an environment. `expert`
    is one or several of `Expert`, `module:name` and a folder that `judge` wrote. With `reward_of`,
    the policy earns that expert's reward. `config` is a TOML file or a dict, and the other
    arguments win over it. `resume` goes on with an unfinished job in `out`. `wayfold.load` opens
    the result. Bad input raises `WayfoldError`.
    """
    problem = resolve_problem(options)
    kind = problem.settings.policy
    if kind != "none":
        problem.require_discrete_actions()
    optimum = problem.optimum()
    with new_run("train", options) as run:
        with ray_for_job(options, SLOW_IMPORTS) as cluster:
            refuse_changed_code(problem, run, cluster)
            if finished := run.begin(problem.data, RunResult):
                return _reported(finished)
            encoding, played = _train(problem, run, cluster, optimum)
        chosen = {"policy": kind, "reward_of": problem.payer, "optimum": optimum}
        return _reported(finish(run, encoding, encoding.figures | chosen | played))


def _train(
    problem: Problem[TrainOptions], run: RunFolder, cluster: Cluster, optimum: float | None
) -> tuple[Encoding, dict[str, Any]]:
    with start_experts(problem, run, cluster) as panel:
        match problem.settings.policy:
            case "dqn":
                return encode_and_learn(problem, run, panel, optimum)
            case "plan":
                return run.checkpointer.load_or_compute(
                    ENCODING, lambda: encode_and_plan(problem, run, panel, optimum)
                )
        return run.checkpointer.load_or_compute(
            ENCODING, lambda: encode_alone(problem, run, panel)
        ), {}


def summary(figures: Mapping[str, Any]) -> list[str]:
    label = "Plan" if figures["policy"] == "plan" else "DQN"
    played = [policy_summary(label, figures, figures["optimum"])] if "return" in figures else []
    return [encoder_summary(figures), *played]


def _reported(result: RunResult) -> RunResult:
    for line in [*summary(result.to_dict()), f"Report: {result.report.resolve()}"]:
        report_result(line)
    return result
