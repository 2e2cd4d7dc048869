"""Checking that two nodes have the same wayfold, by its version and a hash of its source."""

import hashlib
import re
from functools import cache
from importlib.metadata import version
from pathlib import Path

from ..core.errors import WayfoldError


class VersionError(WayfoldError):
    """A node has another wayfold. Unlike a missing module, trying another node is no remedy."""


@cache
def own_version() -> str:
    root, hashed = Path(__file__).parents[1], hashlib.sha256()
    for file in sorted(_modules(root)):
        hashed.update(file.read_bytes())
    return f"{version('wayfold')} (source {hashed.hexdigest()[:8]})"


def _modules(root: Path) -> list[Path]:
    """wayfold's source files. A checkout may also hold the user's own modules."""
    if not (manifest := root / "MANIFEST.in").exists():
        return [*root.rglob("*.py")]
    listed = re.findall(r"^include (\S+\.py)$", manifest.read_text(), re.MULTILINE)
    return [root / name for name in listed if (root / name).exists()]


def check_same(wanted: str, found: str | None, host: str) -> None:
    if found != wanted:
        has = f"wayfold version {found}" if found else "no wayfold, or an older version"
        raise VersionError(
            f"The node {host} has {has}, and this job runs version {wanted}. Install the same "
            "on every node: `ray up cluster.yaml` does that."
        )
