"""One trial: an encoder trained on the sweep's batches, and scored at each rung."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ..encoder.blocks import BlockTraining
from ..encoder.encoder import Encoder
from ..encoder.learning import FLAWLESS, LEAST_GAIN, team_score, thinned
from ..encoder.settings import LearnerSettings, TrainerName
from ..layout import Layout
from ..pooling.teams import Team
from ..seeding import repeatable_torch
from .rung import Rung

PATIENCE = 6
"""Rounds without a gain. The triplet loss often rests for a few before it finds one more task."""

Pulse = Callable[[], None]
"""Called often. It raises to stop the trial."""


@dataclass(frozen=True)
class Lessons:
    training: list[Team]
    testing: list[Team]
    """Their latest batches are held out of `training`."""


@dataclass(frozen=True)
class Trial:
    layouts: tuple[Layout, Layout]
    trainer: TrainerName
    settings: LearnerSettings
    seed: int
    kept: Encoder | None
    lessons: Lessons
    rate: Callable[[Encoder, Pulse], float] | None = None
    """What scores an encoder, if not its agreement."""

    def climb(self, rungs: Sequence[int], pulse: Pulse) -> Iterator[Rung]:
        """The best encoder so far, after each of these numbers of rounds, or once it is done."""
        rows: list[dict[str, float]] = []
        record = thinned(rows.append)

        def on_update(figures: dict[str, float]) -> None:
            record(figures)
            pulse()

        rng = np.random.default_rng(self.seed)
        training = BlockTraining(
            self.layouts, self.trainer, self.settings, rng, on_update, self.kept
        )
        best_agreement, gained_at = -1.0, 0
        with repeatable_torch(self.seed):
            for done in range(1, self.settings.max_rounds + 1):
                encoder = training.fit(self.lessons.training)
                agreement = team_score(encoder, self.lessons.testing)
                rows.append({"round": done, "agreement": agreement})
                gained_at = done if agreement > best_agreement + LEAST_GAIN else gained_at
                if agreement >= best_agreement:
                    best, best_agreement = encoder, agreement
                is_last = (
                    agreement > FLAWLESS
                    or done - gained_at >= PATIENCE
                    or done == self.settings.max_rounds
                )
                if is_last or done in rungs:
                    score = self.rate(best, pulse) if self.rate else best_agreement
                    yield Rung(done, score, best_agreement, is_last, best, rows[:])
                if is_last:
                    return
