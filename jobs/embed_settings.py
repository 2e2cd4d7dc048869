"""The settings of `wayfold embed`."""

from pydantic import Field

from ..algorithms.destinations.settings import DestinationSettings
from ..distributed.settings import ClusterSettings
from ..tracks.settings import MIN_TRACKS, TripSettings


class EmbedSettings(TripSettings):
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
    learner: DestinationSettings = DestinationSettings()
    cluster: ClusterSettings = ClusterSettings()
