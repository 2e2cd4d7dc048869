"""Opening the output folder of a job: a new run, one that replaces another, or a resumed one.

In a folder that is not empty, the job works in a hidden subfolder, its replacement, whose files
move in once they are complete. Only files that `run_contents` finds to be a run's are removed.
"""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

import tomli_w

from ..core.errors import WayfoldError
from ..core.options import Options
from .checkpoints import Checkpoints
from .files import (
    copy_permissions,
    guarding,
    new_folders,
    remove_if_empty,
    restrict_to_owner,
    write_whole,
)
from .leftovers import record
from .options import JobOptions, RunOptions
from .run import RunFolder
from .run_contents import (
    CHECKPOINTS,
    CONFIG,
    HEADING,
    METRICS,
    REPLACEMENT,
    RESULT,
    TRAINING_COMMANDS,
    check_free,
    command_of,
    is_replacement,
    names_written_by,
    own_files,
    read_result,
    replacement_number,
    result_of,
    runs_in,
    scratch_files,
)

FREE_ON_RESUME = ("inputs", "at_once", "runners", "cluster.")
"""Settings that say where the data lies or how the work is spread. They change no result."""
_IDENTIFYING = CONFIG, METRICS, RESULT
_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


@contextmanager
def new_run(command: str, options: RunOptions) -> Iterator[RunFolder]:
    """Lock the folder `options.out`, and yield the run for the command to fill.

    Bad input leaves the folder as it was. Once there is a checkpoint, a failure keeps the run.
    A used folder keeps its contents until the new run is complete, and even then loses only files
    that a run wrote.
    """
    out, overwrite = Path(options.out), options.overwrite
    resume = isinstance(options, JobOptions) and options.resume
    if is_replacement(out):
        raise WayfoldError(f"wayfold keeps the name {out.name} for itself. Choose another `out=`.")
    with ExitStack() as stack:
        with _explaining_os_errors(out):
            for folder in runs_in(out):
                _lock(folder, stack)
            resumed = _run_to_resume(out, command, options, overwrite) if resume else None
            path = resumed or _free_folder(out, command, overwrite)
            owns_folder = _holds_only_a_run(path) if resumed else not path.exists()
            if resumed:
                record("resumed run", path)
            else:
                stack.enter_context(new_folders(path))
                record("new run", path)
                (path / METRICS).touch(exist_ok=False)  # Of two jobs at once, one fails here.
        try:
            if not resumed:
                _lock(path, stack)
                _start(path, command, options)
            run = RunFolder(path, out, command, is_resumed=bool(resumed), owns_folder=owns_folder)
            with guarding(path, run.check_write):
                yield run
            _commit(path)
        except BaseException as error:
            with suppress(WayfoldError, OSError):  # The first error is the one to report.
                _clean_up(path, is_new=not resumed, was_stopped=not isinstance(error, Exception))
            if isinstance(error, OSError) and error.errno in _NO_ROOM:
                remedy = " with `resume=True`" if command in TRAINING_COMMANDS else ""
                raise WayfoldError(
                    f"The disk has no room for {out}: {error.strerror}. Free some space, then "
                    f"repeat the command{remedy}."
                ) from None
            raise


def tidy_killed(run: Path, *, is_new: bool) -> None:
    """Do for a killed job what it would have done on KeyboardInterrupt."""
    with ExitStack() as locks, suppress(WayfoldError):  # Another job may have taken over.
        _lock(run, locks)
        _clean_up(run, is_new=is_new, was_stopped=True)


