"""The options of the PHMM, which `wayfold fit` and `MovementModel` share."""

from typing import Annotated

from pydantic import Field

from ...core.options import Flag, Options, Seed

MAX_ORDER = 4  # The sampler packs a visit's back-off choices into 16 bits.
MAX_STATES = 255  # It stores a state in 8 bits.


class PhmmOptions(Options):
    """The order and size of the model, and how long it is sampled."""

    order: Annotated[int, Flag("N")] = Field(2, ge=1, le=MAX_ORDER)
    """How many earlier cells the next one depends on."""
    chains: Annotated[int, Flag("N")] = Field(4, ge=1, le=256)
    """How many independent Gibbs chains to run."""
    sweeps: Annotated[int, Flag("N")] = Field(500, ge=2, le=1_000_000)
    """The Gibbs sweeps of each chain. The first half is warm-up."""
    seed: Seed = 0
    max_states: int = Field(64, ge=1, le=MAX_STATES)
    """The most hidden states. The number in use is inferred."""
    held_out: float = Field(0.2, ge=0, le=0.5)
    """The share of tracks that score the model, before it learns from them too."""
