"""The central learner's loop: ask for batches, train, and test on the next ones."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
from gymnasium import Space

from ...core.checkpointer import NO_CHECKPOINTER, Checkpointer
from ...core.errors import WayfoldError
from ...core.progress import report_progress
from ...core.seeds import on_any_gpu, repeatable_torch
from ..automata.clustering import ExpertCluster, cluster_experts, infer_machines
from ..automata.consistency import (
    depends_on_actions,
    exact_symbols,
    history_conflicts,
    skips_in_runs,
)
from ..batches import NamedBatches, SimilarityBatch
from ..spaces import Layout
from .contrastive import EmTrainer, TripletTrainer
from .encoder import Encoder
from .evaluation import assign_remaining_experts, batch_agreement, batches_to_learn
from .inputs import EncoderInputs, codec_for, layout_for
from .match import MatchTrainer
from .options import LearnerOptions, TrainerName
from .trainer import LogMetrics, Trainer

# Training one block for each team of experts, on inputs that they all share.

TRAINERS: dict[TrainerName, type[Trainer]] = {
    "match": MatchTrainer,
    "triplet": TripletTrainer,
    "em": EmTrainer,
}


class BlockTraining:
    """Each `fit` goes on from the last. The blocks of a `reused` encoder come first, unchanged."""

    def __init__(
        self,
        spaces: tuple[Space[Any], Space[Any]],
        trainer_name: TrainerName,
        options: LearnerOptions,
        rng: np.random.Generator,
        log_metrics: LogMetrics,
        reused: Encoder | None = None,
    ) -> None:
        self._spaces, self._kind, self._settings = spaces, TRAINERS[trainer_name], options
        self._rng, self._record, self._kept = rng, log_metrics, reused
        self._inputs = reused.inputs if reused else None
        self._trainers: dict[tuple[str, bool], Trainer] = {}
        self._adopted: Encoder | None = None

    def fit(self, teams: Sequence[ExpertCluster]) -> Encoder:
        inputs = self._fit_inputs(teams)
        blocks = (
            [
                block.with_extra_features(inputs.size - self._kept.inputs.size)
                for block in self._kept.blocks
            ]
            if self._kept
            else []
        )
        for team in teams:
            key, width = (team.experts[0], team.is_pooled), self._width(team.batches)
            trainer = self._trainers.get(key)
            if trainer is None or trainer.inputs is not inputs or trainer.width < width:
                trainer = self._kind(inputs, width, self._settings, self._rng, self._record)
                self._trainers[key] = trainer
                if self._adopted and self._adopted.inputs is inputs:
                    trainer.adopt(self._adopted, team.experts[0])
            blocks.append(replace(trainer.fit(team.batches), experts=tuple(team.experts)))
        self._adopted = None
        return Encoder(inputs, blocks)

    def adopt(self, encoder: Encoder) -> None:
        """Go on from the weights that an earlier training gave."""
        self._adopted, self._inputs = encoder, encoder.inputs

    def _width(self, batches: list[SimilarityBatch]) -> int:
        groups = max(batch.group_count for batch in batches)
        return self._settings.width or (64 if groups <= 16 else 128 if groups <= 64 else 256)

    def _fit_inputs(self, teams: Sequence[ExpertCluster]) -> EncoderInputs:
        """The same as before, unless exploring has found more than they can hold."""
        batches = [batch for team in teams for batch in team.batches]
        inputs = self._inputs
        latest = [batch for team in teams for batch in team.latest] if inputs else batches
        if inputs is None or (not self._kept and _overflows(inputs, latest)):
            rows = np.concatenate([batch.observations for batch in batches])
            inputs = EncoderInputs(
                codec_for(self._spaces[0]).fit(self._spaces[0], rows),
                inputs.action if inputs else None,
            )
        wanted = self._settings.previous_action
        if inputs.action is None and wanted is None:
            wanted = any(team.needs_actions for team in teams) or any(
                map(depends_on_actions, latest)
            )
        if inputs.action is None and wanted and batches:
            rows = np.concatenate([batch.actions[batch.times > 0] for batch in batches])
            inputs = replace(inputs, action=codec_for(self._spaces[1]).fit(self._spaces[1], rows))
        self._inputs = inputs
        return inputs


def _overflows(inputs: EncoderInputs, batches: list[SimilarityBatch]) -> bool:
    features = inputs.observation
    return any(features.share_out_of_range(batch.observations) > 0.005 for batch in batches)


MAX_DOUBLINGS = 3
NUMBERS_PER_BATCH = 4_000_000
"""Batches of wide observations stop doubling here, since all of them are reused."""
PATIENCE = 4
"""Rounds without a gain or a new group before learning stops."""
FLAWLESS_ROUNDS = 2
LEAST_GAIN = 0.002
FLAWLESS = 1 - 1e-9
UPDATES_PER_RECORD = 20
TRUSTING_ROUNDS, LEAST_TRUSTED = 2, 0.8
"""If the encoder agrees less than this with an expert by then, the experts are doubted."""

Ask = Callable[[int], Mapping[str, SimilarityBatch]]
"""A number of steps -> a fresh batch from each live expert, by name."""


def learn_encoder(
    ask: Ask,
    spaces: tuple[Space[Any], Space[Any]],
    trainer_name: TrainerName,
    options: LearnerOptions,
    *,
    seed: int,
    log_metrics: LogMetrics,
    stored: NamedBatches = (),
    reused: Encoder | None = None,
    send_guide: Callable[[Encoder], None] = lambda _: None,
    checkpointer: Checkpointer = NO_CHECKPOINTER,
    first_update: int = 0,
) -> Encoder:
    """Each round's batches first test the encoder, and only then train it.

    `spaces` are those of the observations and the actions. `stored` batches are there from the
    start. Experts that the `reused` encoder does not predict get blocks after its own. Experts whose
    own judgement would mislead their exploring are sent the encoder as a `send_guide`. Rounds that are
    in the `checkpointer` are not trained again. The experts do repeat theirs, to get back where they were.
    """
    history = _first_batches(ask, options.batch_steps, stored, needed=reused is None)
    for _ in range(TRAINERS[trainer_name].extra_first_batches):
        history += _judged(ask(2 * options.batch_steps))
    rng = np.random.default_rng(seed)
    training = BlockTraining(
        spaces, trainer_name, options, rng, thinned(log_metrics, first_update), reused
    )
    best, doubted, stale, flawless = reused, False, 0, 0

    def teams_now() -> list[ExpertCluster]:
        return clusters_for_trainer(
            batches_to_learn(history, reused), trainer_name, options, doubted=doubted
        )

    teams = teams_now()
    with repeatable_torch(seed), on_any_gpu():
        for done in range(1, options.max_rounds + 1):
            if recalled := checkpointer.load(f"round{done}"):
                training.adopt(encoder := recalled)
            else:
                encoder = training.fit(teams)
            if any(team.is_pooled for team in teams):
                send_guide(encoder)

            groups = _groups_in_all(history)
            fresh = _judged(ask(_steps_after(done, layout_for(spaces[0]), options)))
            history += fresh
            if done >= TRUSTING_ROUNDS and not doubted:
                newest = [one for one in dict(history).values() if one.group_count > 1]
                doubted = any(batch_agreement(encoder, one).skill < LEAST_TRUSTED for one in newest)
            teams = teams_now() if fresh or done == TRUSTING_ROUNDS else teams
            score = team_score(encoder, teams)
            # Measured again, since exploring makes later batches harder.
            best_score = team_score(best, teams) if best else -1.0
            if score >= best_score:
                best = encoder
            more_groups = _groups_in_all(history) > groups
            stale = 0 if more_groups or score > best_score + LEAST_GAIN else stale + 1
            flawless = flawless + 1 if max(score, best_score) > FLAWLESS else 0

            groups = max((batch.group_count for _, batch in history), default=0)
            if not recalled:
                log_metrics({"round": done, "agreement": score, "groups": groups})
                checkpointer.save(f"round{done}", encoder)
            report_progress("Encoder rounds", done, options.max_rounds, f"agreement {score:.1%}")
            if stale >= PATIENCE or flawless >= FLAWLESS_ROUNDS:
                break
    assert best is not None
    return assign_remaining_experts(best, history)


def learn_encoder_exactly(
    history: NamedBatches,
    spaces: tuple[Space[Any], Space[Any]],
    options: LearnerOptions,
    *,
    seed: int,
    log_metrics: LogMetrics,
    reused: Encoder | None,
) -> Encoder | None:
    """From flawless batches that already show every step. None if there is no task to learn."""
    new = batches_to_learn(history, reused)
    if not new:
        return reused and assign_remaining_experts(reused, history)
    symbols = exact_symbols([batch for _, batch in new], with_actions=bool(options.previous_action))
    readings, _ = infer_machines(new, symbols)
    teams = [ExpertCluster.as_judged([new[at] for at in indices]) for _, indices in readings]
    rng = np.random.default_rng(seed)
    training = BlockTraining(spaces, "match", options, rng, thinned(log_metrics), reused)
    with repeatable_torch(seed), on_any_gpu():
        for _ in range(options.max_rounds):
            if team_score(encoder := training.fit(teams), teams) > FLAWLESS:
                break
    return assign_remaining_experts(encoder, history)


def collect_batches(
    ask: Ask, observations: Layout, options: LearnerOptions, stored: NamedBatches, *, needed: bool
) -> tuple[NamedBatches, NamedBatches]:
    """Batches to train on without further asking, and one more from each expert to test on.

    They go on for as long as exploring finds new groups.
    """
    history = _first_batches(ask, options.batch_steps, stored, needed=needed)
    for done in range(1, options.max_rounds + 1):
        groups = _groups_in_all(history)
        fresh = _judged(ask(_steps_after(done, observations, options)))
        is_enough = done > MAX_DOUBLINGS + 1 and _groups_in_all(history + fresh) == groups
        if is_enough or done == options.max_rounds:
            break
        history += fresh
    return history, fresh


def clusters_for_trainer(
    history: NamedBatches, trainer_name: TrainerName, options: LearnerOptions, *, doubted: bool
) -> list[ExpertCluster]:
    if not history:
        return []
    teams = cluster_experts(history, with_actions=options.previous_action, doubted=doubted)
    # The paper's trainers can remember more than the groups show, with no machine's help.
    is_one_pool = len(teams) == 1 and teams[0].is_pooled
    if trainer_name != "match" and is_one_pool and all(map(_is_faithful, dict(history).values())):
        return [ExpertCluster.as_judged(history)]
    return teams


def _steps_after(rounds: int, observations: Layout, options: LearnerOptions) -> int:
    most = max(options.batch_steps, NUMBERS_PER_BATCH // len(observations.sizes))
    return min(options.batch_steps * 2 ** min(rounds, MAX_DOUBLINGS), most)


def _is_faithful(batch: SimilarityBatch) -> bool:
    return not skips_in_runs(batch) and not history_conflicts(batch, with_actions=False)


def thinned(log_metrics: LogMetrics, first: int = 0) -> LogMetrics:
    """Numbers the updates, and records a few of them."""
    updates = count(first)

    def on_update(figures: dict[str, float]) -> None:
        if (update := next(updates)) % UPDATES_PER_RECORD == 0:
            log_metrics({"update": update, **figures})

    return on_update


def _first_batches(
    ask: Ask, steps: int, stored: NamedBatches, *, needed: bool
) -> list[tuple[str, SimilarityBatch]]:
    """Ever larger batches, until one tells two tasks apart."""
    for doubling in range(MAX_DOUBLINGS + 2):
        found = ask(steps * 2**doubling)
        history = [*((name, batch) for name, batch in stored if batch.group_count), *_judged(found)]
        if not needed or batches_to_learn(history, None):
            return history
    raise WayfoldError(
        f"Every batch from {', '.join([*dict(stored), *found])} has a single group or none, so "
        "there is nothing to tell apart. Check that the judge gives different tasks different "
        "labels, or that the reward depends on more than the last observation. If walks seldom "
        "finish the first task, raise learner.batch_steps."
    )


def _judged(found: Mapping[str, SimilarityBatch]) -> list[tuple[str, SimilarityBatch]]:
    return [(name, batch) for name, batch in found.items() if batch.group_count]


def team_score(encoder: Encoder, teams: list[ExpertCluster]) -> float:
    batches = [batch for team in teams for batch in team.latest]
    return float(np.mean([batch_agreement(encoder, batch).balanced for batch in batches] or 1))


def _groups_in_all(history: NamedBatches) -> int:
    """The most that each expert has shown in one batch, summed."""
    most: dict[str, int] = {}
    for name, batch in history:
        most[name] = max(most.get(name, 0), batch.group_count)
    return sum(most.values())