@contextmanager
def _explaining_os_errors(out: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WayfoldError(f"Cannot write to {out}: {error.strerror}. Change `out=`.") from None


def _run_to_resume(out: Path, command: str, options: RunOptions, overwrite: bool) -> Path | None:
    """The latest run in `out`, if it can be resumed."""
    if (runs := runs_in(out)) and result_of(runs[0]):
        _commit(runs[0])
        runs = [] if overwrite else runs_in(out)
    if not runs:
        return None
    path = runs[0]
    if (earlier := command_of(path)) != command:
        raise WayfoldError(
            f"Cannot resume {out}: it holds a run of `{earlier}`. Choose another `out=`, or start "
            "afresh with `overwrite=True` in place of `resume=True`."
        )
    _check_same_options(options.resolve(path / CONFIG, {"out": out}), options, out)
    if not result_of(path):
        for folder in {out, path}:
            check_free(folder, names_written_by(command), own_files(folder))
        if (path / CHECKPOINTS).is_symlink() or (path / CHECKPOINTS).is_file():
            check_free(path, {CHECKPOINTS}, own=set())
        _remove_scratch(path)
    return path


def _free_folder(out: Path, command: str, overwrite: bool) -> Path:
    """Where a new run can be written: `out` if it is empty, or else a replacement in it."""
    if not (out.is_dir() and set(out.iterdir()) - set(scratch_files(out))):
        return out
    runs = runs_in(out)
    if not overwrite:
        is_stopped = runs and not result_of(runs[0]) and command_of(runs[0]) in TRAINING_COMMANDS
        going_on = " Add `resume=True` to finish the job in it." if is_stopped else ""
        raise WayfoldError(
            f"{out} is not empty.{going_on} Choose another `out=`, or add `overwrite=True`."
        )
    if runs and runs[0] != out and result_of(runs[0]):
        _commit(runs[0])
    check_free(out, names_written_by(command), own_files(out))
    first = max((replacement_number(run) + 1 for run in runs_in(out) if run != out), default=0)
    paths = (out / f"{REPLACEMENT}{number or ''}" for number in count(first))
    return next(path for path in paths if not os.path.lexists(path))


def _start(run: Path, command: str, options: RunOptions) -> None:
    if is_replacement(run):
        restrict_to_owner(run)  # The files that it replaces may be closed to others.
    text = tomli_w.dumps(options.model_dump(mode="json", exclude_none=True))
    write_whole(run / CONFIG, HEADING.format(command) + text)


def _lock(folder: Path, locks: ExitStack) -> None:
    import fcntl  # Windows has none, and must still be able to open a run.

    try:
        metrics = locks.enter_context((folder / METRICS).open("r+"))
        fcntl.flock(metrics, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise WayfoldError(
            f"Another job is writing to {folder}. Wait for it, stop it, or choose another `out=`."
        ) from None
    except OSError:
        pass  # Some clusters' file systems have no locks.


def _check_same_options(stored: Options, given: Options, out: Path) -> None:
    before, now = stored.file_values(), given.file_values()
    changed = [
        f"{name} was {before[name]!r} and is now {value!r}"
        for name, value in now.items()
        if value != before[name] and not name.startswith(FREE_ON_RESUME)
    ]
    if changed:
        raise WayfoldError(
            f"Cannot resume {out} with changed settings: {', '.join(changed)}. Give the same "
            "settings again, or start afresh with `overwrite=True` in place of `resume=True`."
        )


def _clean_up(run: Path, *, is_new: bool, was_stopped: bool) -> None:
    """After a failure, commit a run that is complete, and remove a new one that cannot resume."""
    if result_of(run):
        _commit(run)
    elif is_new and not _checkpoints(run).files() and (run / METRICS).exists():
        has_rows = (run / METRICS).stat().st_size > 0
        can_resume = command_of(run) in TRAINING_COMMANDS and not is_replacement(run)
        if not (was_stopped and has_rows and can_resume):
            _remove(run)
            (run / METRICS).unlink(missing_ok=True)  # Alone, it does not count as a run's.


def _commit(run: Path) -> None:
    """Drop the checkpoints, and move a replacement in. If it is cut short, it can be repeated."""
    _checkpoints(run).remove()
    _remove_scratch(run)
    if not is_replacement(run):
        return
    out = run.parent
    names = {RESULT, *read_result(run)["files"]} & {path.name for path in run.iterdir()}
    # The metrics move first, so while they are here the earlier run can still be recognised.
    if METRICS in names:
        earlier = own_files(out)
        check_free(out, names, earlier)
        is_personal = not (run / RESULT).stat().st_mode & 0o077
        for name in names & earlier:
            copy_permissions(out / name, run / name, personal=is_personal)
        for abandoned in set(runs_in(out)) - {run, out}:
            _remove(abandoned)
            remove_if_empty(abandoned)
        if earlier:
            _remove(out, but=_IDENTIFYING)
        if is_personal and earlier and _holds_only_a_run(out):
            restrict_to_owner(out)
        (run / METRICS).replace(out / METRICS)
    (out / RESULT).unlink(missing_ok=True)
    for name in sorted(names - {METRICS}, key=lambda name: name == RESULT):
        (run / name).replace(out / name)
    remove_if_empty(run)


def _remove(run: Path, but: Iterable[str] = ()) -> None:
    _checkpoints(run).remove()
    _remove_scratch(run)
    # The files that identify the folder as a run go last.
    for name in sorted(
        own_files(run) - set(but), key=lambda name: (name == RESULT, name in _IDENTIFYING)
    ):
        (run / name).unlink()


def _remove_scratch(run: Path) -> None:
    _checkpoints(run).remove_scratch()
    for path in scratch_files(run):
        path.unlink()


def _checkpoints(run: Path) -> Checkpoints:
    return Checkpoints(run / CHECKPOINTS, run / METRICS)


def _holds_only_a_run(folder: Path) -> bool:
    own = {folder / name for name in own_files(folder)} | {*runs_in(folder)}
    checkpoints = _checkpoints(folder)
    if {*checkpoints.folder.glob("*")} <= {*checkpoints.files()}:
        own.add(checkpoints.folder)
    return {*folder.iterdir()} <= own
