"""One learner's session, in a process of its own on the owner's machine.

Only this process imports the expert's module and reads the learner's messages. So a judge that
hangs or crashes, or a message that exhausts the memory, costs one session and not the server.
"""

import hmac
import json
import math
import socket
import struct
import sys
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any

import cloudpickle
import numpy as np

from ..algorithms.batches import UNJUDGED, SimilarityBatch
from ..algorithms.episodes import Rollout
from ..core.errors import WayfoldError
from ..envs.factory import CheckedEnv, EnvSource
from ..experts.client import (
    ComputeRewards,
    Connect,
    HasReward,
    JudgeRollouts,
    Request,
    StoredBatches,
)
from ..experts.episode_sources import rollouts_to_batch
from ..experts.expert import Expert
from ..experts.worker import ExpertWorker, expert_fingerprint, import_expert
from .messages import MessageFormat, OpenSession, Refusal, describe_space

HEADER = struct.Struct("!II")
"""Between the server and a session's process: the sizes of a JSON note and of a message."""
SECONDS_PER_BEAT = 0.1
OBSERVATIONS_PER_STEP = 50
"""A call of a reward function counts as one step, and one more for this many that it reads."""
FAILED = "its owner's code failed. The cause is shown on the owner's side alone."
"""All that a learner is told of any fault of the expert or the environment."""

Note = dict[str, Any]
"""What a reply holds, in the words of the owner's log."""


@dataclass(frozen=True)
class SessionSettings:
    expert: Expert | str
    source: EnvSource
    shares_rewards: bool
    min_step_seconds: float
    seed: int
    fingerprint_key: bytes


class CallTimer:
    """Hides how long the owner's code takes, which may depend on what it computes.

    A reply is held back as if each step had taken `least` seconds or, if they took longer on
    average, the next of twice, four times, eight times that and so on.
    """

    def __init__(self, least: float, beat: Callable[[], None]) -> None:
        self._least, self._beat = least, beat
        self._steps = self._seconds = 0.0

    def timed(
        self, function: Callable[..., Any], steps: Callable[..., float]
    ) -> Callable[..., Any]:
        """Wrap a function. `steps` says, from a call's arguments, how many steps it counts as."""

        @wraps(function)
        def with_timer(*args: Any, **kwargs: Any) -> Any:
            self._steps += steps(*args)
            began = time.perf_counter()
            value = function(*args, **kwargs)
            self._seconds += time.perf_counter() - began
            self._beat()
            return value

        return with_timer

    def hold_back(self) -> None:
        """Wait out what is left of the time that is allowed for the calls since the last wait."""
        allowed, seconds = self._least * max(self._steps, 1), self._seconds
        self._steps = self._seconds = 0.0
        if not (allowed and seconds):
            return
        allowed *= 2 ** max(0, math.ceil(math.log2(seconds / allowed)))
        until = time.perf_counter() + allowed - seconds
        while (left := until - time.perf_counter()) > 1e-9:
            time.sleep(min(left, SECONDS_PER_BEAT))
            self._beat()


