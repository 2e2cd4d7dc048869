"""Ending a command at once on Ctrl-C, SIGTERM or SIGHUP, and leaving nothing behind.

A handler in Python cannot run while compiled code holds the interpreter, so the command is three
processes. They stay in one process group, so that the terminal treats them as one.

- The first is the one that the user started. It passes signals on, and gives the exit status.
- The supervisor kills the job and all its descendants, then cleans up on disk. It is a process of
  its own so that it can do this after `kill -9` of the first one too.
- The job does the work, with a temporary folder of its own.

Only `watch`, whose usual end is a signal, is given time to write what it holds.
"""

import ctypes
import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ..core.interrupts import finishes_on_signals
from ..storage import leftovers
from ..storage.files import remove_if_empty

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT
FINISHING_SECONDS = 20.0
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36  # See prctl(2).
_SHOW_CURSOR = b"\x1b[?25h"


def supervise() -> None:
    """Return in the job's process alone. The other two end here."""
    if sys.platform != "linux":
        return
    # What the caller ignores stays ignored, as SIGHUP is under nohup.
    stops = {stop for stop in STOP_SIGNALS if signal.getsignal(stop) != signal.SIG_IGN}
    stops.add(signal.SIGTERM)  # The supervisor gets it when the first process dies.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, {*stops, signal.SIGCHLD})

    if supervisor := _fork(on_parents_death=signal.SIGTERM):
        os._exit(_relay(supervisor, stops))

    _prctl(_SET_CHILD_SUBREAPER, 1)  # The job's orphans become children of this process.
    leftovers.start_recording()
    _use_own_temporary_folder()
    if job := _fork(on_parents_death=signal.SIGKILL):
        os._exit(_oversee(job, stops))

    for stop in stops:  # One that is sent to the whole group then ends the job without a word.
        signal.signal(stop, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _fork(on_parents_death: signal.Signals) -> int:
    parent = os.getpid()
    if not (child := os.fork()):
        _prctl(_SET_PARENT_DEATH_SIGNAL, on_parents_death)
        if os.getppid() != parent:
            os._exit(1)
    return child


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def _use_own_temporary_folder() -> None:
    with suppress(OSError):  # With no temporary folder at all, --help must still work.
        folder = tempfile.mkdtemp(prefix="wayfold-")
        leftovers.record("scratch folder", Path(folder))
        # `--address auto` finds a cluster through a file in the usual temporary folder.
        os.environ.setdefault("RAY_TMPDIR", os.environ.get("TMPDIR") or "/tmp")
        os.environ["TMPDIR"] = tempfile.tempdir = folder


def _relay(supervisor: int, stops: set[signal.Signals]) -> int:
    """Pass signals on until the supervisor has ended. Gives the command's exit status."""
    stopped = 0
    while (code := _exit_code(supervisor)) is None:
        if (received := signal.sigwait({*stops, signal.SIGCHLD})) in stops:
            stopped = stopped or 128 + received
            os.kill(supervisor, received)
    return stopped or (code if code >= 0 else 128 - code)


def _oversee(job: int, stops: set[signal.Signals]) -> int:
    """Wait for the job's end or for a signal, and clean up. Gives the exit status."""
    while (code := _exit_code(job)) is None:
        if (received := signal.sigwait({*stops, signal.SIGCHLD})) in stops:
            _stop(job)
            code = -received
            break
    try:
        _kill_descendants()
        # After success or a refusal, the job has seen to its own outputs.
        _clean_up(with_outputs=code not in (0, 2))
    except Exception:
        traceback.print_exc()
        return 1
    if code >= 0:
        return code
    with suppress(OSError):  # After SIGHUP there may be no terminal left.
        if os.isatty(2):
            os.write(2, _SHOW_CURSOR + b"\n")  # A progress bar hides it.
        if -code not in stops:
            hint = " The machine may have run out of memory." if -code == signal.SIGKILL else ""
            os.write(2, f"wayfold: The job died: {signal.strsignal(-code)}.{hint}\n".encode())
    return 128 - code


def _stop(job: int) -> None:
    """Kill the job, after a few seconds for it to finish if it has asked for those."""
    if finishes_on_signals():
        os.kill(job, signal.SIGTERM)
        deadline = time.monotonic() + FINISHING_SECONDS
        while (left := deadline - time.monotonic()) > 0:
            if _exit_code(job) is not None:
                return
            signal.sigtimedwait({signal.SIGCHLD}, left)
    os.kill(job, signal.SIGKILL)


def _exit_code(child: int) -> int | None:
    """Collect every child that has ended. The code is negative for a signal, as in `subprocess`."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == child:
            return os.waitstatus_to_exitcode(ended[1])
    return None


def _kill_descendants() -> None:
    """Parents die before their children, and so cannot report those deaths or replace them."""
    while children := list(_children()):
        for child in children:
            os.kill(child, signal.SIGKILL)
        for child in children:
            os.waitpid(child, 0)


def _children() -> Iterator[int]:
    """Only this process can collect them, so none of these ids can pass to another process."""
    for process in (int(name) for name in os.listdir("/proc") if name.isdecimal()):  # noqa: PTH208
        with suppress(ChildProcessError):
            os.waitid(os.P_PID, process, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            yield process


def _clean_up(*, with_outputs: bool) -> None:
    for kind, path in leftovers.recorded():
        with suppress(OSError):
            if kind == "scratch folder":
                shutil.rmtree(path, ignore_errors=True)
            elif kind == "scratch file":
                path.unlink(missing_ok=True)
            elif with_outputs and kind == "new folder":
                remove_if_empty(path)
            elif with_outputs:
                from ..storage.run_folder import tidy_killed  # slow to import, and seldom needed

                tidy_killed(path, is_new=kind == "new run")
