"""Handling signals while a job runs inside the user's own program. The CLI has its supervisor."""

import mmap
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

SECONDS_BEFORE_REPEAT = 0.05
_DEFAULTS = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
    getattr(signal, "SIGHUP", signal.SIGTERM): signal.SIG_DFL,  # Windows has no SIGHUP.
}
_is_finishing = mmap.mmap(-1, 1)  # This byte is shared with the CLI's supervisor, which forks jobs.


@contextmanager
def interruptible() -> Iterator[None]:
    """Let the block clean up before Ctrl-C, SIGTERM or SIGHUP has its usual effect.

    The signal is remembered, because libraries lose the exception that it raises: numba turns it
    into a SystemError, DuckDB into an error of its own, and Python drops it inside a callback from
    C, of which numba's compiler makes many. A handler of the program's own is left in place.
    """
    stops = [stop for stop, default in _DEFAULTS.items() if signal.getsignal(stop) == default]
    if not (stops and _is_main_thread()):
        yield
        return
    process, earlier_hook = os.getpid(), sys.unraisablehook
    received: list[int] = []

    def unwind(number: int, _: object) -> None:
        if number != signal.SIGINT and os.getpid() != process:  # A forked child has no job.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        received.append(number)
        raise KeyboardInterrupt

    def repeat_if_dropped(dropped: Any) -> None:
        if not (received and dropped.exc_type is KeyboardInterrupt):
            earlier_hook(dropped)
            return
        again = threading.Timer(SECONDS_BEFORE_REPEAT, os.kill, (process, received[-1]))
        stack.callback(again.cancel)
        again.start()

    try:
        with ExitStack() as stack:
            stack.callback(setattr, sys, "unraisablehook", earlier_hook)
            sys.unraisablehook = repeat_if_dropped
            for stop in stops:
                stack.enter_context(_handling(stop, unwind))
            yield
    except BaseException:
        if not received:
            raise
    for number in received:
        if number != signal.SIGINT:
            signal.raise_signal(number)
    if received:
        raise KeyboardInterrupt


@contextmanager
def finishing_on_signals() -> Iterator[Callable[[], bool]]:
    """Yield a function that says whether a signal has come, for a job with no end of its own.

    The job should then finish its work. The signal has its usual effect after the block, and the
    CLI's supervisor waits a few seconds for that.
    """
    received: list[int] = []
    stops = [stop for stop in _DEFAULTS if signal.getsignal(stop) not in (signal.SIG_IGN, None)]
    with ExitStack() as stack:
        for stop in stops if _is_main_thread() else ():
            stack.enter_context(_handling(stop, lambda number, _: received.append(number)))
        _is_finishing[0] = 1
        stack.callback(_is_finishing.__setitem__, 0, 0)
        yield lambda: bool(received)
    if received:
        signal.raise_signal(received[0])


def finishes_on_signals() -> bool:
    """Return whether this process, or a job that it has forked, is in `finishing_on_signals`."""
    return bool(_is_finishing[0])


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C until the end of a short block that cannot be left half done."""
    if not (callable(signal.getsignal(signal.SIGINT)) and _is_main_thread()):
        yield
        return
    presses: list[object] = []
    try:
        with _handling(signal.SIGINT, lambda *press: presses.append(press)):
            yield
    finally:
        if presses:
            signal.raise_signal(signal.SIGINT)


@contextmanager
def _handling(number: int, handler: Callable[..., None]) -> Iterator[None]:
    earlier = signal.getsignal(number)
    try:
        signal.signal(number, handler)
        yield
    finally:
        signal.signal(number, earlier)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
