"""A trial's result at one of the points where it may be stopped."""

from dataclasses import dataclass

from ..encoder.encoder import Encoder


@dataclass(frozen=True)
class Rung:
    rounds: int
    score: float
    agreement: float
    is_last: bool
    """The trial has nothing more to gain."""
    encoder: Encoder
    rows: list[dict[str, float]]
    """Its training curves so far."""

    @property
    def merit(self) -> tuple[float, bool, int]:
        """Of equal scores, one that cannot drift is better, and then one that learned sooner."""
        return self.score, all(block.snaps for block in self.encoder.blocks), -self.rounds
