"""Whole-or-nothing writes, and the check of a stored format's version."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..errors import WayfoldError


@contextmanager
def whole_file(path: Path, *, personal: bool = False) -> Iterator[Path]:
    """Yield a scratch path to write to, which becomes `path` only if the block succeeds.

    A `personal` file is readable by its owner alone from its first byte.
    """
    scratch = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        scratch.touch(0o600 if personal else 0o666)
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def remove_scratch(folder: Path) -> None:
    """What a killed process was writing."""
    for scratch in folder.glob(".*.partial"):
        scratch.unlink()


def write_whole(path: Path, content: str | bytes) -> None:
    with whole_file(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def check_format(path: Path, found: object, supported: int) -> None:
    if found != supported:
        raise WayfoldError(
            f"{path} has format {found}, and this wayfold reads format {supported}. "
            "Upgrade wayfold to open it."
        )
