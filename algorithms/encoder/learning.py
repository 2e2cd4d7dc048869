"""The central learner's loop: ask for batches, train, and test on the next ones."""

from collections.abc import Callable, Mapping
from itertools import count

import numpy as np

from ...errors import WayfoldError
from ...progress import report_progress
from ..experts.batch import SimilarityBatch
from ..experts.consistency import depends_on_actions
from ..layout import Layout
from ..seeding import repeatable_torch
from .agreement import batch_agreement
from .contrastive import EmTrainer, TripletTrainer
from .encoder import Encoder
from .inputs import Channel, Inputs
from .match import MatchTrainer
from .settings import LearnerSettings, TrainerName
from .trainer import Record, Trainer

TRAINERS: dict[TrainerName, type[Trainer]] = {
    "match": MatchTrainer,
    "triplet": TripletTrainer,
    "em": EmTrainer,
}
MAX_DOUBLINGS = 3
NUMBERS_PER_BATCH = 4_000_000
"""Batches of wide observations stop doubling here, since all of them are kept."""
PATIENCE = 4
"""Rounds without a gain or a new group before learning stops."""
FLAWLESS_ROUNDS = 2
LEAST_GAIN = 0.001
UPDATES_PER_RECORD = 20

Ask = Callable[[int], Mapping[str, SimilarityBatch]]
"""A number of steps -> a fresh batch from each expert, by name."""


def learn_encoder(
    ask: Ask,
    layouts: tuple[Layout, Layout],
    trainer_name: TrainerName,
    settings: LearnerSettings,
    *,
    seed: int,
    record: Record,
) -> Encoder:
    """Each round's batches first test the encoder, and only then train it.

    `layouts` are those of the observations and the actions.
    """
    rng = np.random.default_rng(seed)
    updates = count()

    def on_update(figures: dict[str, float]) -> None:
        if (update := next(updates)) % UPDATES_PER_RECORD == 0:
            record({"update": update, **figures})

    batches = _first_batches(ask, settings.batch_steps)
    for _ in range(TRAINERS[trainer_name].extra_first_batches):
        batches += _judged(ask(2 * settings.batch_steps))
    fresh, trainer, best = batches, None, None
    stale = flawless = 0
    most_steps = max(settings.batch_steps, NUMBERS_PER_BATCH // len(layouts[0].sizes))
    with repeatable_torch(seed):
        for done in range(1, settings.max_rounds + 1):
            if trainer is None or _is_outgrown(trainer, fresh):
                inputs, width = _fit_inputs(batches, layouts, settings), _width(batches, settings)
                trainer = TRAINERS[trainer_name](inputs, width, settings, rng, on_update)
            encoder = Encoder(trainer.inputs, [trainer.fit(batches)])

            steps = min(settings.batch_steps * 2 ** min(done, MAX_DOUBLINGS), most_steps)
            fresh = _judged(ask(steps)) or fresh
            score = _score(encoder, fresh)
            # Measured again, since exploring makes later batches harder.
            best_score = _score(best, fresh) if best else -1.0
            if score >= best_score:
                best = encoder
            more_groups = _most_groups(fresh) > _most_groups(batches)
            stale = 0 if more_groups or score > best_score + LEAST_GAIN else stale + 1
            flawless = flawless + 1 if max(score, best_score) > 1 - 1e-9 else 0
            batches = batches + fresh

            record({"round": done, "agreement": score, "groups": _most_groups(batches)})
            report_progress("Encoder rounds", done, settings.max_rounds, f"agreement {score:.1%}")
            if stale >= PATIENCE or flawless >= FLAWLESS_ROUNDS:
                break
    assert best is not None
    return best


def _first_batches(ask: Ask, steps: int) -> list[SimilarityBatch]:
    """Ever larger batches, until one shows two groups."""
    for doubling in range(MAX_DOUBLINGS + 2):
        found = ask(steps * 2**doubling)
        if _most_groups(list(found.values())) > 1:
            return _judged(found)
    raise WayfoldError(
        f"Every batch from {', '.join(found)} has a single group or none, even over "
        f"{steps * 2**doubling:,} steps, so there is nothing to tell apart. Check that the judge "
        "gives different tasks different labels. If random walks seldom finish the first task, "
        "raise learner.batch_steps."
    )


def _judged(found: Mapping[str, SimilarityBatch]) -> list[SimilarityBatch]:
    return [batch for batch in found.values() if batch.group_count]


def _score(encoder: Encoder, batches: list[SimilarityBatch]) -> float:
    return float(np.mean([batch_agreement(encoder, batch).balanced for batch in batches]))


def _most_groups(batches: list[SimilarityBatch]) -> int:
    return max(batch.group_count for batch in batches)


def _width(batches: list[SimilarityBatch], settings: LearnerSettings) -> int:
    groups = _most_groups(batches)
    return settings.width or (64 if groups <= 16 else 128 if groups <= 64 else 256)


def _needs_actions(batches: list[SimilarityBatch], settings: LearnerSettings) -> bool:
    if settings.previous_action is None:
        return any(map(depends_on_actions, batches))
    return settings.previous_action


def _fit_inputs(
    batches: list[SimilarityBatch], layouts: tuple[Layout, Layout], settings: LearnerSettings
) -> Inputs:
    observations = np.concatenate([batch.observations for batch in batches])
    actions = np.concatenate([batch.actions[batch.times > 0] for batch in batches])
    action = Channel.fit(layouts[1], actions) if _needs_actions(batches, settings) else None
    return Inputs(Channel.fit(layouts[0], observations), action)


def _is_outgrown(trainer: Trainer, fresh: list[SimilarityBatch]) -> bool:
    """Whether exploring has found more than the cell's inputs or size can hold."""
    features = trainer.inputs.observation.features
    return (
        _width(fresh, trainer.settings) > trainer.width
        or any(features.share_outside(batch.observations) > 0.005 for batch in fresh)
        or (trainer.inputs.action is None and _needs_actions(fresh, trainer.settings))
    )
