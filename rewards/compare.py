"""`wayfold compare`: the paper's figure 2, on any environment."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, Literal, SupportsFloat

import gymnasium as gym
import numpy as np

from ..algorithms.control.evaluation import TrainingOutcome
from ..algorithms.encoder.codes import extend_codes
from ..algorithms.encoder.encoder import Encoder
from ..core.errors import WayfoldError
from ..core.options import command
from ..core.progress import log, report_progress, report_result
from ..distributed.cluster import Cluster
from ..distributed.runtime import ray_for_job
from ..envs.factory import EnvSource
from ..envs.wrappers import TaskAwareObservation
from ..experts.expert import MAX_TASKS
from ..storage.agents import write_policy
from ..storage.run import RunFolder, RunResult
from ..storage.run_folder import new_run
from .encoding import ENCODING, encode, finish, start_experts
from .options import CompareOptions
from .problem import Problem, refuse_changed_code, resolve_problem
from .results import encoder_summary, policy_figures, policy_summary

# What each arm of the paper's figure 2 lets a policy see.

ArmName = Literal["state", "embedding", "true_task", "recurrent"]
ARM_LABELS: dict[ArmName, str] = {
    "state": "State only",
    "embedding": "State and embedding",
    "true_task": "State and true task",
    "recurrent": "Recurrent, with past rewards",
}


class TrueTasks:
    """Numbers and codes for the values of `info["task"]`, in the order that they turn up.

    The codes have the embedding's size and form, so the two arms differ only in what they know.
    """

    def __init__(self, dimension: int) -> None:
        self.codes = np.zeros((1, dimension), dtype=np.float32)
        self._numbers: dict[Any, int] = {}
        self._rng = np.random.default_rng(0)

    def number(self, info: dict[str, Any]) -> int:
        if "task" not in info or len(self._numbers) > MAX_TASKS:
            raise WayfoldError(
                f'info["task"] must be there at every step, with at most {MAX_TASKS:,} values. '
                "Mend the environment, or leave it out to skip the true-task arm."
            )
        task = info["task"]
        key = (
            task
            if isinstance(task, int | float | np.generic | str | tuple | frozenset)
            else repr(task)
        )
        number = self._numbers.setdefault(key, len(self._numbers) + 1)
        self.codes = extend_codes(self.codes, number + 1, self._rng)
        return number


class Arm(gym.Wrapper[np.ndarray, Any, np.ndarray, Any]):
    """The binned observation, then the arm's own extra in the embedding's place.

    `task` guides exploration and replay, so it tells no more than the arm sees. A `scored` arm
    only counts switches with it, and there it is the encoder's task.
    """

    def __init__(
        self,
        source: EnvSource,
        encoder: Encoder,
        name: ArmName,
        true_tasks: TrueTasks,
        scored: bool,
    ) -> None:
        self._aware = TaskAwareObservation(source.make(), encoder, binned=True)
        super().__init__(self._aware)
        self._name, self._true_tasks, self._scored = name, true_tasks, scored
        self._dimension = encoder.dimension
        self.task = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        row, info = self.env.reset(seed=seed, options=options)
        return self._show(row, 0.0, info), info

    def step(self, action: Any) -> tuple[np.ndarray, SupportsFloat, bool, bool, dict[str, Any]]:
        row, reward, terminated, truncated, info = self.env.step(action)
        return self._show(row, float(reward), info), reward, terminated, truncated, info

    def _show(self, row: np.ndarray, reward: float, info: dict[str, Any]) -> np.ndarray:
        extra = row[-self._dimension :]
        if self._name == "true_task":
            self.task = self._true_tasks.number(info)
            extra[:] = self._true_tasks.codes[self.task]
        elif self._name == "recurrent":
            extra[:] = np.sign(reward) * np.log1p(abs(reward))
        elif self._name == "state":
            extra[:] = 0
        if self._name == "embedding" or self._scored:
            self.task = self._aware.task
        return row


def reports_true_task(source: EnvSource) -> bool:
    with source.make() as env:
        return "task" in env.reset(seed=0)[1]


@command(CompareOptions)
def compare(options: CompareOptions) -> RunResult:
    """Train DQN on the state alone, with the embedding, with the true task, and with an LSTM.

    The arguments are those of `train`, but `reward_of` is refused. The run loads as the
    embedding arm's first seed.
    """
    problem = resolve_problem(options)
    if problem.payer:
        raise WayfoldError(
            "The recurrent arm reads each reward as it acts, and an expert pays only afterwards. "
            "Leave out `reward_of=`, and compare on the environment's own reward."
        )
    problem.require_discrete_actions()
    optimum = problem.optimum()
    names, notes = list(ARM_LABELS), []
    if not reports_true_task(problem.source):
        names.remove("true_task")
        notes.append('The true-task arm is skipped: the environment gives no info["task"].')
        log.info("%s", notes[-1])
    with new_run("compare", options) as run:
        with ray_for_job(options) as cluster:
            refuse_changed_code(problem, run, cluster)
            if finished := run.begin(problem.data, RunResult):
                return _reported(finished)
            with start_experts(problem, run, cluster) as panel:
                encoding = run.checkpointer.load_or_compute(
                    ENCODING, lambda: encode(problem, run, panel)
                )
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
        return _reported(finish(run, encoding, figures))


def summary(figures: Mapping[str, Any]) -> list[str]:
    arms = figures["arms"].values()
    played = [policy_summary(arm["label"], arm, figures["optimum"]) for arm in arms]
    return [encoder_summary(figures), *played]


def _train_arms(
    problem: Problem[CompareOptions],
    encoder: Encoder,
    names: list[ArmName],
    run: RunFolder,
    cluster: Cluster,
) -> dict[ArmName, list[TrainingOutcome]]:
    from ..distributed.policy_training import PolicyTraining, train_in_parallel

    settings = problem.settings

    def learning(name: ArmName, seed: int) -> PolicyTraining:
        arm = partial(Arm, problem.source, encoder, name, TrueTasks(encoder.dimension))
        return PolicyTraining(
            partial(arm, scored=False),
            settings.dqn,
            seed,
            recurrent=name == "recurrent",
            make_evaluation_env=partial(arm, scored=True),
        )

    def on_pilot_evaluation(steps: int, mean: float) -> None:
        report_progress("Finding the budget", steps, settings.dqn.max_steps, f"return {mean:.4g}")

    # The pilot has a seed of its own, or its arm would get a budget that is known to suffice.
    *seeds, pilot = range(settings.seed, settings.seed + settings.compare.seeds + 1)
    budget = settings.compare.steps or run.checkpointer.load_or_compute(
        "budget",
        lambda: learning("embedding", pilot).run(on_pilot_evaluation, run.checkpointer).steps,
    )
    trainings = list(product(seeds, names))
    arms: dict[ArmName, list[TrainingOutcome]] = {name: [] for name in names}
    logged = {(row["seed"], row["arm"]) for row in run.logged("policy")}

    def on_result(number: int, learned: TrainingOutcome) -> None:
        seed, name = trainings[number]
        arms[name].append(learned)
        for steps, mean in learned.curve if (seed, name) not in logged else ():
            run.log({"stage": "policy", "arm": name, "seed": seed, "steps": steps, "return": mean})
        detail = f"{ARM_LABELS[name]}: return {learned.test.mean:.4g}"
        report_progress("Trainings", number + 1, len(trainings), detail)

    learnings = [replace(learning(name, seed), budget=budget) for seed, name in trainings]
    train_in_parallel(learnings, on_result, cluster, run.checkpointer)
    return arms


def _arm_figures(
    name: ArmName, runs: list[TrainingOutcome], optimum: float | None
) -> dict[str, Any]:
    """Medians over the seeds."""
    returns = [learned.test.mean for learned in runs]
    switches = np.median([learned.test.switches.mean() for learned in runs])
    return {
        "label": ARM_LABELS[name],
        **policy_figures(float(np.median(returns)), float(switches), optimum),
        "returns": returns,
        "untrained_return": float(np.median([learned.curve[0][1] for learned in runs])),
    }


def _reported(result: RunResult) -> RunResult:
    for line in [*summary(result.to_dict()), f"Report: {result.report.resolve()}"]:
        report_result(line)
    return result
