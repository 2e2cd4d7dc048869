"""The steps of a sweep: batches from the experts, trials on them, and the trials' figures."""

from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from ..algorithms.batches import NamedBatches, SimilarityBatch
from ..algorithms.encoder.encoder import Encoder
from ..algorithms.encoder.evaluation import assign_remaining_experts, batches_to_learn
from ..algorithms.encoder.options import LearnerOptions
from ..algorithms.encoder.rounds import RoundData
from ..algorithms.encoder.training import clusters_for_trainer, collect_batches
from ..algorithms.encoder.trial import EncoderTrial, KeepAlive, Rung
from ..core.errors import WayfoldError
from ..core.progress import report_progress
from ..distributed.cluster import Cluster
from ..distributed.expert_pool import ExpertPool
from ..distributed.tune import OrderedAsha, TrialState, run_trials
from ..storage.run import RunFolder
from .encoding import hold_out, share_out
from .options import SweepOptions
from .policies.dqn import policy_learning
from .problem import ExpertSet, Problem


@dataclass(frozen=True)
class Batches:
    training: NamedBatches
    testing: NamedBatches
    """They score the trials."""
    held_out: dict[str, SimilarityBatch]
    """They test the best one, so that choosing it does not flatter its figures."""


def gather_batches(problem: Problem[SweepOptions], panel: ExpertPool) -> Batches:
    roster = problem.roster
    training, testing = collect_batches(
        partial(share_out, panel),
        problem.layouts[0],
        problem.settings.learner,
        roster.stored,
        needed=problem.reused is None,
    )
    if not batches_to_learn(training, problem.reused):
        raise WayfoldError(
            "The reused encoder predicts every expert, so there is nothing to sweep."
        )
    return Batches(training, [*testing, *roster.held_out.items()], hold_out(problem, panel))


def search(
    problem: Problem[SweepOptions],
    points: list[dict[str, Any]],
    batches: Batches,
    run: RunFolder,
    cluster: Cluster,
) -> tuple[Rung, dict[str, Any]]:
    """The best trial's result, and the sweep's part of `result.json`."""
    settings = problem.settings
    asha = OrderedAsha(len(points), settings.sweep.first_rung, settings.learner.max_rounds)
    logged = {row["trial"] for row in run.logged("sweep")}

    def on_verdicts() -> None:
        for number, climb in enumerate(asha.trials):
            if climb.is_over and number not in logged:
                logged.add(number)
                row = _trial_figures(number, points[number], climb)
                run.log({"stage": "sweep", **row, "host": climb.host})
        scores = [climb.reached.score for climb in asha.trials if climb.decided]
        ended = sum(not climb.is_running for climb in asha.trials)
        best = f"best {settings.sweep.score} {max(scores):.4g}" if scores else ""
        report_progress("Trials", ended, len(points), best)

    trials = _trials(problem, points, batches)
    run_trials(trials, asha, settings.sweep.cpus, cluster, run.checkpointer, on_verdicts)
    climbs = asha.trials
    ranking = sorted(range(len(points)), key=lambda at: climbs[at].reached.sort_key, reverse=True)
    best = climbs[ranking[0]].reached
    return replace(best, encoder=assign_remaining_experts(best.encoder, batches.training)), {
        "scored_by": settings.sweep.score,
        "space": settings.sweep.space,
        "best": points[ranking[0]],
        "trials": [_trial_figures(at, points[at], climbs[at]) for at in ranking],
    }


def _trials(
    problem: Problem[SweepOptions], points: list[dict[str, Any]], batches: Batches
) -> list[EncoderTrial]:
    @cache
    def lessons(is_match: bool, previous_action: bool | None) -> RoundData:
        teams = partial(
            clusters_for_trainer,
            trainer_name="match" if is_match else "triplet",
            options=LearnerOptions(previous_action=previous_action),
            doubted=False,
        )
        training = batches_to_learn(batches.training, problem.reused)
        learned = {name for name, _ in training}
        testing = [(name, batch) for name, batch in batches.testing if name in learned]
        return RoundData(teams(training), teams([*training, *testing]))

    def trial(settings: SweepOptions) -> EncoderTrial:
        # No expert travels with a trial.
        world = replace(problem, settings=settings, roster=ExpertSet())
        return EncoderTrial(
            problem.spaces,
            settings.trainer,
            settings.learner,
            settings.seed,
            problem.reused,
            lessons(settings.trainer == "match", settings.learner.previous_action),
            partial(_best_return, world) if settings.sweep.score == "return" else None,
        )

    return [trial(problem.settings.at(point)) for point in points]


def _best_return(problem: Problem[SweepOptions], encoder: Encoder, pulse: KeepAlive) -> float:
    """On the episodes that pick DQN's best policy. Those that test it stay fresh."""
    learned = policy_learning(problem, encoder, problem.settings.dqn).run(lambda *_: pulse())
    return max(mean for _, mean in learned.curve)


def _trial_figures(number: int, point: dict[str, Any], climb: TrialState) -> dict[str, Any]:
    rung = climb.reached
    return {
        "trial": number,
        "settings": point,
        "score": rung.score,
        "agreement": rung.agreement,
        "rounds": rung.rounds,
        "stopped": not rung.is_last,
    }
