"""Options for learning destinations: the `[learner]` table of `wayfold embed`."""

from pydantic import Field, PositiveFloat

from ...core.options import Options


class DestinationOptions(Options):
    """The size of the model, its optimiser, and its PK batches."""

    dimension: int = Field(default=32, ge=1, le=1_024)
    """The size of each block's embedding."""
    width: int = Field(default=64, ge=1, le=4_096)
    """Units in each of the cell's hidden layers."""
    blocks: int = Field(default=4, ge=1, le=16)
    """How many gated cells, each with a head, learn side by side. Their forecasts are averaged."""
    updates: int | None = Field(default=None, ge=1, le=1_000_000)
    """The most gradient steps of each block. Unset, it grows with the data."""
    learning_rate: float = Field(default=0.01, gt=0, le=1)
    """Adam's step size."""
    stops_per_batch: int = Field(default=10, ge=2, le=32)
    """P, the most stops in a PK batch."""
    approaches_per_stop: int = Field(default=16, ge=2, le=256)
    """K, the approaches drawn for each stop."""
    separation: PositiveFloat | None = None
    """The least metres between a batch's stops. Unset, a tenth of the site."""
    vicinity: PositiveFloat | None = None
    """Trips that end within these metres of a stop approach it. Unset, a fifth of that."""
    margin: float = Field(default=1.0, ge=0)
    """The margin m of the triplet loss."""
    p_hard: float = Field(default=0.1, ge=0, le=1)
    """The share of hardest triplets at the start. Annealing raises it."""
    triplet_weight: float = Field(default=0.02, ge=0)
    """The weight of the triplet loss, where the loss of the head has weight 1."""
