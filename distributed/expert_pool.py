"""The learner's side of its experts: it asks them for batches, and goes on when one fails."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayError, RayTaskError

from ..algorithms.batches import SimilarityBatch
from ..algorithms.encoder.encoder import Encoder
from ..algorithms.episodes import Rollout
from ..core.errors import UserCodeError, WayfoldError
from ..core.progress import log
from ..envs.factory import EnvSource
from ..experts.expert import Expert
from ..experts.reward import RewardQuery
from .cluster import Cluster, live_nodes, on_node
from .expert_actor import ExpertActor, Heartbeat
from .serialisation import PickledWithModules, fetch
from .versions import VersionError

# One expert's actor, as the learner holds it: started, watched, and started again.

Send = Callable[[Any], Any]
"""Calls one method of an actor, and gives the reply's reference."""


class ExpertHandle:
    """A new actor first repeats all that the last one did, and so goes on just as it would have."""

    def __init__(
        self, name: str, expert: Expert | str, source: EnvSource, seed: list[int], cluster: Cluster
    ) -> None:
        self.name, self.resource, self._cluster = name, "", cluster
        if isinstance(expert, str):
            expert, _, self.resource = expert.partition("@")
        self._parcels, self._seed = (PickledWithModules(expert), PickledWithModules(source)), seed
        self.actor: Any = None
        self._log: Any = None
        self.fingerprint: str | None = None
        """Of its code, as its first actor found it."""
        self.is_pinned = False
        """To the learner's node, where it finds what the others lack."""
        self.past: list[Send] = []
        self.pending: deque[Any] = deque()
        self.is_opening = False
        self.failures = self.misses = 0
        self._pulse = Heartbeat(cluster.options.deadline)
        self._last_beat: bytes | None = None
        self.heard_at = 0.0

    @property
    def has_begun(self) -> bool:
        return self._last_beat is not None

    def send(self, send: Send | None) -> None:
        if self.actor is None:
            self._start()
        if send:
            self.pending.append(send(self.actor))
        self.heard_at = time.monotonic()

    def listen(self) -> None:
        if (beat := self._pulse.read()) != self._last_beat:
            self._last_beat, self.heard_at = beat, time.monotonic()

    def with_log(self, cause: str) -> str:
        """The cause of a fault, and where the expert's owner finds out more."""
        try:
            return f"{cause} Its output and its errors are in {ray.get(self._log, timeout=0)}."
        except RayError:  # Its process never got as far as opening the log.
            return cause

    def stop(self) -> None:
        if self.actor is not None:
            ray.kill(self.actor)
            self._pulse.forget()
        self.actor, self._last_beat = None, None
        self.pending.clear()

    def _start(self) -> None:
        # No CPU is reserved, or more experts than cores would wait for ever.
        options: dict[str, Any] = {"num_cpus": 0, "scheduling_strategy": "SPREAD"}
        if self.resource:
            options["resources"] = {self.resource: 0.001}
            self._cluster.require(
                options["resources"],
                f"no node has the Ray resource {self.resource}. Start its node with "
                f"""--resources='{{"{self.resource}": 1}}', or leave out @{self.resource}.""",
            )
        elif self.is_pinned:
            options["scheduling_strategy"] = on_node(ray.get_runtime_context().get_node_id())
        self.actor = ray.remote(ExpertActor).options(**options).remote()
        self._log = self.actor.open_log.remote(self.name)
        opened = self.actor.open.remote(self._log, *self._parcels, self._seed, self._pulse)
        self.pending.append(opened)
        self.is_opening = True
        self.pending.extend(send(self.actor) for send in self.past)


MAX_FAILURES = 3
"""In a row, before an expert is dropped."""
MAX_MISSES = 2
"""Of the deadline, in all."""
SECONDS_BETWEEN_CHECKS = 0.5

_ENDED = (
    "its process ended. Check that its node is up, and that its module, its judge and the "
    "environment neither exit nor run out of memory."
)
_OUTCOMES = {
    "restarted": "was restarted, and lost nothing",
    "skipped": "was skipped once, so this run may differ from others of its seed",
    "dropped": "was dropped, and the job went on without it",
}

Record = Callable[[dict[str, str]], None]
"""Takes an `expert` and an `event`, with its `host` or a `warning`."""


