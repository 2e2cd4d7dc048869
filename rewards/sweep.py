"""`wayfold sweep`: many encoders from the same batches, of which the run keeps the best."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..core.errors import WayfoldError
from ..core.options import command
from ..core.progress import report_result
from ..distributed.cluster import Cluster
from ..distributed.runtime import ray_for_job
from ..storage.run import RunFolder, RunResult
from ..storage.run_folder import new_run
from .encoding import ENCODING, Encoding, assess, finish, start_experts
from .options import SweepOptions
from .policies.dqn import encode_and_learn, learn_policy
from .policies.plan import encode_and_plan
from .problem import Problem, refuse_changed_code, resolve_problem
from .train import summary as train_summary

BATCHES = "batches"


@command(SweepOptions)
def sweep(options: SweepOptions) -> RunResult:
    """Try each point of `config["sweep"]["space"]` with Tune, stopping the laggards early.

    The arguments are those of `train`, but `trainer` defaults to `triplet` and `policy` to `none`.
    The run loads as its best trial, and `run["trials"]` lists them all.
    """
    problem = resolve_problem(options)
    points = problem.settings.points()
    _check(problem)
    optimum = problem.optimum()
    with new_run("sweep", options) as run:
        with ray_for_job(options) as cluster:
            refuse_changed_code(problem, run, cluster)
            if finished := run.begin(problem.data, RunResult):
                return _reported(finished)
            encoding, figures = _sweep(problem, points, run, cluster, optimum)
        chosen = {"policy": problem.settings.policy, "reward_of": problem.payer, "optimum": optimum}
        return _reported(finish(run, encoding, encoding.figures | chosen | figures))


def summary(figures: Mapping[str, Any]) -> list[str]:
    best = ", ".join(f"{name} = {value}" for name, value in figures["best"].items())
    return [f"Best of {len(figures['trials'])} trials: {best}", *train_summary(figures)]


def _check(problem: Problem[SweepOptions]) -> None:
    settings = problem.settings
    if not problem.learns:
        raise WayfoldError("With `encoder=` and no `expert=`, there is nothing to learn. Name one.")
    if settings.sweep.score == "return" and (problem.payer or settings.policy != "dqn"):
        raise WayfoldError(
            "Scoring by return trains DQN on the environment's own reward. Leave out `reward_of=` "
            "and `policy=`, or score by agreement."
        )
    if settings.policy != "none":
        problem.require_discrete_actions()


def _sweep(
    problem: Problem[SweepOptions],
    points: list[dict[str, Any]],
    run: RunFolder,
    cluster: Cluster,
    optimum: float | None,
) -> tuple[Encoding, dict[str, Any]]:
    from ..distributed.tune import require_room
    from .sweep_steps import gather_batches, search

    settings = problem.settings
    require_room(settings.sweep.cpus, cluster)
    with start_experts(problem, run, cluster, until=BATCHES) as panel:
        batches = run.checkpointer.load_or_compute(BATCHES, lambda: gather_batches(problem, panel))
        panel.dismiss(but=problem.payer)
        best, figures = search(problem, points, batches, run, cluster)
        problem = replace(problem, settings=settings.at(figures["best"]))

        def assess_best() -> Encoding:
            for row in best.metrics:
                run.log({"stage": "encoder", **row})
            seen = [batch for _, batch in batches.training]
            return assess(problem, run, best.encoder, seen, batches.held_out)

        found, played = run.checkpointer.load_or_compute("best", assess_best), dict[str, Any]()
        if settings.sweep.score == "return":  # The trial's own training, once more.
            played = learn_policy(problem, run, panel, found, (), optimum)
        elif settings.policy == "dqn":
            found, played = encode_and_learn(problem, run, panel, optimum, found)
        elif settings.policy == "plan":
            found, played = run.checkpointer.load_or_compute(
                ENCODING, lambda: encode_and_plan(problem, run, panel, optimum, found)
            )
    return found, figures | played


def _reported(result: RunResult) -> RunResult:
    for line in [*summary(result.to_dict()), f"Report: {result.report.resolve()}"]:
        report_result(line)
    return result
