"""The central learner's loop: ask for batches, train, and test on the next ones."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from ...core.checkpointer import NO_CHECKPOINTER, Checkpointer
from ...core.errors import WayfoldError
from ...core.progress import report_progress
from ...core.seeds import on_any_gpu, repeatable_torch
from ..automata.clustering import ExpertCluster, History, cluster_experts, infer_machines
from ..automata.consistency import (
    depends_on_actions,
    exact_symbols,
    history_conflicts,
    skips_in_runs,
)
from ..batches import SimilarityBatch
from ..spaces import Layout
from .codecs import Channel, Inputs
from .contrastive import EmTrainer, TripletTrainer
from .encoder import Encoder
from .evaluation import batch_agreement, unserved, with_all_experts
from .match import MatchTrainer
from .options import LearnerOptions, TrainerName
from .trainer import Record, Trainer

# Training one block for each team of experts, on inputs that they all share.

TRAINERS: dict[TrainerName, type[Trainer]] = {
    "match": MatchTrainer,
    "triplet": TripletTrainer,
    "em": EmTrainer,
}


class BlockTraining:
    """Each `fit` goes on from the last. The blocks of a `kept` encoder come first, unchanged."""

    def __init__(
        self,
        layouts: tuple[Layout, Layout],
        trainer_name: TrainerName,
        settings: LearnerOptions,
        rng: np.random.Generator,
        record: Record,
        kept: Encoder | None = None,
    ) -> None:
        self._layouts, self._kind, self._settings = layouts, TRAINERS[trainer_name], settings
        self._rng, self._record, self._kept = rng, record, kept
        self._inputs = kept.inputs if kept else None
        self._trainers: dict[tuple[str, bool], Trainer] = {}
        self._adopted: Encoder | None = None

    def fit(self, teams: Sequence[ExpertCluster]) -> Encoder:
        inputs = self._fit_inputs(teams)
        blocks = self._kept.reading(inputs).blocks[:] if self._kept else []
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

    def _fit_inputs(self, teams: Sequence[ExpertCluster]) -> Inputs:
        """The same as before, unless exploring has found more than they can hold."""
        batches = [batch for team in teams for batch in team.batches]
        inputs = self._inputs
        latest = [batch for team in teams for batch in team.latest] if inputs else batches
        if inputs is None or (not self._kept and _overflows(inputs, latest)):
            rows = np.concatenate([batch.observations for batch in batches])
            inputs = Inputs(Channel.fit(self._layouts[0], rows), inputs.action if inputs else None)
        wanted = self._settings.previous_action
        if inputs.action is None and wanted is None:
            wanted = any(team.needs_actions for team in teams) or any(
                map(depends_on_actions, latest)
            )
        if inputs.action is None and wanted and batches:
            rows = np.concatenate([batch.actions[batch.times > 0] for batch in batches])
            inputs = replace(inputs, action=Channel.fit(self._layouts[1], rows))
        self._inputs = inputs
        return inputs


def _overflows(inputs: Inputs, batches: list[SimilarityBatch]) -> bool:
    features = inputs.observation.features
    return any(features.share_outside(batch.observations) > 0.005 for batch in batches)


MAX_DOUBLINGS = 3
NUMBERS_PER_BATCH = 4_000_000
"""Batches of wide observations stop doubling here, since all of them are kept."""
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
    layouts: tuple[Layout, Layout],
    trainer_name: TrainerName,
    settings: LearnerOptions,
    *,
    seed: int,
    record: Record,
    stored: History = (),
    kept: Encoder | None = None,
    guide: Callable[[Encoder], None] = lambda _: None,
    checkpointer: Checkpointer = NO_CHECKPOINTER,
    first_update: int = 0,
) -> Encoder:
    """Each round's batches first test the encoder, and only then train it.

    `layouts` are those of the observations and the actions. `stored` batches are there from the
    start. Experts that the `kept` encoder does not predict get blocks after its own. Experts whose
    own judgement would mislead their exploring are sent the encoder as a `guide`. Rounds that are
    in the `checkpointer` are not trained again. The experts do repeat theirs, to get back where they were.
    """
    history = _first_batches(ask, settings.batch_steps, stored, needed=kept is None)
    for _ in range(TRAINERS[trainer_name].extra_first_batches):
        history += _judged(ask(2 * settings.batch_steps))
    rng = np.random.default_rng(seed)
    training = BlockTraining(
        layouts, trainer_name, settings, rng, thinned(record, first_update), kept
    )
    best, doubted, stale, flawless = kept, False, 0, 0

    def teams_now() -> list[ExpertCluster]:
        return teams_for(unserved(history, kept), trainer_name, settings, doubted=doubted)

    teams = teams_now()
    with repeatable_torch(seed), on_any_gpu():
        for done in range(1, settings.max_rounds + 1):
            if recalled := checkpointer.load(f"round{done}"):
                training.adopt(encoder := recalled)
            else:
                encoder = training.fit(teams)
            if any(team.is_pooled for team in teams):
                guide(encoder)

            groups = _groups_in_all(history)
            fresh = _judged(ask(_steps_after(done, layouts[0], settings)))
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
                record({"round": done, "agreement": score, "groups": groups})
                checkpointer.save(f"round{done}", encoder)
            report_progress("Encoder rounds", done, settings.max_rounds, f"agreement {score:.1%}")
            if stale >= PATIENCE or flawless >= FLAWLESS_ROUNDS:
                break
    assert best is not None
    return with_all_experts(best, history)


def learn_exactly(
    history: History,
    layouts: tuple[Layout, Layout],
    settings: LearnerOptions,
    *,
    seed: int,
    record: Record,
    kept: Encoder | None,
) -> Encoder | None:
    """From flawless batches that already show every step. None if there is no task to learn."""
    new = unserved(history, kept)
    if not new:
        return kept and with_all_experts(kept, history)
    symbols = exact_symbols(
        [batch for _, batch in new], with_actions=bool(settings.previous_action)
    )
    readings, _ = infer_machines(new, symbols)
    teams = [ExpertCluster.as_judged([new[at] for at in reading.batches]) for reading in readings]
    rng = np.random.default_rng(seed)
    training = BlockTraining(layouts, "match", settings, rng, thinned(record), kept)
    with repeatable_torch(seed), on_any_gpu():
        for _ in range(settings.max_rounds):
            if team_score(encoder := training.fit(teams), teams) > FLAWLESS:
                break
    return with_all_experts(encoder, history)


def gather(
    ask: Ask, observations: Layout, settings: LearnerOptions, stored: History, *, needed: bool
) -> tuple[History, History]:
    """Batches to train on without further asking, and one more from each expert to test on.

    They go on for as long as exploring finds new groups.
    """
    history = _first_batches(ask, settings.batch_steps, stored, needed=needed)
    for done in range(1, settings.max_rounds + 1):
        groups = _groups_in_all(history)
        fresh = _judged(ask(_steps_after(done, observations, settings)))
        is_enough = done > MAX_DOUBLINGS + 1 and _groups_in_all(history + fresh) == groups
        if is_enough or done == settings.max_rounds:
            break
        history += fresh
    return history, fresh


def teams_for(
    history: History, trainer_name: TrainerName, settings: LearnerOptions, *, doubted: bool
) -> list[ExpertCluster]:
    if not history:
        return []
    teams = cluster_experts(history, with_actions=settings.previous_action, doubted=doubted)
    # The paper's trainers can remember more than the groups show, with no machine's help.
    is_one_pool = len(teams) == 1 and teams[0].is_pooled
    if trainer_name != "match" and is_one_pool and all(map(_is_faithful, dict(history).values())):
        return [ExpertCluster.as_judged(history)]
    return teams


def _steps_after(rounds: int, observations: Layout, settings: LearnerOptions) -> int:
    most = max(settings.batch_steps, NUMBERS_PER_BATCH // len(observations.sizes))
    return min(settings.batch_steps * 2 ** min(rounds, MAX_DOUBLINGS), most)


def _is_faithful(batch: SimilarityBatch) -> bool:
    return not skips_in_runs(batch) and not history_conflicts(batch, with_actions=False)


def thinned(record: Record, first: int = 0) -> Record:
    """Numbers the updates, and records a few of them."""
    updates = count(first)

    def on_update(figures: dict[str, float]) -> None:
        if (update := next(updates)) % UPDATES_PER_RECORD == 0:
            record({"update": update, **figures})

    return on_update


def _first_batches(
    ask: Ask, steps: int, stored: History, *, needed: bool
) -> list[tuple[str, SimilarityBatch]]:
    """Ever larger batches, until one tells two tasks apart."""
    for doubling in range(MAX_DOUBLINGS + 2):
        found = ask(steps * 2**doubling)
        history = [*((name, batch) for name, batch in stored if batch.group_count), *_judged(found)]
        if not needed or unserved(history, None):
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


def _groups_in_all(history: History) -> int:
    """The most that each expert has shown in one batch, summed."""
    most: dict[str, int] = {}
    for name, batch in history:
        most[name] = max(most.get(name, 0), batch.group_count)
    return sum(most.values())
