"""Settings for waiting on a cluster and its experts: the `[cluster]` table."""

from pydantic import Field

from ..settings import Settings


class ClusterSettings(Settings):
    wait: float = Field(default=40, gt=0, le=86_400)
    """Seconds for the cluster to answer, or for a node with a missing resource to join."""
    deadline: float = Field(default=60, gt=0, le=86_400)
    """Seconds that one call of an expert's judge, reward or environment may take."""
