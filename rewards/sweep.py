"""`sweep`: train many encoders on the same batches with Ray Tune, and keep the best.

The experts are asked for all batches first, so that no trial needs one. Trials that lag behind are
stopped early by successive halving (ASHA). The best trial's encoder then gets a policy, as in
`train`.
"""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from ..algorithms.batches import NamedBatches
from ..algorithms.control.options import DqnOptions
from ..algorithms.encoder.encoder import Encoder
from ..algorithms.encoder.inputs import layout_for
from ..algorithms.encoder.options import TrainerName
from ..algorithms.encoder.preprocessor import Preprocessor
from ..core.errors import WayfoldError
from ..core.options import command
from ..core.progress import report_progress
from ..distributed.cluster import Cluster
from ..distributed.expert_pool import ExpertPool
from ..distributed.runtime import ray_for_job
from ..envs.factory import EnvSource
from ..storage.run import RunFolder
from ..storage.run_folder import new_run
from . import encoding
from .encoding import HeldOut, TrainedEncoder
from .options import SweepOptions
from .policies import POLICY_LEARNERS
from .policies.learner import PolicyOutcome
from .policies.network import policy_training
from .problem import Problem, resolve_problem
from .results import SweepResult, TrialScore
from .startup import refuse_changed_code, start_experts, with_runners
from .train import train_result

if TYPE_CHECKING:
    from ..algorithms.encoder.training import EncoderTrial, KeepAlive, Rung

SweepProblem = Problem[SweepOptions]
Points = list[dict[str, Any]]
"""Each trial's values, by the options' dotted names."""
BATCHES = "batches"
"""Checkpoint key of the `SweepBatches`. Once it is saved, experts are needed only for rewards."""


@dataclass(frozen=True)
class SweepBatches:
    training: NamedBatches
    validation: NamedBatches
    """These score the trials."""
    held_out: HeldOut
    """These test the best trial, so that choosing it does not inflate its metrics."""
    preprocessor: Preprocessor | None = None
    """If there is one, it has been applied to the batches that the trials get."""


@command(SweepOptions)
def sweep(options: SweepOptions) -> SweepResult:
    """Train an encoder for each point of `config["sweep"]["space"]`, and keep the best in `out`.

    The arguments are those of `train`, but `trainer` defaults to "triplet" and `policy` to "none".

    Returns
    -------
    SweepResult
        The best trial's metrics, its values in `best`, and all `trials`. The run loads as the best.

    Examples
    --------
    >>> config = {
    ...     "env_options": {"size": 3, "targets": [[0, 0], [2, 2]]},
    ...     "max_episode_steps": 16,
    ...     "learner": {"batch_steps": 200, "held_out_steps": 300, "max_rounds": 1},
    ...     "sweep": {"space": {"learner.dimension": [4, 8]}},
    ... }
    >>> expert = "wayfold.envs.experts:numbering"
    >>> result = wayfold.sweep(expert=expert, trainer="match", config=config, out="run")
    >>> sorted(trial.settings["learner.dimension"] for trial in result.trials)
    [4, 8]
    """
    problem = resolve_problem(options)
    options = problem.options
    points = options.points()
    _check(problem)

    with new_run("sweep", options) as run:
        with ray_for_job(options) as cluster:
            refuse_changed_code(problem, run, cluster)
            if finished := run.begin(problem.input_identity, SweepResult):
                return finished.announce()
            from ..distributed.tune import require_room

            require_room(options.sweep.cpus, cluster)
            with (
                with_runners(problem, cluster) as problem,
                start_experts(problem, run, cluster, skip_after=BATCHES) as pool,
            ):
                collect = partial(_collect, problem, run, pool)
                batches = run.checkpointer.load_or_compute(BATCHES, collect)
                pool.stop(keep=problem.reward_expert)
                best, trials = _search(problem, points, batches, run, cluster)
                problem = replace(problem, options=options.at(trials[0].settings))
                keep_best = partial(_keep_best, problem, run, best, batches)
                trained = run.checkpointer.load_or_compute(encoding.ENCODER, keep_best)
                outcome = _learn_policy(problem, run, pool, trained.encoder)

        from .report import agent_page

        result = SweepResult(
            **train_result(problem, run, trained, outcome).model_dump(exclude_unset=True),
            scored_by=options.sweep.score,
            space=options.sweep.space,
            best=trials[0].settings,
            trials=trials,
        )
        return run.finish(result, agent_page(result, trained, run)).announce()


def _check(problem: SweepProblem) -> None:
    options = problem.options
    if not problem.learns_encoder:
        raise WayfoldError("With `encoder=` and no `expert=`, there is nothing to learn. Name one.")
    if options.sweep.score == "return" and (problem.reward_expert or options.policy != "dqn"):
        raise WayfoldError(
            "Scoring by return trains DQN on the environment's own reward. Leave out `reward_of=` "
            "and `policy=`, or score by agreement."
        )


def _collect(problem: SweepProblem, run: RunFolder, pool: ExpertPool) -> SweepBatches:
    """Ask the experts for all the batches that the sweep needs."""
    from ..algorithms.encoder.evaluation import batches_to_learn
    from ..algorithms.encoder.training import collect_batches

    reduced = encoding.ReducedBatches.of(problem, run, pool)
    setup = layout_for(reduced.spaces[0]), problem.options.learner, reduced.first
    training, validation = collect_batches(reduced.sample, *setup, needed=problem.reused is None)
    if not batches_to_learn(training, problem.reused_without_preprocessor):
        raise WayfoldError(
            "The reused encoder predicts every expert, so there is nothing to sweep."
        )
    held_out = encoding.sample_held_out(problem, pool, [batch for _, batch in training])
    # A folder has only one held-out batch, which both scores the trials and tests the best.
    stored = [(name, batch) for name, batch in held_out.items() if name in problem.experts.stored]
    if preprocessor := reduced.preprocessor:
        stored = [(name, preprocessor.reduce(batch)) for name, batch in stored]
    return SweepBatches(training, [*validation, *stored], held_out, preprocessor)


