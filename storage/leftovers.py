"""A list of what a command would leave on disk if it were killed now.

The command's supervisor reads the list once the command is dead, and cleans up. Without a
supervisor, as in a notebook, nothing is recorded.
"""

import ctypes
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal, TypeAlias

Kind: TypeAlias = Literal["scratch file", "scratch folder", "new folder", "new run", "resumed run"]

_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC
_journal: int | None = None


def start_recording() -> None:
    """Processes that are forked from now on share one list, which is held in memory."""
    global _journal
    # The Python builds of conda and uv lack `os.memfd_create`.
    _journal = ctypes.CDLL(None).memfd_create(b"wayfold-leftovers", _CLOSE_ON_EXEC)


def record(kind: Kind, path: Path) -> None:
    if _journal is not None:
        os.write(_journal, (json.dumps([kind, str(path.absolute())]) + "\n").encode())


@contextmanager
def forgotten_after() -> Iterator[None]:
    """Forget what the block records once it succeeds, so that an endless job's list is short."""
    size = 0 if _journal is None else os.fstat(_journal).st_size
    yield
    if _journal is not None:
        os.ftruncate(_journal, os.lseek(_journal, size, os.SEEK_SET))


def recorded() -> list[tuple[Kind, Path]]:
    """Everything that was recorded, the latest first, so that a folder's contents precede it."""
    assert _journal is not None
    text = os.pread(_journal, os.fstat(_journal).st_size, 0)
    whole_lines = text.split(b"\n")[:-1]
    return [(kind, Path(path)) for kind, path in map(json.loads, reversed(whole_lines))]
