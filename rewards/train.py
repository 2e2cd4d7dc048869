"""`train`: learn an encoder from the experts, then a policy on the observation and its embedding.

The steps are:

1. Check the input, claim the run folder, and start Ray, any runners and the experts' actors.
2. If all is discrete, begin a systematic exploration. The encoder and the policy may both
   use it. It takes environment steps at once, up to `plan.max_steps` in all.
3. Learn the encoder, by the method that `_learn_encoder` chooses among those in `encoding.py`.
4. Learn the policy, with the policy learner that `policy=` names in `policies/`.
5. Write the report and the result.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..algorithms.control.agent import Agent
from ..algorithms.control.systematic_exploration import SystematicExplorer
from ..core.options import command
from ..core.progress import log
from ..distributed.expert_pool import ExpertPool
from ..distributed.filming import film_episode
from ..distributed.runtime import ray_for_job
from ..storage.run import RunFolder
from ..storage.run_folder import new_run
from .encoding import (
    ENCODER,
    HeldOut,
    NoExactEncoder,
    TrainedEncoder,
    agent_result,
    infer_exactly,
    learn_any_memory,
    start_explorer,
    store_and_evaluate,
    train_in_rounds,
)
from .options import TrainOptions
from .policies import POLICY_LEARNERS
from .policies.learner import PolicyOutcome
from .problem import Problem, resolve_problem
from .results import PolicyScore, TrainResult
from .startup import refuse_changed_code, start_experts, with_runners

SLOW_IMPORTS = "torch", "sklearn.tree"
"""These load while Ray starts."""


@command(TrainOptions)
def train(options: TrainOptions) -> TrainResult:
    """Learn an encoder from private experts, then a policy on it, into the folder `out`.

    The encoder turns an episode so far into an embedding that tells the current task, which makes
    a reward that depends on history Markov again. `wayfold.load` opens the run as an `Agent`. Bad
    input raises `WayfoldError`.

    Returns
    -------
    TrainResult
        The run's metrics, such as `task_accuracy` and `mean_return`. It also stands for the run's
        folder, wherever a path is taken.

    Examples
    --------
    >>> small = {"env_options": {"size": 3, "targets": [[0, 0], [2, 2]]}, "max_episode_steps": 20}
    >>> expert = wayfold.Expert.from_task(lambda episode: [info["task"] for info in episode.infos])
    >>> result = wayfold.train("wayfold/Grid-v0", expert, policy="plan", config=small, out="run")
    >>> result.tasks, result.task_accuracy
    (2, 1.0)
    >>> agent = wayfold.load(result)
    """
    problem = resolve_problem(options)
    policy_type = POLICY_LEARNERS[problem.policy]

    with new_run("train", problem.options) as run:
        with ray_for_job(options, SLOW_IMPORTS) as cluster:
            refuse_changed_code(problem, run, cluster)
            if finished := run.begin(problem.input_identity, TrainResult):
                return finished.announce()
            may_give_up = not policy_type.needs_full_exploration
            with (
                with_runners(problem, cluster) as problem,
                start_experts(problem, run, cluster, skip_after=ENCODER) as pool,
                start_explorer(problem, pool, may_give_up=may_give_up) as explorer,
            ):
                policy_learner = policy_type(problem, run, pool, explorer)
                get_held_out = policy_learner.held_out_batches  # A plan also tests itself on these.
                learn_encoder = partial(_learn_encoder, problem, run, pool, explorer, get_held_out)
                trained = run.checkpointer.load_or_compute(ENCODER, learn_encoder)
                pool.stop(keep=problem.reward_expert)
                outcome = policy_learner.learn(trained.encoder)
            episode = film_episode(
                problem.source, Agent(trained.encoder, outcome.policy if outcome else None)
            )

        from .report import agent_page

        result = train_result(problem, run, trained, outcome)
        return run.finish(result, agent_page(result, trained, run, episode)).announce()


def _learn_encoder(
    problem: Problem[TrainOptions],
    run: RunFolder,
    pool: ExpertPool,
    explorer: SystematicExplorer | None,
    get_held_out: Callable[[], HeldOut],
) -> TrainedEncoder:
    """Choose how to get the encoder, log the choice with its reason, and carry it out.

    1. Reuse: with `encoder=` and no expert, there is nothing to learn.
    2. No memory: experts that work from observed rewards may find that none is needed.
    3. Exact inference from a systematic exploration takes by far the fewest steps, so it is tried
       wherever it might work.
    4. Rounds of sampled batches work everywhere else, and where exact inference fails.
    """
    if problem.reused and not problem.learns_encoder:
        log.info("Reusing the encoder as it is, because no expert was named.")
        return store_and_evaluate(problem, run, problem.reused, [], get_held_out())
    learn_memory = partial(_learn_memory, problem, run, pool, explorer, get_held_out)
    return learn_any_memory(problem, run, pool, learn_memory)


def _learn_memory(
    problem: Problem[TrainOptions],
    run: RunFolder,
    pool: ExpertPool,
    explorer: SystematicExplorer | None,
    get_held_out: Callable[[], HeldOut],
) -> TrainedEncoder:
    """Infer the encoder exactly where that works, and otherwise train it in rounds."""
    if problem.experts.stored:
        reason = "a folder of batches cannot judge new episodes"
    elif explorer is None:
        reason = "only discrete actions and plain observations can be explored systematically"
    elif problem.options.trainer != "match":
        reason = f"the trainer {problem.options.trainer} learns only from sampled batches"
    else:
        log.info(
            "Inferring the encoder exactly from a systematic exploration, because the actions are "
            "discrete and every expert can judge new episodes."
        )
        try:
            return infer_exactly(problem, run, pool, explorer, get_held_out)
        except NoExactEncoder as failure:
            reason = str(failure)
    log.info("Training the encoder on rounds of sampled batches, because %s.", reason)
    return train_in_rounds(problem, run, pool)


def train_result(
    problem: Problem[Any], run: RunFolder, trained: TrainedEncoder, outcome: PolicyOutcome | None
) -> TrainResult:
    """Join the metrics of the encoder and those of the policy, and log the policy's warnings."""
    warnings = outcome.warnings if outcome else []
    for warning in warnings:
        log.warning("%s", warning)
    fields: dict[str, Any] = dict(agent_result(problem, run, trained, warnings))
    if outcome:
        test = outcome.test
        fields.update(
            PolicyScore.of(test.mean, float(test.switches.mean()), problem.optimum),
            return_standard_error=test.standard_error,
            test_episodes=len(test.returns),
            policy_steps=outcome.steps,
            **outcome.details,
        )
    return TrainResult(policy=problem.options.policy, reward_of=problem.reward_expert, **fields)
