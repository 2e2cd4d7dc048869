"""The settings of `wayfold embed`."""

from pydantic import Field

from ..algorithms.destinations.options import DestinationOptions
from ..algorithms.phmm.sampler import MAX_ORDER, MAX_STATES
from ..core.options import ClusterOptions
from ..tracks.options import MIN_TRACKS, DrawingOptions, SummaryOptions, TripOptions

# The settings of `wayfold fit`.


class FitOptions(SummaryOptions, DrawingOptions):
    inputs: tuple[str, ...] = ()
    """Visits files or, with `cell`, `zones` or `grid`, track files."""
    order: int = Field(2, ge=1, le=MAX_ORDER)
    """How many cells the next one depends on."""
    chains: int = Field(4, ge=1, le=256)
    sweeps: int = Field(500, ge=2, le=1_000_000)
    """Of each chain. The first half is warm-up."""
    seed: int = Field(0, ge=0, lt=2**63)
    max_states: int = Field(64, ge=1, le=MAX_STATES)
    """A ceiling. The number in use is inferred."""
    held_out: float = Field(0.2, ge=0, le=0.5)
    """The share of tracks that score the model, before it learns from them too."""
    at_once: int | None = Field(None, ge=1)
    """How many chains may run at a time. Default: one per free processor."""
    examples: bool = False
    """Draw pieces of real paths in the report, which makes the run personal."""
    min_tracks: int = Field(MIN_TRACKS, ge=1)
    """The run holds no cell, route or pattern that fewer people support. 1 hides nothing."""
    cluster: ClusterOptions = ClusterOptions()


class EmbedOptions(TripOptions):
    inputs: tuple[str, ...] = ()
    """Track files, or visits files."""
    seed: int = Field(0, ge=0, lt=2**63)
    experts: int | None = Field(None, ge=1, le=64)
    """How many actors share the tracks. Unset, one for each file, from 2 to 4."""
    held_out: float = Field(0.2, ge=0, le=0.5)
    """The share of tracks that score the model, before it learns from them too."""
    max_steps: int = Field(200_000, ge=100)
    """Past this many of the encoder's steps, it learns from a random sample of the tracks."""
    min_tracks: int = Field(MIN_TRACKS, ge=1)
    """The run holds no cell or destination that fewer people support. 1 hides nothing."""
    learner: DestinationOptions = DestinationOptions()
    cluster: ClusterOptions = ClusterOptions()
