"""The learner's side of its experts: it asks them for batches, and goes on when one fails."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayError, RayTaskError

from ..algorithms.encoder.encoder import Encoder
from ..algorithms.experts.batch import SimilarityBatch
from ..algorithms.experts.episode import Walk
from ..algorithms.experts.expert import Expert
from ..algorithms.experts.reward import Claim
from ..envs.source import EnvSource
from ..errors import UserCodeError, WayfoldError
from ..progress import log
from .cluster import Cluster, live_nodes
from .parcel import Parcel, fetch
from .seat import Seat, Send
from .versions import VersionError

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


class Panel:
    def __init__(self, cluster: Cluster, record: Record, needed: Sequence[str] | None) -> None:
        self.seats: dict[str, Seat] = {}
        self._cluster, self._record, self._needed = cluster, record, needed
        self._causes: dict[str, str] = {}

    @property
    def actors(self) -> dict[str, Any]:
        return {name: seat.actor for name, seat in self.seats.items()}

    @property
    def fingerprints(self) -> dict[str, str]:
        """Of the code of the experts that were given by name."""
        return {name: seat.fingerprint for name, seat in self.seats.items() if seat.fingerprint}

    def ask(self, steps: int, *, explore: bool = True) -> dict[str, SimilarityBatch]:
        """A fresh batch of at least `steps` steps from each expert."""
        return self.call(lambda actor: actor.sample.remote(steps, explore))

    def judge(self, walks: Sequence[Walk], *, adding: bool) -> dict[str, SimilarityBatch]:
        """Each expert's batch of these walks, and with `adding` also of those sent before."""
        parcel = Parcel([*walks])
        return self.call(lambda actor: actor.judge.remote(parcel, adding), made_up=True)

    def guide(self, encoder: Encoder) -> None:
        self.call(lambda actor: actor.follow.remote(encoder), made_up=True)

    def holds_reward(self) -> dict[str, bool]:
        return self._gather([*self.seats], lambda actor: actor.holds_reward.remote())

    def pay(self, name: str, claims: list[Claim]) -> list[np.ndarray]:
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

    def _send(self, seat: Seat, send: Send | None, busy: dict[str, Seat]) -> None:
        try:
            seat.send(send)
        except WayfoldError as error:
            if not (seat.failures or seat.misses):
                raise WayfoldError(f"Expert {seat.name}: {error}") from None
            self._drop(seat, str(error), busy)

    def _take(
        self, seat: Seat, send: Send | None, busy: dict[str, Seat], replies: dict[str, Any]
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

    def _note_start(self, seat: Seat, host: str, fingerprint: str) -> None:
        if seat.fingerprint not in (None, fingerprint):
            raise WayfoldError(
                f"Expert {seat.name} was restarted, and its code has changed since the job began. "
                "Undo the change and add --resume, or start afresh with --overwrite."
            )
        seat.fingerprint = fingerprint
        self._record({"expert": seat.name, "event": "started", "host": host})

    def _silent(self, busy: dict[str, Seat]) -> list[Seat]:
        for seat in busy.values():
            was_begun = seat.has_begun
            seat.listen()
            # Many processes on few cores start one after another.
            for other in busy.values() if seat.has_begun and not was_begun else ():
                other.heard_at = other.heard_at if other.has_begun else seat.heard_at
        since = time.monotonic() - self._cluster.settings.deadline
        late = [seat for seat in busy.values() if seat.heard_at < since]
        return [seat for seat in late if not ray.wait([seat.pending[0]], timeout=0)[0]]

    def _fail(self, seat: Seat, cause: str, send: Send | None, busy: dict[str, Seat]) -> None:
        cause = seat.with_log(cause)
        seat.stop()
        seat.failures += 1
        if seat.failures >= MAX_FAILURES:
            self._drop(seat, cause, busy)
        else:
            self._causes[seat.name] = cause
            self._send(seat, send, busy)

    def _miss(
        self, seat: Seat, send: Send | None, busy: dict[str, Seat], replies: dict[str, Any]
    ) -> None:
        cause = seat.with_log(
            f"it gave no sign of life for {self._cluster.settings.deadline:g} s. If it is only "
            "slow, raise cluster.deadline in a --config file."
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

    def _drop(self, seat: Seat, cause: str, busy: dict[str, Seat]) -> None:
        del busy[seat.name], self.seats[seat.name]
        if seat.name in self._needed if self._needed is not None else not self.seats:
            raise WayfoldError(f"Expert {seat.name}: {cause}")
        self._warn(seat, "dropped", cause)

    def _warn(self, seat: Seat, event: str, cause: str) -> None:
        warning = f"Expert {seat.name} {_OUTCOMES[event]}: {cause}"
        log.warning("%s", warning)
        self._record({"expert": seat.name, "event": event, "warning": warning})


@contextmanager
def convened(
    experts: Mapping[str, Expert | str],
    source: EnvSource,
    seed: list[int],
    cluster: Cluster | None = None,
    record: Record = lambda _: None,
    needed: Sequence[str] | None = None,
) -> Iterator[Panel]:
    """An actor for each expert, given as an object or as `module:name[@RESOURCE]`.

    The job cannot go on without those that are `needed`. Unset, it needs any one.
    """
    cluster = cluster or Cluster()
    panel = Panel(cluster, record, needed)
    try:
        for number, (name, expert) in enumerate(experts.items()):
            panel.seats[name] = Seat(name, expert, source, [*seed, number], cluster)
        panel.open()
        yield panel
    finally:
        panel.dismiss()