class Session:
    """Turns each of a learner's messages into the bytes that may leave, or raises `Refusal`."""

    def __init__(self, settings: SessionSettings, beat: Callable[[], None] = lambda: None) -> None:
        self._settings, expert = settings, import_expert(settings.expert)
        self.has_reward = expert.reward is not None
        self._shares_rewards = self.has_reward and settings.shares_rewards
        # An owner who shares the rewards has nothing to hide by waiting.
        self._timer = CallTimer(0 if self._shares_rewards else settings.min_step_seconds, beat)
        # A judge's time is charged to the steps that it judges.
        steps = _steps_of_reward_call if self.has_reward else lambda *_: 0
        self._expert = expert.wrapped(partial(self._timer.timed, steps=steps))
        # The learner watches the beats, so the environment needs no deadline of its own.
        self._env = env = replace(settings.source, deadline=None).make()
        self._spaces = env.observation_space, env.action_space
        self._format = MessageFormat(self._spaces, env.reset(seed=0)[0])
        timed = partial(self._timer.timed, steps=lambda *_: 1)
        vars(env).update(step=timed(env.step), reset=timed(env.reset))
        self._worker: ExpertWorker | None = None
        self._last_rows = 0

    def answer(self, message: bytes) -> tuple[bytes, Note]:
        """Return the reply, and the note on it. A fault of the owner's code is raised as it is."""
        try:
            request = self._format.read_request(message)
        except WayfoldError as error:
            raise Refusal(Refusal.MISTAKE, str(error)) from None
        reply = self._reply(request)
        note: Note = {"request": type(request).__name__}
        if isinstance(reply, SimilarityBatch):
            is_appended = isinstance(request, JudgeRollouts) and request.append
            earlier = self._last_rows if is_appended and reply.group_count else 0
            note |= {"steps": len(reply.groups) - earlier, "groups": reply.group_count}
            self._last_rows = len(reply.groups) if reply.group_count else 0
        elif isinstance(request, ComputeRewards):
            note |= dict.fromkeys(("steps", "rewards"), sum(map(len, reply)))
        elif isinstance(reply, str | bool):
            note["reply"] = reply
        self._timer.hold_back()
        return self._format.write_reply(request, reply), note

    def _reply(self, request: Request[Any]) -> Any:
        match request, self._worker:
            case OpenSession() as opening, None:
                return self._open(opening)
            case (OpenSession() | Connect() | StoredBatches(), _) | (_, None):
                raise Refusal(Refusal.MISTAKE, "A message came out of turn.")
            case HasReward(), _:
                return self._shares_rewards
            case ComputeRewards(), _ if not self._shares_rewards:
                raise Refusal(Refusal.MISTAKE, "Its owner shares no rewards.")
        assert self._worker is not None
        if isinstance(request, JudgeRollouts):
            replayed = [*map(self._replay, request.rollouts)]
            if not all(replayed):
                return self._unjudged(request)
            request = replace(request, rollouts=[*filter(None, replayed)])
        return self._worker.answer(request)

    def _open(self, request: OpenSession) -> str:
        names = "observations", "actions"
        for name, own, theirs in zip(
            names, map(describe_space, self._spaces), request.spaces, strict=True
        ):
            if own != theirs:
                raise Refusal(
                    Refusal.MISTAKE,
                    f"The server's environment has the {name} {own:.200}, and the learner's has "
                    f"{theirs:.200}. Give both sides the same `env=` and env_options.",
                )
        settings = self._settings
        self._env = CheckedEnv(self._env, request.max_episode_steps, deadline=None)
        rng = np.random.default_rng([*request.seed, *filter(None, [settings.seed])])
        self._worker = ExpertWorker.with_simulator(self._expert, self._env, rng)
        # Keyed, since a plain hash would let the learner confirm a guess of the code.
        code = expert_fingerprint(settings.expert) + settings.source.fingerprint
        return hmac.digest(settings.fingerprint_key, code.encode(), "sha256")[:16].hex()

    def _replay(self, sent: Rollout) -> Rollout | None:
        """Play the learner's seed and actions. Returns None if that gives another episode."""
        rollout = Rollout.begin(self._env, sent.seed)
        while not rollout.ended and rollout.steps < sent.steps:
            rollout.step(self._env, sent.episode.actions[rollout.steps])
        layouts = self._format.layouts
        return rollout if np.array_equal(rollout.rows(layouts)[0], sent.rows(layouts)[0]) else None

    def _unjudged(self, request: JudgeRollouts) -> SimilarityBatch:
        groups = np.full(sum(each.steps + 1 for each in request.rollouts), UNJUDGED, np.int32)
        return rollouts_to_batch(request.rollouts, self._format.layouts, groups)


def _steps_of_reward_call(observations: list[Any], *_: Any) -> float:
    return 1 + len(observations) / OBSERVATIONS_PER_STEP


def run_session(descriptor: int) -> None:
    """The program of a session's process. It talks to the server through this socket."""
    channel = socket.socket(fileno=descriptor).makefile("rwb")
    beat_due = 0.0

    def receive() -> bytes:
        return channel.read(HEADER.unpack(channel.read(HEADER.size))[1])

    def send(note: Note, message: bytes = b"") -> None:
        text = json.dumps(note).encode()
        channel.writelines([HEADER.pack(len(text), len(message)), text, message])
        channel.flush()

    def beat() -> None:
        nonlocal beat_due
        if (now := time.monotonic()) >= beat_due:
            beat_due = now + SECONDS_PER_BEAT
            send({})

    with suppress(OSError, struct.error):  # The server has gone.
        # This is the one pickle. It comes from the owner's own server, before any learner's bytes.
        settings = receive()
        try:
            session = Session(cloudpickle.loads(settings), beat)
        except Exception as error:
            return send({"error": _cause(error)})
        send({"has_reward": session.has_reward})
        while True:
            message = receive()
            try:
                reply, note = session.answer(message)
            except Refusal as refusal:
                return send({"refusal": [refusal.kind, refusal.reason]})
            except Exception as error:
                traceback.print_exc(file=sys.stderr)
                return send({"error": _cause(error)})
            send(note, reply)


def _cause(error: Exception) -> str:
    return str(error) if isinstance(error, WayfoldError) else f"{type(error).__name__}: {error}"
