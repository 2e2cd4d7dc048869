"""Claiming `--out` for a job: afresh, in place of an earlier run, or to go on with one."""

import errno
import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path
from shutil import rmtree

import tomli_w

from ..errors import WayfoldError
from ..settings import Config, Settings
from .files import remove_scratch, write_whole
from .run_files import CHECKPOINTS, CONFIG, METRICS, RESULT, FinishedRun, RunFolder, read_result

__all__ = ["FinishedRun", "RunFolder", "config_to_resume", "new_run", "read_result"]

REPLACEMENT = ".replacement"
FREE_ON_RESUME = ("inputs", "at_once", "cluster.")
"""Settings that say where the data lies or how the work is spread. They change no result."""
_NO_ROOM = errno.ENOSPC, errno.EDQUOT, errno.EFBIG


def config_to_resume(out: str | PathLike[str], config: Config, *, resume: bool) -> Config:
    """A resumed job need not be told its settings again."""
    stored = _begun_in(Path(out)) if resume and config is None else None
    return stored / CONFIG if stored else config


@contextmanager
def new_run(
    out: str | PathLike[str],
    command: str,
    settings: Settings,
    *,
    overwrite: bool,
    resume: bool = False,
) -> Iterator[RunFolder]:
    """Bad input leaves the folder as it was. Once there is a checkpoint, a failure keeps it.

    A used folder keeps its contents until the new run is complete, and even then loses only files
    that a run wrote.
    """
    out = Path(out)
    existed = out.exists()
    with ExitStack() as locks:
        try:
            run, is_new = _claim(out, command, settings, locks, overwrite=overwrite, resume=resume)
        except OSError as error:
            raise WayfoldError(f"Cannot write to {out}: {error.strerror}. Change --out.") from None
        try:
            yield run
            _conclude(out, run.path)
        except BaseException as error:
            if isinstance(error, OSError) and error.errno in _NO_ROOM:
                raise WayfoldError(
                    f"The disk has no room for {out}: {error.strerror}. Free some space, then "
                    "repeat the command with --resume."
                ) from None
            is_refused = isinstance(error, WayfoldError)
            if is_new and not run.memo.files() and (is_refused or run.path != out):
                rmtree(run.memo.folder, ignore_errors=True)
                for file in run.path.iterdir():
                    file.unlink()
                if run.path != out or not existed:
                    run.path.rmdir()
            raise


def _claim(
    out: Path, command: str, settings: Settings, locks: ExitStack, *, overwrite: bool, resume: bool
) -> tuple[RunFolder, bool]:
    """The folder to work in, and whether it was empty."""
    for folder in (out, out / REPLACEMENT):
        if (folder / METRICS).exists():
            _lock(folder, locks)
    if resume or overwrite:
        for folder in (out, out / REPLACEMENT):
            remove_scratch(folder)
            if (folder / RESULT).exists():
                _conclude(out, folder)

    begun = _begun_in(out) if resume else None
    if begun and not (overwrite and (begun / RESULT).exists()):
        _check_same(type(settings).resolve(begun / CONFIG, {}), settings, out)
        (begun / METRICS).touch()
        return RunFolder(begun, out, command), False

    used = out.is_dir() and any(out.iterdir())
    if used and not overwrite:
        stopped = (begun := _begun_in(out)) and not (begun / RESULT).exists()
        going_on = " Add --resume to finish the job in it." if stopped else ""
        raise WayfoldError(
            f"{out} is not empty.{going_on} Choose another --out, or add --overwrite."
        )
    path = out / REPLACEMENT if used else out
    if used:
        rmtree(path, ignore_errors=True)
    path.mkdir(parents=True, exist_ok=True)
    write_whole(path / CONFIG, tomli_w.dumps(settings.model_dump(mode="json", exclude_none=True)))
    _lock(path, locks)
    return RunFolder(path, out, command), True


def _begun_in(out: Path) -> Path | None:
    return next((at for at in (out / REPLACEMENT, out) if (at / CONFIG).exists()), None)


def _lock(folder: Path, locks: ExitStack) -> None:
    metrics = locks.enter_context((folder / METRICS).open("a"))
    try:
        fcntl.flock(metrics, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise WayfoldError(
            f"Another job is writing to {folder}. Wait for it, stop it, or choose another --out."
        ) from None
    except OSError:
        pass  # Some clusters' file systems have no locks.


def _check_same(stored: Settings, given: Settings, out: Path) -> None:
    before, now = stored.by_name(), given.by_name()
    changed = [
        f"{name} was {before[name]!r} and is now {value!r}"
        for name, value in now.items()
        if value != before[name] and not name.startswith(FREE_ON_RESUME)
    ]
    if changed:
        raise WayfoldError(
            f"Cannot resume {out} with changed settings: {', '.join(changed)}. Give the same "
            "settings again, or start afresh with --overwrite in place of --resume."
        )


def _conclude(out: Path, finished: Path) -> None:
    """Drop the checkpoints, and move a replacement in. If it is cut short, it can be repeated."""
    for folder in {finished, out}:
        rmtree(folder / CHECKPOINTS, ignore_errors=True)
    if finished == out:
        return
    try:
        outdated = {RESULT, *read_result(out)["files"]}
    except WayfoldError:
        outdated = {RESULT}
    for file in sorted(out.iterdir(), key=lambda file: file.name != RESULT):
        if file.name in outdated:
            file.unlink()
    for file in sorted(finished.iterdir(), key=lambda file: file.name == RESULT):
        file.replace(out / file.name)
    finished.rmdir()
