"""One trial of a sweep: an encoder trained on fixed batches, and scored at each rung.

A rung is a number of rounds after which successive halving may stop the trial.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from ...core.seeds import repeatable_torch
from .encoder import Encoder
from .options import LearnerOptions, TrainerName
from .rounds import EncoderTraining, RoundData, Spaces, StoppingRule, log_some_updates

STOPPING = StoppingRule(patience=6, perfect_rounds=1)
"""The triplet loss often stalls for a few rounds before it finds one more task."""

KeepAlive = Callable[[], None]
"""Called often while a trial runs. It raises to stop the trial."""


@dataclass(frozen=True)
class Rung:
    """A trial's best encoder after some number of rounds, with its scores."""

    rounds: int
    score: float
    agreement: float
    is_last: bool
    """Whether the trial has ended by itself."""
    encoder: Encoder
    metrics: list[dict[str, float]]
    """The rows of the training curves so far."""

    @property
    def sort_key(self) -> tuple[float, bool, int]:
        """Higher is better. Ties go to an encoder that cannot drift, and then to fewer rounds."""
        return self.score, all(block.snaps for block in self.encoder.blocks), -self.rounds


@dataclass(frozen=True)
class EncoderTrial:
    """All that one trial needs, so that it can be sent to another process."""

    spaces: Spaces
    trainer: TrainerName
    options: LearnerOptions
    seed: int
    reused: Encoder | None
    data: RoundData
    scorer: Callable[[Encoder, KeepAlive], float] | None = None
    """Gives an encoder's score. Without it, the score is the agreement on the test batches."""

    def run(self, rungs: Sequence[int], keep_alive: KeepAlive) -> Iterator[Rung]:
        """Yield the result after each of these numbers of rounds, and when training ends."""
        rows: list[dict[str, float]] = []
        log_update = log_some_updates(rows.append)

        def on_update(metrics: dict[str, float]) -> None:
            log_update(metrics)
            keep_alive()

        training = EncoderTraining(
            self.spaces, self.trainer, self.options, self.seed, on_update, self.reused
        )
        with repeatable_torch(self.seed):
            for result in training.rounds(self.data, STOPPING):
                rows.append({"round": result.number, "agreement": result.score})
                if result.is_last or result.number in rungs:
                    best, agreement = result.best, result.best_score
                    score = self.scorer(best, keep_alive) if self.scorer else agreement
                    yield Rung(result.number, score, agreement, result.is_last, best, rows[:])
