"""One expert's process. It alone imports the expert's module, and it needs no torch."""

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
from typing import Any, ParamSpec, TypeVar
from uuid import uuid4

import numpy as np
from ray.experimental import internal_kv

from ..algorithms.batches import SimilarityBatch
from ..algorithms.control.agent import Agent
from ..algorithms.encoder.encoder import Encoder
from ..algorithms.episodes import Rollout
from ..core.errors import ExpertCodeError, UserCodeError, WayfoldError, blaming_expert, public_type
from ..envs.factory import EnvSource
from ..experts.expert import Expert
from ..experts.reward import RewardQuery
from ..experts.worker import ExpertWorker, expert_fingerprint, find_expert
from .serialisation import PickledWithModules

# How the learner tells an expert that hangs from one with much to do.
#
# The expert's process changes a value in Ray's key-value store whenever the user's code returns.

_NAMESPACE = b"wayfold"


class Heartbeat:
    def __init__(self, deadline: float) -> None:
        self._key, self._pause, self._next = uuid4().bytes, min(deadline / 10, 1.0), 0.0

    def beat(self) -> None:
        if (now := time.monotonic()) >= self._next:
            self._next = now + self._pause
            internal_kv._internal_kv_put(self._key, uuid4().bytes, namespace=_NAMESPACE)

    def after(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(function)
        def beating(*arguments: Any, **options: Any) -> Any:
            answer = function(*arguments, **options)
            self.beat()
            return answer

        return beating

    def read(self) -> bytes | None:
        return internal_kv._internal_kv_get(self._key, namespace=_NAMESPACE)

    def forget(self) -> None:
        internal_kv._internal_kv_del(self._key, namespace=_NAMESPACE)


# Keeping what an expert prints or raises in a file on its own machine, for its owner alone.
#
# Ray would otherwise copy a worker's output to its own logs and to the learner's terminal, and send
# the whole traceback of an exception to the learner.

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


class ExpertActor:
    """Rewards leave only through `pay`, which is called for the expert of ``reward_of=`` alone."""

    def open_log(self, name: str) -> str:
        """Comes before any of the expert's code. Says where its output goes from now on."""
        return f"{redirect_output(name)} on {socket.gethostname()}"

    @keeping_errors
    def open(
        self,
        log: str,
        expert: PickledWithModules[Expert | str],
        source: PickledWithModules[EnvSource],
        seed: list[int],
        pulse: Heartbeat,
    ) -> tuple[str, str]:
        """Gives the name of its host, and the fingerprint of a named expert's code.

        It takes the reply of `open_log`, so that Ray runs it only once the learner has that.
        """
        pulse.beat()
        named = expert.open(blaming_expert)
        # The learner watches the pulse, so the environment needs no deadline of its own.
        found, env = find_expert(named), replace(source.open(), deadline=None).make()
        vars(env).update(step=pulse.after(env.step), reset=pulse.after(env.reset))
        self._desk = ExpertWorker.with_simulator(
            found.wrapped(pulse.after), env, np.random.default_rng(seed)
        )
        self._walks: list[Rollout] = []
        return socket.gethostname(), expert_fingerprint(named) if isinstance(named, str) else ""

    @keeping_errors
    def sample(self, steps: int, explore: bool) -> SimilarityBatch:
        self._walks = self._desk.collect(steps, explore=explore)
        return self._desk.judge(self._walks)

    @keeping_errors
    def judge(self, parcel: PickledWithModules[list[Rollout]], adding: bool) -> SimilarityBatch:
        """Walks that the learner took, in place of those held or in addition to them."""
        self._walks = [*(self._walks if adding else []), *parcel.open()]
        return self._desk.judge(self._walks)

    @keeping_errors
    def follow(self, guide: Encoder) -> None:
        self._desk.follow(Agent(guide, None))

    def holds_reward(self) -> bool:
        return self._desk.expert.reward is not None

    @keeping_errors
    def pay(self, claims: list[RewardQuery]) -> list[np.ndarray]:
        assert self._desk.expert.reward is not None
        return [self._desk.expert.reward.answer(claim) for claim in claims]
