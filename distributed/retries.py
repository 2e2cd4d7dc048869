"""The one retry scheme for tasks, actors and trials whose process is lost.

Work is started again at once, from its last checkpoint, until it has used up its attempts. Where
Ray does the restarting itself, it is given `MAX_RESTARTS`. Elsewhere, `Attempts` keeps the count.
"""

from dataclasses import dataclass

from ..core.errors import WayfoldError

MAX_ATTEMPTS = 5
"""Work that loses its process this often is probably what crashes it."""
MAX_RESTARTS = MAX_ATTEMPTS - 1


@dataclass
class Attempts:
    """Counts the failures of one task or actor."""

    limit: int = MAX_ATTEMPTS
    failures: int = 0

    def record_failure(self) -> bool:
        """Count one more failure, and return whether the work may be tried again."""
        self.failures += 1
        return self.failures < self.limit


def out_of_attempts(name: str, advice: str = "") -> WayfoldError:
    """The error for the work called `name`, once it has lost its process too often."""
    return WayfoldError(
        f"{name} lost its process {MAX_ATTEMPTS} times. Check that the nodes are up and have "
        f"memory to spare, then add `resume=True`. {advice}".rstrip()
    )
