"""`wayfold train`: an encoder from the experts, then a policy on it."""

from collections.abc import Mapping
from os import PathLike
from typing import Any, Literal

from ..algorithms.control.options import PlanOptions
from ..core.options import Config
from ..distributed.cluster import Cluster
from ..distributed.launch import launched
from ..envs.factory import EnvFactory
from ..storage.run import RunFolder, RunResult
from ..storage.run_folder import config_to_resume, new_run
from .encoding import ENCODING, SLOW_IMPORTS, Encoding, encode_alone, finish, start_experts
from .policies.dqn import encode_and_learn
from .policies.plan import encode_and_plan
from .problem import (
    Experts,
    OneExpert,
    Problem,
    ProblemOptions,
    refuse_changed_code,
    resolve_problem,
)
from .results import encoder_summary, policy_summary


class TrainOptions(ProblemOptions):
    policy: Literal["dqn", "plan", "none"] = "dqn"
    """`plan` needs discrete observations. With `none`, the run holds only the encoder."""
    plan: PlanOptions = PlanOptions()


def train(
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
) -> RunResult:
    """Learn an encoder (or reuse that of the run `encoder`), then a policy, into the folder `out`.

    `env` is a Gymnasium id, a `module:factory` or a function that makes an environment. `expert`
    is one or several of `Expert`, `module:name` and a folder that `judge` wrote. With `reward_of`,
    the policy earns that expert's reward. `config` is a TOML file or a dict, and the other
    arguments win over it. `resume` goes on with an unfinished job in `out`. `wayfold.load` opens
    the result. Bad input raises `WayfoldError`.
    """
    flags = {"trainer": trainer, "policy": policy, "seed": seed}
    config = config_to_resume(out, config, resume=resume)
    problem = resolve_problem(TrainOptions, config, env, expert, encoder, flags, reward_of)
    kind = problem.settings.policy
    if kind != "none":
        problem.require_discrete_actions()
    optimum = problem.optimum()
    with new_run(out, "train", problem.settings, overwrite=overwrite, resume=resume) as run:
        with launched(address, problem.settings.cluster, run, SLOW_IMPORTS) as cluster:
            refuse_changed_code(problem, run, cluster)
            if finished := run.begin(problem.data):
                return finished
            encoding, played = _train(problem, run, cluster, optimum)
        chosen = {"policy": kind, "reward_of": problem.payer, "optimum": optimum}
        return finish(run, encoding, encoding.figures | chosen | played)


def _train(
    problem: Problem[TrainOptions], run: RunFolder, cluster: Cluster, optimum: float | None
) -> tuple[Encoding, dict[str, Any]]:
    with start_experts(problem, run, cluster) as panel:
        match problem.settings.policy:
            case "dqn":
                return encode_and_learn(problem, run, panel, optimum)
            case "plan":
                return run.memo.once(
                    ENCODING, lambda: encode_and_plan(problem, run, panel, optimum)
                )
        return run.memo.once(ENCODING, lambda: encode_alone(problem, run, panel)), {}


def summary(figures: Mapping[str, Any]) -> list[str]:
    label = "Plan" if figures["policy"] == "plan" else "DQN"
    played = [policy_summary(label, figures, figures["optimum"])] if "return" in figures else []
    return [encoder_summary(figures), *played]