class ExpertPool:
    def __init__(self, cluster: Cluster, record: Record, needed: Sequence[str] | None) -> None:
        self.seats: dict[str, ExpertHandle] = {}
        self._cluster, self._record, self._needed = cluster, record, needed
        self._causes: dict[str, str] = {}

    @property
    def actors(self) -> dict[str, Any]:
        return {name: seat.actor for name, seat in self.seats.items()}

    @property
    def fingerprints(self) -> dict[str, str]:
        """Of the code of the experts that were given by name."""
        return {name: seat.fingerprint for name, seat in self.seats.items() if seat.fingerprint}

    def sample(self, steps: int, *, explore: bool = True) -> dict[str, SimilarityBatch]:
        """A fresh batch of at least `steps` steps from each expert."""
        return self.call(lambda actor: actor.sample.remote(steps, explore))

    def judge(self, walks: Sequence[Rollout], *, adding: bool) -> dict[str, SimilarityBatch]:
        """Each expert's batch of these walks, and with `adding` also of those sent before."""
        parcel = PickledWithModules([*walks])
        return self.call(lambda actor: actor.judge.remote(parcel, adding), made_up=True)

    def guide(self, encoder: Encoder) -> None:
        self.call(lambda actor: actor.follow.remote(encoder), made_up=True)

    def holds_reward(self) -> dict[str, bool]:
        return self._gather([*self.seats], lambda actor: actor.holds_reward.remote())

    def pay(self, name: str, claims: list[RewardQuery]) -> list[np.ndarray]:
        return self._gather([name], lambda actor: actor.pay.remote(claims))[name]

    def dismiss(self, *, but: str | None = None) -> None:
        for name in [name for name in self.seats if name != but]:
            self.seats.pop(name).stop()
        for seat in self.seats.values():
            seat.past.clear()  # Paying does not depend on it.

    def call(self, send: Send, *, made_up: bool = False) -> dict[str, Any]:
        """The experts work at once. Their replies keep one order, so one seed gives one result.

        With `made_up`, a skipped expert still does it later, since later calls build on it.
        """
        replies = self._gather([*self.seats], send)
        for name, seat in self.seats.items():
            if made_up or name in replies:
                seat.past.append(send)
        return replies

    def open(self) -> None:
        """They start in any order, and are recorded in their own."""
        names, record = [*self.seats], self._record
        rows: list[dict[str, Any]] = []
        self._record = rows.append
        try:
            self._gather(names, None)
        finally:
            self._record = record
        for row in sorted(rows, key=lambda row: names.index(row["expert"])):
            record(row)

    def _gather(self, names: list[str], send: Send | None) -> dict[str, Any]:
        replies: dict[str, Any] = {}
        busy = {name: self.seats[name] for name in names}
        for seat in [*busy.values()]:
            self._send(seat, send, busy)
        check_at = time.monotonic() + SECONDS_BETWEEN_CHECKS
        while busy:
            heads = {seat.pending[0]: seat for seat in busy.values()}
            for reference in ray.wait([*heads], timeout=SECONDS_BETWEEN_CHECKS)[0]:
                self._take(heads[reference], send, busy, replies)
            if time.monotonic() >= check_at:
                for seat in self._silent(busy):
                    self._miss(seat, send, busy, replies)
                check_at = time.monotonic() + SECONDS_BETWEEN_CHECKS
        if not replies and (left := [name for name in names if name in self.seats]):
            return self._gather(left, send)
        return {name: replies[name] for name in names if name in replies}

    def _send(self, seat: ExpertHandle, send: Send | None, busy: dict[str, ExpertHandle]) -> None:
        try:
            seat.send(send)
        except WayfoldError as error:
            if not (seat.failures or seat.misses):
                raise WayfoldError(f"Expert {seat.name}: {error}") from None
            self._drop(seat, str(error), busy)

    def _take(
        self,
        seat: ExpertHandle,
        send: Send | None,
        busy: dict[str, ExpertHandle],
        replies: dict[str, Any],
    ) -> None:
        was_opening, seat.is_opening = seat.is_opening, False
        try:
            reply = fetch(seat.pending.popleft())
        except WayfoldError as error:
            may_be_the_node = was_opening and not isinstance(error, VersionError)
            if may_be_the_node and not (seat.resource or seat.is_pinned) and len(live_nodes()) > 1:
                seat.stop()
                seat.is_pinned = True
                self._send(seat, send, busy)
            # What breaks the rules, or cannot be imported, would do so again.
            elif isinstance(error, UserCodeError) and not (was_opening and send is None):
                self._fail(seat, str(error), send, busy)
            else:
                raise WayfoldError(f"Expert {seat.name}: {seat.with_log(str(error))}") from None
        except RayTaskError:
            raise
        except RayError:
            self._fail(seat, _ENDED, send, busy)
        else:
            seat.heard_at = time.monotonic()
            if was_opening:
                self._note_start(seat, *reply)
            if not seat.pending:
                replies[seat.name], seat.failures = reply, 0
                del busy[seat.name]
                if cause := self._causes.pop(seat.name, None):
                    self._warn(seat, "restarted", cause)

    def _note_start(self, seat: ExpertHandle, host: str, fingerprint: str) -> None:
        if seat.fingerprint not in (None, fingerprint):
            raise WayfoldError(
                f"Expert {seat.name} was restarted, and its code has changed since the job began. "
                "Undo the change and add `resume=True`, or start afresh with `overwrite=True`."
            )
        seat.fingerprint = fingerprint
        self._record({"expert": seat.name, "event": "started", "host": host})

    def _silent(self, busy: dict[str, ExpertHandle]) -> list[ExpertHandle]:
        for seat in busy.values():
            was_begun = seat.has_begun
            seat.listen()
            # Many processes on few cores start one after another.
            for other in busy.values() if seat.has_begun and not was_begun else ():
                other.heard_at = other.heard_at if other.has_begun else seat.heard_at
        since = time.monotonic() - self._cluster.options.deadline
        late = [seat for seat in busy.values() if seat.heard_at < since]
        return [seat for seat in late if not ray.wait([seat.pending[0]], timeout=0)[0]]

    def _fail(
        self, seat: ExpertHandle, cause: str, send: Send | None, busy: dict[str, ExpertHandle]
    ) -> None:
        cause = seat.with_log(cause)
        seat.stop()
        seat.failures += 1
        if seat.failures >= MAX_FAILURES:
            self._drop(seat, cause, busy)
        else:
            self._causes[seat.name] = cause
            self._send(seat, send, busy)

    def _miss(
        self,
        seat: ExpertHandle,
        send: Send | None,
        busy: dict[str, ExpertHandle],
        replies: dict[str, Any],
    ) -> None:
        cause = seat.with_log(
            f"it gave no sign of life for {self._cluster.options.deadline:g} s. If it is only "
            "slow, raise cluster.deadline in a `config=` file."
        )
        seat.stop()
        seat.misses += 1
        if seat.misses >= MAX_MISSES:
            self._drop(seat, cause, busy)
        elif send and (replies or len(busy) > 1) and seat.name not in (self._needed or ()):
            del busy[seat.name]
            self._warn(seat, "skipped", cause)
        else:
            self._causes[seat.name] = cause
            self._send(seat, send, busy)

    def _drop(self, seat: ExpertHandle, cause: str, busy: dict[str, ExpertHandle]) -> None:
        del busy[seat.name], self.seats[seat.name]
        if seat.name in self._needed if self._needed is not None else not self.seats:
            raise WayfoldError(f"Expert {seat.name}: {cause}")
        self._warn(seat, "dropped", cause)

    def _warn(self, seat: ExpertHandle, event: str, cause: str) -> None:
        warning = f"Expert {seat.name} {_OUTCOMES[event]}: {cause}"
        log.warning("%s", warning)
        self._record({"expert": seat.name, "event": event, "warning": warning})


@contextmanager
def start_expert_pool(
    experts: Mapping[str, Expert | str],
    source: EnvSource,
    seed: list[int],
    cluster: Cluster | None = None,
    record: Record = lambda _: None,
    needed: Sequence[str] | None = None,
) -> Iterator[ExpertPool]:
    """An actor for each expert, given as an object or as `module:name[@RESOURCE]`.

    The job cannot go on without those that are `needed`. Unset, it needs any one.
    """
    cluster = cluster or Cluster()
    panel = ExpertPool(cluster, record, needed)
    try:
        for number, (name, expert) in enumerate(experts.items()):
            panel.seats[name] = ExpertHandle(name, expert, source, [*seed, number], cluster)
        panel.open()
        yield panel
    finally:
        panel.dismiss()
