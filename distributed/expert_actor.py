"""The Ray actors that stand for experts. Neither needs torch.

`ServerActor` holds the connection to an owner's server. `ExpertActor` runs an expert itself, and
alone imports the expert's module.

Ray would copy a worker's output to its own logs and to the learner's terminal, and send the whole
traceback of an exception to the learner. To keep both private, the actor writes them to a log on
its own machine that only its owner can read.
"""

import os
import re
import socket
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np

from ..core.errors import ExpertCodeError, UserCodeError, WayfoldError, blaming_expert, public_type
from ..envs.factory import EnvSource
from ..experts.client import Request
from ..experts.expert import Expert
from ..experts.worker import ExpertWorker, expert_fingerprint, import_expert
from ..serving.invitations import ServedExpert
from .ray_private import put_value
from .serialisation import PickledWithModules
from .versions import own_version

EPISODES_AT_ONCE = 8
"""With runners, an expert plays this many episodes at a time, however many runners there are."""
MAX_LOG_BYTES = 10_000_000
"""A larger log is renamed when the expert next starts, and replaces the previous old log."""


class Heartbeat:
    """Lets the learner tell an expert that hangs from one that has much to do.

    The actor changes the value of `key` in Ray's key-value store whenever the user's code returns.
    """

    def __init__(self, deadline: float) -> None:
        self.key, self._interval, self._due = uuid4().bytes, min(deadline / 10, 1.0), 0.0

    def beat(self) -> None:
        if (now := time.monotonic()) >= self._due:
            self._due = now + self._interval
            put_value(self.key, uuid4().bytes)

    def after(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function so that each of its calls ends with a beat."""

        @wraps(function)
        def with_beat(*args: Any, **kwargs: Any) -> Any:
            value = function(*args, **kwargs)
            self.beat()
            return value

        return with_beat


def _with_private_errors(method: Callable[..., Any]) -> Callable[..., Any]:
    """Print an exception's traceback to the log, and raise only what the learner may know."""

    @wraps(method)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        except BaseException as error:
            traceback.print_exc()
            public = _public_error(error)
        raise public  # Outside the handler, so that it does not carry the original as its context.

    return guarded


class ExpertActor:
    """An `ExpertWorker` in a process of its own. The learner calls the methods in this order."""

    def open_log(self, name: str) -> str:
        """Redirect the output before any of the expert's code runs, and return where it goes."""
        return f"{_redirect_output(name)} on {socket.gethostname()}"

    @_with_private_errors
    def start(
        self,
        log: str,
        pickled_expert: PickledWithModules[Expert | str],
        source: PickledWithModules[EnvSource],
        seed: list[int],
        heartbeat: Heartbeat,
    ) -> tuple[str, str]:
        """Import the expert. Returns the host's name, and the fingerprint of a named expert's code.

        `log` is the reply of `open_log`, so that Ray runs this only once the learner has that.
        """
        heartbeat.beat()
        given = pickled_expert.open(blaming_expert)
        expert = import_expert(given).wrapped(heartbeat.after)
        # The learner watches the heartbeat, so the environment needs no deadline of its own.
        opened = replace(source.open(), deadline=None)
        env, *more = envs = [
            opened.make() for _ in range(EPISODES_AT_ONCE if opened.on_runners else 1)
        ]
        for each in envs:
            vars(each).update(step=heartbeat.after(each.step), reset=heartbeat.after(each.reset))
        self._worker = ExpertWorker.with_simulator(expert, env, np.random.default_rng(seed), *more)
        return socket.gethostname(), expert_fingerprint(given) if isinstance(given, str) else ""

    @_with_private_errors
    def answer(self, request: Request[Any] | PickledWithModules[Request[Any]]) -> Any:
        return self._worker.answer(request if isinstance(request, Request) else request.open())


class ServerActor:
    """The learner's end of a session on an owner's server. It checks all that the server sends."""

    def start(
        self, expert: ServedExpert, seed: list[int], steps: int, wait: float, heartbeat: Heartbeat
    ) -> tuple[str, str]:
        """Open a session whose episodes last up to `steps`. Returns as `ExpertActor.start` does."""
        from ..serving.connection import ServerConnection  # aiohttp is slow to import.

        heartbeat.beat()
        invitation, self._is_open = expert.invitation, False
        self._connection = ServerConnection(
            invitation, expert.spaces, own_version(), heartbeat.beat
        )
        fingerprint, self._is_open = self._connection.open(seed, steps, wait), True
        return invitation.address, fingerprint

    def answer(self, request: Request[Any] | PickledWithModules[Request[Any]]) -> Any:
        if not self._is_open:
            return None  # The learner stops at the first error, and Ray would print any others.
        self._is_open = False
        reply = self._connection.ask(request if isinstance(request, Request) else request.open())
        self._is_open = True
        return reply


def _public_error(error: BaseException) -> WayfoldError:
    if isinstance(error, ExpertCodeError):
        return UserCodeError(error.public)
    if isinstance(error, WayfoldError):
        return type(error)(str(error))
    return UserCodeError(f"Its process raised {public_type(error)}.")


def _redirect_output(expert: str) -> Path:
    """Send all that this process and its children write to the expert's log. Returns its path."""
    stem = re.sub(r"[^\w.]+", "-", expert, flags=re.ASCII).strip("-.")[:100] or "expert"
    try:
        descriptor, path = _open_log_in_cache(stem)
    except (OSError, RuntimeError):  # The home folder is read-only, or there is none.
        # A command's own TMPDIR is removed when it ends, and RAY_TMPDIR is not.
        folder = os.environ.get("RAY_TMPDIR")
        descriptor, name = tempfile.mkstemp(".log", f"wayfold-{stem}-", folder)
        path = Path(name)
    for number, stream in ((1, sys.stdout), (2, sys.stderr)):
        stream.flush()
        os.dup2(descriptor, number)
    # Line-buffered, since the process is killed when its work is done.
    sys.stdout = sys.stderr = os.fdopen(descriptor, "a", 1, "utf-8", "backslashreplace")
    print(f"--- {expert} started at {time.strftime('%Y-%m-%d %H:%M:%S %z')}")
    return path


def _open_log_in_cache(stem: str) -> tuple[int, Path]:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    path = cache / "wayfold" / "experts" / f"{stem}.log"
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    if path.exists() and path.stat().st_size > MAX_LOG_BYTES:
        path.replace(path.with_suffix(".old.log"))
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    os.fchmod(descriptor, 0o600)
    return descriptor, path
