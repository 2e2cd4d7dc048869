"""One trial: an encoder trained on the sweep's batches, and scored at each rung."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space

from ...core.seeds import repeatable_torch
from ..automata.clustering import ExpertCluster
from .encoder import Encoder
from .options import LearnerOptions, TrainerName
from .training import FLAWLESS, LEAST_GAIN, BlockTraining, team_score, thinned

# A trial's result at one of the points where it may be stopped.


@dataclass(frozen=True)
class Rung:
    rounds: int
    score: float
    agreement: float
    is_last: bool
    """The trial has nothing more to gain."""
    encoder: Encoder
    metrics: list[dict[str, float]]
    """Its training curves so far."""

    @property
    def sort_key(self) -> tuple[float, bool, int]:
        """Of equal scores, one that cannot drift is better, and then one that learned sooner."""
        return self.score, all(block.snaps for block in self.encoder.blocks), -self.rounds


PATIENCE = 6
"""Rounds without a gain. The triplet loss often rests for a few before it finds one more task."""

KeepAlive = Callable[[], None]
"""Called often. It raises to stop the trial."""


@dataclass(frozen=True)
class TrialData:
    training: list[ExpertCluster]
    testing: list[ExpertCluster]
    """Their latest batches are held out of `training`."""


@dataclass(frozen=True)
class EncoderTrial:
    spaces: tuple[Space[Any], Space[Any]]
    trainer: TrainerName
    settings: LearnerOptions
    seed: int
    kept: Encoder | None
    lessons: TrialData
    rate: Callable[[Encoder, KeepAlive], float] | None = None
    """What scores an encoder, if not its agreement."""

    def run(self, rungs: Sequence[int], pulse: KeepAlive) -> Iterator[Rung]:
        """The best encoder so far, after each of these numbers of rounds, or once it is done."""
        rows: list[dict[str, float]] = []
        record = thinned(rows.append)

        def on_update(figures: dict[str, float]) -> None:
            record(figures)
            pulse()

        rng = np.random.default_rng(self.seed)
        training = BlockTraining(
            self.spaces, self.trainer, self.settings, rng, on_update, self.kept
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
