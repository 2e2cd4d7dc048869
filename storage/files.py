"""Atomic writes, file permissions, and the check of a stored format's version."""

import os
import re
import secrets
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from ..core.errors import WayfoldError
from .leftovers import record

OWNER_ONLY = 0o700
"""The mode of a personal folder, and the mask for that of a personal file."""

_SCRATCH_NAME = re.compile(r"\.(.+)\.\d+\.partial")
_guards: dict[Path, Callable[[Path], bool]] = {}


@contextmanager
def whole_file(path: Path, *, personal: bool = False) -> Iterator[Path]:
    """Yield a scratch path to write to, which becomes `path` only if the block succeeds.

    Missing folders are made. A file that is replaced keeps its permissions, and a symbolic link
    is followed. A `personal` file is readable by its owner alone from its first byte.
    """
    if guard := _guards.get(path.parent):
        personal |= guard(path)
    if path.exists() and not path.is_file():
        raise WayfoldError(f"{path} is not an ordinary file. Choose another `out=`.")
    path = Path(os.path.realpath(path))
    # The name is cut so that the scratch name is within the file system's limit too.
    scratch = path.with_name(f".{path.name[:50]}.{secrets.randbelow(10**12)}.partial")
    with new_folders(path.parent):
        record("scratch file", scratch)
        try:
            scratch.touch(0o600 if personal or path.exists() else 0o666, exist_ok=False)
            yield scratch
            with scratch.open("rb+") as written:
                os.fsync(written.fileno())
            if path.exists():
                copy_permissions(path, scratch, personal=personal)
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)


def write_whole(path: Path, content: str | bytes) -> None:
    with whole_file(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def target_of_scratch(name: str) -> str | None:
    """If `name` is one of `whole_file`'s scratch names, the name that it was to become."""
    match = _SCRATCH_NAME.fullmatch(name)
    return match[1] if match else None


@contextmanager
def guarding(folder: Path, guard: Callable[[Path], bool]) -> Iterator[None]:
    """Call `guard` before each write to `folder`. It may refuse, and says if a file is personal."""
    _guards[folder] = guard
    try:
        yield
    finally:
        _guards.pop(folder, None)


@contextmanager
def new_folders(folder: Path) -> Iterator[None]:
    """Make `folder` and its missing parents. If the block fails, remove those that are empty."""
    missing = list(takewhile(lambda path: not os.path.lexists(path), [folder, *folder.parents]))
    try:
        for path in reversed(missing):
            record("new folder", path)
            path.mkdir(exist_ok=True)
        yield
    except BaseException:
        for path in missing:
            remove_if_empty(path)
        raise


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def copy_permissions(old: Path, new: Path, *, personal: bool) -> None:
    """Give `new` the mode and, as far as this user may, the owner and the group of `old`."""
    status = old.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):
            os.chown(new, owner, group)
    mode = stat.S_IMODE(status.st_mode)
    if new.stat().st_gid != status.st_gid:
        mode &= ~stat.S_IRWXG  # The old group's rights must not pass to another group.
    _set_mode(new, mode & OWNER_ONLY if personal else mode)


def restrict_to_owner(path: Path) -> None:
    _set_mode(path, path.stat().st_mode & OWNER_ONLY)


def _set_mode(path: Path, mode: int) -> None:
    with suppress(PermissionError):  # FAT and some network file systems have no modes to set.
        path.chmod(mode)


def check_format(path: Path, found: object, supported: int) -> None:
    if found != supported:
        raise WayfoldError(
            f"{path} has format {found}, and this wayfold reads format {supported}. "
            "Upgrade wayfold to open it."
        )