def _search(
    problem: SweepProblem, points: Points, batches: SweepBatches, run: RunFolder, cluster: Cluster
) -> tuple["Rung", list[TrialScore]]:
    """Run a trial for each point. Returns the best one's last rung, and all scores, best first."""
    from ..distributed.tune import OrderedAsha, run_trials

    search = problem.options.sweep
    asha = OrderedAsha(len(points), search.first_rung, problem.options.learner.max_rounds)
    logged = {row["trial"] for row in run.logged("sweep")}

    def score_of(number: int) -> TrialScore:
        rung = asha.trials[number].reached
        return TrialScore(
            trial=number,
            settings=points[number],
            score=rung.score,
            agreement=rung.agreement,
            rounds=rung.rounds,
            stopped=not rung.is_last,
        )

    def log_progress() -> None:
        for number, trial in enumerate(asha.trials):
            if trial.is_over and number not in logged:
                logged.add(number)
                run.log({"stage": "sweep", **dict(score_of(number)), "host": trial.host})
        scores = [trial.reached.score for trial in asha.trials if trial.decided]
        ended = sum(not trial.is_running for trial in asha.trials)
        best = f"best {search.score} {max(scores):.4g}" if scores else ""
        report_progress("Trials", ended, len(points), best)

    trials = make_trials(problem, points, batches)
    run_trials(trials, asha, search.cpus, cluster, run.checkpointer, log_progress)
    rungs = [trial.reached for trial in asha.trials]
    ranking = sorted(range(len(points)), key=lambda number: rungs[number].sort_key, reverse=True)
    return rungs[ranking[0]], [*map(score_of, ranking)]


def make_trials(
    problem: SweepProblem, points: Points, batches: SweepBatches
) -> list["EncoderTrial"]:
    """Describe each point's trial. Trials are sent to other nodes, so they hold no expert."""
    from ..algorithms.encoder.evaluation import batches_to_learn
    from ..algorithms.encoder.rounds import RoundData
    from ..algorithms.encoder.training import EncoderTrial, clusters_for_trainer

    reused, preprocessor = problem.reused_without_preprocessor, batches.preprocessor
    spaces = preprocessor.memory_space if preprocessor else problem.spaces[0], problem.spaces[1]

    @cache  # Clustering the experts is slow, and depends on only these two options.
    def trial_data(is_match: bool, previous_action: bool | None) -> RoundData:
        trainer: TrainerName = "match" if is_match else "triplet"
        cluster = partial(clusters_for_trainer, trainer, previous_action, suspect_mistakes=False)
        training = batches_to_learn(batches.training, reused)
        names = {name for name, _ in training}
        validation = [(name, batch) for name, batch in batches.validation if name in names]
        return RoundData(cluster(training), cluster([*training, *validation]))

    def make_trial(options: SweepOptions) -> EncoderTrial:
        dqn_return = partial(_dqn_return, problem.source, options.dqn, options.seed, preprocessor)
        scorer = dqn_return if options.sweep.score == "return" else None
        trainer, learner, seed = options.trainer, options.learner, options.seed
        data = trial_data(trainer == "match", learner.previous_action)
        return EncoderTrial(spaces, trainer, learner, seed, reused, data, scorer)

    return [make_trial(problem.options.at(point)) for point in points]


def _dqn_return(
    source: EnvSource,
    options: DqnOptions,
    seed: int,
    preprocessor: Preprocessor | None,
    encoder: Encoder,
    keep_alive: "KeepAlive",
) -> float:
    """Score an encoder by DQN's best evaluation. The test episodes stay unused for the result."""
    training = policy_training(
        "dqn", source, encoder.with_preprocessor(preprocessor), options, seed
    )
    outcome = training.run(lambda *_: keep_alive())
    return max(mean_return for _, mean_return in outcome.curve)


def _keep_best(
    problem: SweepProblem, run: RunFolder, best: "Rung", batches: SweepBatches
) -> TrainedEncoder:
    """Make the best trial's encoder and training curves those of the run."""
    from ..algorithms.encoder.evaluation import assign_remaining_experts

    for row in best.metrics:
        run.log({"stage": "encoder", **row})
    encoder = assign_remaining_experts(best.encoder, batches.training)
    encoder = encoder.with_preprocessor(batches.preprocessor)
    seen = [] if batches.preprocessor else [batch for _, batch in batches.training]
    return encoding.store_and_evaluate(problem, run, encoder, seen, batches.held_out)


def _learn_policy(
    problem: SweepProblem, run: RunFolder, pool: ExpertPool, encoder: Encoder
) -> PolicyOutcome | None:
    learner_class, explorer = POLICY_LEARNERS[problem.policy], None
    with ExitStack() as stack:
        # A trial that was scored by return had no exploration, and its training is repeated as is.
        if problem.options.policy != "none" and problem.options.sweep.score != "return":
            may_give_up = not learner_class.needs_full_exploration
            exploring = encoding.start_explorer(problem, pool, may_give_up=may_give_up)
            explorer = stack.enter_context(exploring)
        return learner_class(problem, run, pool, explorer).learn(encoder)
