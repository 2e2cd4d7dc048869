"""`compare`: what the embedding is worth to a policy, as in the paper's figure 2.

It learns one encoder, and then trains a policy several times on each arm. The arms differ only in
what the policy sees beside the observation, and all get the same budget of steps.
"""

from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, Literal, SupportsFloat

import gymnasium as gym
import numpy as np

from ..algorithms.batches import MAX_TASKS
from ..algorithms.control.evaluation import TrainingOutcome
from ..algorithms.encoder.codes import extend_codes
from ..algorithms.encoder.encoder import Encoder
from ..core.errors import WayfoldError
from ..core.options import command
from ..core.progress import log, report_progress
from ..distributed.cluster import Cluster
from ..distributed.runtime import ray_for_job
from ..envs.factory import EnvSource
from ..envs.wrappers import TaskAwareObservation
from ..storage.agents import write_policy
from ..storage.run import RunFolder
from ..storage.run_folder import new_run
from . import encoding
from .encoding import TrainedEncoder
from .options import CompareOptions
from .policies.network import algorithm_named, env_count
from .problem import Problem, resolve_problem
from .results import ArmScore, CompareResult, PolicyScore
from .startup import refuse_changed_code, start_experts, with_runners

Comparison = Problem[CompareOptions]
ArmName = Literal["state", "embedding", "true_task", "recurrent"]
ARM_LABELS: dict[ArmName, str] = {
    "state": "State only",
    "embedding": "State and embedding",
    "true_task": "State and true task",
    "recurrent": "Recurrent, with past rewards",
}


@command(CompareOptions)
def compare(options: CompareOptions) -> CompareResult:
    """Train a policy on the state alone, with the embedding, and with the true task.

    DQN also has an arm with an LSTM. The arguments are those of `train`, without `reward_of`.

    Returns
    -------
    CompareResult
        The encoder's metrics, and each arm's returns in `arms`. The run loads as the first seed of
        the embedding arm.

    Examples
    --------
    >>> config = {
    ...     "env_options": {"size": 3, "targets": [[0, 0], [2, 2]]},
    ...     "max_episode_steps": 16,
    ...     "learner": {"batch_steps": 200, "held_out_steps": 200, "max_rounds": 1},
    ...     "dqn": {"evaluation_episodes": 1, "test_episodes": 1},
    ...     "compare": {"seeds": 1, "steps": 64},  # A real comparison needs thousands of steps.
    ... }
    >>> result = wayfold.compare(expert="wayfold.envs.experts:numbering", config=config, out="run")
    >>> list(result.arms)
    ['state', 'embedding', 'true_task', 'recurrent']
    """
    problem = resolve_problem(options)
    if problem.reward_expert:
        raise WayfoldError(
            "The recurrent arm reads each reward as it acts, and an expert gives rewards only "
            "afterwards. Leave out `reward_of=`, and compare on the environment's own reward."
        )
    names = [name for name in ARM_LABELS if name != "recurrent" or problem.policy == "dqn"]
    notes = []
    with problem.source.make() as env:
        if "task" not in env.reset(seed=0)[1]:
            names.remove("true_task")
            notes.append('The true-task arm is skipped: the environment gives no info["task"].')
            log.info("%s", notes[-1])

    with new_run("compare", problem.options) as run:
        with ray_for_job(options) as cluster:
            refuse_changed_code(problem, run, cluster)
            if finished := run.begin(problem.input_identity, CompareResult):
                return finished.announce()
            with with_runners(problem, cluster) as problem:
                learn_encoder = partial(_learn_encoder, problem, run, cluster)
                trained = run.checkpointer.load_or_compute(encoding.ENCODER, learn_encoder)
                arms = _train_arms(problem, trained.encoder, names, run, cluster)

        from .report import agent_page

        first = arms["embedding"][0]
        assert first.policy is not None
        write_policy(run.path, first.policy)
        result = CompareResult(
            **dict(encoding.agent_result(problem, run, trained)),
            policy_steps=first.steps,
            test_episodes=len(first.test.returns),
            arms={name: _arm_score(name, arms[name], problem.optimum) for name in names},
            notes=notes,
        )
        return run.finish(result, agent_page(result, trained, run)).announce()


def _learn_encoder(problem: Comparison, run: RunFolder, cluster: Cluster) -> TrainedEncoder:
    """Reuse the encoder, or train it on sampled batches as the paper does."""
    with start_experts(problem, run, cluster, skip_after=encoding.ENCODER) as pool:
        if problem.reused and not problem.learns_encoder:
            held_out = encoding.sample_held_out(problem, pool)
            return encoding.store_and_evaluate(problem, run, problem.reused, [], held_out)
        learn_memory = partial(encoding.train_in_rounds, problem, run, pool)
        return encoding.learn_any_memory(problem, run, pool, learn_memory)


