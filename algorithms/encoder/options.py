"""Options for learning the encoder: the `[learner]` table."""

from typing import Literal

from pydantic import Field

from ...core.options import Options

TrainerName = Literal["match", "triplet", "em"]


class LearnerOptions(Options):
    """How the encoder is shaped and trained."""

    dimension: int = Field(default=16, ge=1, le=1_024)
    """The size of the embedding."""
    width: int | None = Field(default=None, ge=1, le=4_096)
    """Units in each of the cell's hidden layers. Unset, 64 to 256, by the number of groups."""
    previous_action: bool | None = None
    """Whether the encoder reads the previous action. Unset, it does if the groups depend on it."""
    keys: list[str] | None = Field(default=None, min_length=1)
    """The keys of a Dict observation that the encoder reads. The policy always reads them all."""
    learning_rate: float = Field(default=6e-3, gt=0, le=1)
    """Adam's step size."""
    max_rounds: int = Field(default=20, ge=1, le=1_000)
    """Each round adds a batch from every expert. Learning stops sooner once it stops gaining."""
    batch_steps: int = Field(default=4_000, ge=1, le=100_000)
    """Steps in each expert's first batch. Later ones double, up to eight times this.

    More than four experts share the work of four.
    """
    held_out_steps: int = Field(default=5_000, ge=1, le=1_000_000)
    """Random-walk steps in the batch on which each expert's agreement is reported."""
    margin: float = Field(default=1.0, ge=0)
    """`em` and `triplet`: the margin m of the loss."""
    groups_per_batch: int = Field(default=8, ge=2, le=32)
    """`em` and `triplet`: P, the most groups in a PK batch."""
    prefixes_per_group: int = Field(default=128, ge=2, le=256)
    """`em` and `triplet`: K, the prefixes drawn from each group."""
    p_hard: float = Field(default=0.0, ge=0, le=1)
    """`em` and `triplet`: the share of hardest triplets at the start. Annealing raises it."""
