"""Calling an environment's code so that a call that hangs ends with a message.

In the main thread, a watchdog thread interrupts a late call with a signal, so that a call costs
almost nothing and the environment runs where it expects to. No signal can interrupt another
thread, so there the call runs in a helper thread, which is abandoned if it is late.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from ..core.errors import WayfoldError
from ..core.progress import log

Value = TypeVar("Value")

SECONDS_PER_TICK = 0.2
GRACE_SECONDS = 3
"""A call that outlasts its interruptions by this long is stuck in compiled code."""


class HangError(WayfoldError):
    """A call of the environment did not return in time."""


class _Call(NamedTuple):
    """A call in progress: its description for the message, and the time that it may take."""

    what: str
    seconds: float

    @property
    def message(self) -> str:
        return (
            f"{self.what} did not return within {self.seconds:g} s. Fix the environment, or if "
            "it is only slow, raise cluster.deadline in a `config=` file."
        )


def within(
    seconds: float | None, what: str, function: Callable[..., Value], *arguments: Any
) -> Value:
    """Return `function(*arguments)`, or raise a HangError about `what` after `seconds`."""
    if seconds is None:
        return function(*arguments)
    is_main = threading.current_thread() is threading.main_thread()
    return (_WATCHDOG if is_main else _HELPER).run(_Call(what, seconds), function, arguments)


def exit_when_stuck() -> None:
    """Allow a call that cannot be interrupted to end this process, which must be wayfold's own."""
    _WATCHDOG.may_exit = True


class _DeadlinePassed(BaseException):
    """Raised inside a late call. An `except Exception` in the environment does not catch it."""


class _Watchdog:
    """Runs calls in the main thread, and interrupts a late one with a signal."""

    def __init__(self) -> None:
        self.may_exit = False
        self._running: _Call | None = None
        self._late: _Call | None = None
        self._thread = threading.Thread()

    def run(self, call: _Call, function: Callable[..., Value], arguments: tuple[Any, ...]) -> Value:
        if not self._thread.is_alive():
            # SIGURG is ignored by default, and SIGALRM may be in use for the caller's time limit.
            signal.signal(signal.SIGURG, self._interrupt)
            self._thread = threading.Thread(target=self._watch, daemon=True)
            self._thread.start()
        outer = self._running
        try:
            try:
                self._running = call
                return function(*arguments)
            finally:
                self._running = outer
        except _DeadlinePassed:
            self._running = outer
            raise HangError(call.message) from None

    def _interrupt(self, *_: object) -> None:
        if self._running and self._running is self._late:
            raise _DeadlinePassed

    def _watch(self) -> None:
        """Count ticks rather than read a clock, so that a suspended process's call is not late."""
        previous, ticks = None, 0
        while True:
            time.sleep(SECONDS_PER_TICK)
            call = self._running
            previous, ticks = call, ticks + 1 if call is previous else 0
            if call is None or (overdue := ticks * SECONDS_PER_TICK - call.seconds) < 0:
                continue
            self._late = call
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
            if GRACE_SECONDS <= overdue < GRACE_SECONDS + SECONDS_PER_TICK:
                if self.may_exit:
                    print(f"wayfold: {call.message}", file=sys.stderr, flush=True)
                    os._exit(2)
                log.error("%s It cannot be interrupted, so end this process.", call.message)


class _HelperThread(threading.local):
    """Runs calls in one helper thread per caller, as environments may keep thread-local state."""

    _queue: SimpleQueue[Any] | None = None

    def run(self, call: _Call, function: Callable[..., Value], arguments: tuple[Any, ...]) -> Value:
        if self._queue is None:
            self._queue = SimpleQueue()
            # A ThreadPoolExecutor would wait at the program's exit for a call that hangs.
            threading.Thread(target=_serve, args=[self._queue], daemon=True).start()
        future: Future[Value] = Future()
        self._queue.put((future, function, arguments))
        if not wait([future], call.seconds).done:
            self._queue = None
            raise HangError(call.message)
        return future.result()


def _serve(queue: SimpleQueue[Any]) -> None:
    """Run the queued calls one after another, for as long as the program lives."""
    while True:
        future, function, arguments = queue.get()
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)


_WATCHDOG, _HELPER = _Watchdog(), _HelperThread()
