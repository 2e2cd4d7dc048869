"""The settings of `wayfold fit`."""

from pydantic import Field

from ..algorithms.phmm.sampler import MAX_ORDER, MAX_STATES
from ..distributed.settings import ClusterSettings
from ..tracks.settings import MIN_TRACKS, DrawingSettings, SummarySettings


class FitSettings(SummarySettings, DrawingSettings):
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
    cluster: ClusterSettings = ClusterSettings()