def _train_arms(
    problem: Comparison, encoder: Encoder, names: list[ArmName], run: RunFolder, cluster: Cluster
) -> dict[ArmName, list[TrainingOutcome]]:
    """Find the budget with a pilot training, then train each arm on each seed as a Ray task."""
    from ..distributed.dqn import RecurrentDqn
    from ..distributed.policy_training import PolicyTraining, train_in_parallel

    options, policy_options = problem.options, getattr(problem.options, problem.policy)

    def training(name: ArmName, seed: int) -> PolicyTraining:
        algorithm = RecurrentDqn if name == "recurrent" else algorithm_named(problem.policy)
        arm = partial(Arm, problem.source, encoder, name, TrueTasks(encoder.dimension))
        return PolicyTraining(
            algorithm,
            partial(arm, evaluating=False),
            policy_options,
            seed,
            make_evaluation_env=partial(arm, evaluating=True),
            env_count=env_count(problem.source),
        )

    def on_pilot_evaluation(steps: int, mean: float) -> None:
        report_progress("Finding the budget", steps, policy_options.max_steps, f"return {mean:.4g}")

    # The pilot has a seed of its own, or its arm would get a budget that is known to suffice.
    *seeds, pilot = range(options.seed, options.seed + options.compare.seeds + 1)
    budget = options.compare.steps or run.checkpointer.load_or_compute(
        "budget",
        lambda: training("embedding", pilot).run(on_pilot_evaluation, run.checkpointer).steps,
    )
    pairs = list(product(seeds, names))
    arms: dict[ArmName, list[TrainingOutcome]] = {name: [] for name in names}
    logged = {(row["seed"], row["arm"]) for row in run.logged("policy")}

    def on_outcome(number: int, outcome: TrainingOutcome) -> None:
        seed, name = pairs[number]
        arms[name].append(outcome)
        for steps, mean in outcome.curve if (seed, name) not in logged else ():
            run.log({"stage": "policy", "arm": name, "seed": seed, "steps": steps, "return": mean})
        detail = f"{ARM_LABELS[name]}: return {outcome.test.mean:.4g}"
        report_progress("Trainings", number + 1, len(pairs), detail)

    trainings = [replace(training(name, seed), budget=budget) for seed, name in pairs]
    train_in_parallel(trainings, on_outcome, cluster, run.checkpointer)
    return arms


def _arm_score(name: ArmName, outcomes: list[TrainingOutcome], optimum: float | None) -> ArmScore:
    returns = [outcome.test.mean for outcome in outcomes]
    switches = np.median([outcome.test.switches.mean() for outcome in outcomes])
    return ArmScore(
        **dict(PolicyScore.of(float(np.median(returns)), float(switches), optimum)),
        label=ARM_LABELS[name],
        returns=returns,
        untrained_return=float(np.median([outcome.curve[0][1] for outcome in outcomes])),
    )


class TrueTasks:
    """Gives each value of `info["task"]` a number and a code, in the order that they turn up.

    The codes have the embedding's size and form, so the two arms differ only in what they know.
    """

    def __init__(self, dimension: int) -> None:
        self.codes = np.zeros((1, dimension), dtype=np.float32)
        self._numbers: dict[Any, int] = {}
        self._rng = np.random.default_rng(0)

    def number(self, info: dict[str, Any]) -> int:
        """Return the task's row in `codes`."""
        if "task" not in info or len(self._numbers) > MAX_TASKS:
            raise WayfoldError(
                f'info["task"] must be there at every step, with at most {MAX_TASKS:,} values. '
                "Fix the environment, or leave it out to skip the true-task arm."
            )
        task = info["task"]
        is_hashable = isinstance(task, int | float | np.generic | str | tuple | frozenset)
        key = task if is_hashable else repr(task)
        number = self._numbers.setdefault(key, len(self._numbers) + 1)
        self.codes = extend_codes(self.codes, number + 1, self._rng)
        return number


class Arm(gym.Wrapper[np.ndarray, Any, np.ndarray, Any]):
    """The environment as one arm sees it: the binned observation, then the arm's own input.

    That input takes the embedding's columns. The attribute `task` guides exploration and replay,
    so in training it reveals no more than the arm sees. When `evaluating`, it serves only to count
    task switches, and is the encoder's task for every arm.
    """

    def __init__(
        self, source: EnvSource, encoder: Encoder, name: ArmName, tasks: TrueTasks, evaluating: bool
    ) -> None:
        self._embedded = TaskAwareObservation(source.make(), encoder, binned=True)
        super().__init__(self._embedded)
        self._name, self._true_tasks, self._evaluating = name, tasks, evaluating
        self._dimension = encoder.dimension
        self.task = 0

    def reset(self, **arguments: Any) -> tuple[np.ndarray, dict[str, Any]]:
        row, info = self.env.reset(**arguments)
        return self._observation(row, 0.0, info), info

    def step(self, action: Any) -> tuple[np.ndarray, SupportsFloat, bool, bool, dict[str, Any]]:
        row, reward, terminated, truncated, info = self.env.step(action)
        return self._observation(row, float(reward), info), reward, terminated, truncated, info

    def _observation(self, row: np.ndarray, reward: float, info: dict[str, Any]) -> np.ndarray:
        extra = row[-self._dimension :]
        if self._name == "true_task":
            self.task = self._true_tasks.number(info)
            extra[:] = self._true_tasks.codes[self.task]
        elif self._name == "recurrent":
            extra[:] = np.sign(reward) * np.log1p(abs(reward))
        elif self._name == "state":
            extra[:] = 0
        if self._name == "embedding" or self._evaluating:
            self.task = self._embedded.task
        return row
