"""`wayfold train`: an encoder from the experts, then a policy on it."""

from collections.abc import Mapping
from os import PathLike
from typing import Any, Literal

from ..algorithms.encoder.encoder import Encoder
from ..distributed.runtime import ray_running
from ..envs.source import EnvFactory
from ..envs.wrapper import TaskAwareObservation
from ..progress import log, report_progress
from ..settings import Config
from ..storage.agent_files import write_policy
from ..storage.run_folder import FinishedRun, RunFolder, new_run
from .agent_steps import encode, finish
from .figures import encoder_summary, policy_figures, policy_summary
from .problem import Experts, Problem, ProblemSettings, pose


class TrainSettings(ProblemSettings):
    policy: Literal["dqn", "none"] = "dqn"
    """With `none`, the run holds only the encoder."""


def train(
    env: str | EnvFactory | None = None,
    expert: Experts | None = None,
    *,
    out: str | PathLike[str],
    trainer: str | None = None,
    encoder: str | PathLike[str] | None = None,
    policy: str | None = None,
    seed: int | None = None,
    config: Config = None,
    address: str | None = None,
    overwrite: bool = False,
) -> FinishedRun:
    """Learn an encoder (or reuse that of the run `encoder`), then a policy, into the folder `out`.

    `env` is a Gymnasium id, a `module:factory` or a function that makes an environment. `expert`
    is one or several of `Expert` and `module:name`. `config` is a TOML file or a dict, and the
    other arguments win over it. `wayfold.load` opens the result. Bad input raises `WayfoldError`.
    """
    flags = {"trainer": trainer, "policy": policy, "seed": seed}
    problem = pose(TrainSettings, config, env, expert, encoder, flags)
    wants_policy = problem.settings.policy == "dqn"
    if wants_policy:
        problem.require_discrete_actions()
    optimum = problem.optimum()
    with new_run(out, "train", problem.settings, overwrite=overwrite) as run, ray_running(address):
        encoding = encode(problem, run)
        figures = {**encoding.figures, "policy": problem.settings.policy, "optimum": optimum}
        if wants_policy:
            figures |= _learn_policy(problem, encoding.encoder, optimum, run)
            if not figures["improved"]:
                figures["warnings"].append(
                    "DQN did no better than before its training. It may have found no reward: "
                    "check the environment's rewards, or raise dqn.max_steps."
                )
                log.warning("%s", figures["warnings"][-1])
        return finish(run, encoding, figures)


def summary(figures: Mapping[str, Any]) -> list[str]:
    played = [policy_summary("DQN", figures, figures["optimum"])] if "return" in figures else []
    return [encoder_summary(figures), *played]


def _learn_policy(
    problem: Problem[TrainSettings], encoder: Encoder, optimum: float | None, run: RunFolder
) -> dict[str, Any]:
    from ..distributed.policy_learning import PolicyLearning

    settings = problem.settings

    def on_evaluation(steps: int, mean: float) -> None:
        run.log({"stage": "policy", "steps": steps, "return": mean})
        report_progress("DQN steps", steps, settings.dqn.max_steps, f"return {mean:.4g}")

    learned = PolicyLearning(
        lambda: TaskAwareObservation(problem.source.make(), encoder, binned=True),
        settings.dqn,
        settings.seed,
    ).run(on_evaluation)
    assert learned.policy is not None
    write_policy(run.path, learned.policy)
    test = learned.test
    return policy_figures(test.mean, float(test.switches.mean()), optimum) | {
        "return_standard_error": test.standard_error,
        "test_episodes": len(test.returns),
        "policy_steps": learned.steps,
        "improved": learned.improved,
    }
