"""Keeping what an expert prints or raises in a file on its own machine, for its owner alone.

Ray would otherwise copy a worker's output to its own logs and to the learner's terminal, and send
the whole traceback of an exception to the learner.
"""

import os
import re
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import ParamSpec, TypeVar

from ..errors import ExpertCodeError, UserCodeError, WayfoldError, public_type

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")

MAX_BYTES = 10_000_000
"""A larger log is set aside when the expert next starts, in place of the one before."""


def redirect_output(expert: str) -> Path:
    """Send all that this process and its children write to the expert's log, and give its path."""
    stem = re.sub(r"[^\w.]+", "-", expert, flags=re.ASCII).strip("-.")[:100] or "expert"
    try:
        descriptor, path = _open_in_cache(stem)
    except (OSError, RuntimeError):  # The home folder is read-only, or there is none.
        # A command's own TMPDIR is removed when it ends, and RAY_TMPDIR is not.
        descriptor, name = tempfile.mkstemp(
            ".log", f"wayfold-{stem}-", os.environ.get("RAY_TMPDIR")
        )
        path = Path(name)
    for number, stream in ((1, sys.stdout), (2, sys.stderr)):
        stream.flush()
        os.dup2(descriptor, number)
    # Each line is written at once, since the process is killed when its work is done.
    sys.stdout = sys.stderr = os.fdopen(descriptor, "a", 1, "utf-8", "backslashreplace")
    print(f"--- {expert} started at {time.strftime('%Y-%m-%d %H:%M:%S %z')}")
    return path


def keeping_errors(method: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """Print an exception's traceback to the log, and raise only what the learner may know."""

    @wraps(method)
    def guarded(*arguments: Arguments.args, **options: Arguments.kwargs) -> Value:
        try:
            return method(*arguments, **options)
        except BaseException as error:
            traceback.print_exc()
            public = _public(error)
        raise public  # Outside the handler, so that it does not carry the first as its context.

    return guarded


def _public(error: BaseException) -> WayfoldError:
    if isinstance(error, ExpertCodeError):
        return UserCodeError(error.public)
    if isinstance(error, WayfoldError):
        return type(error)(str(error))
    return UserCodeError(f"Its process raised {public_type(error)}.")


def _open_in_cache(stem: str) -> tuple[int, Path]:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    path = cache / "wayfold" / "experts" / f"{stem}.log"
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    if path.exists() and path.stat().st_size > MAX_BYTES:
        path.replace(path.with_suffix(".old.log"))
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    os.fchmod(descriptor, 0o600)
    return descriptor, path
