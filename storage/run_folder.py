"""The folder that a job fills: its settings, metrics, model, report and result."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import tomli_w

from ..errors import WayfoldError
from ..settings import Settings
from .files import check_format, write_whole

FORMAT = 1
CONFIG, METRICS, REPORT, RESULT = "config.toml", "metrics.jsonl", "report.html", "result.json"


@dataclass(frozen=True)
class FinishedRun:
    """What a job returns. It stands for its folder wherever a path is taken."""

    path: Path
    figures: dict[str, Any] = field(repr=False)
    """The contents of `result.json`. `run["name"]` reads one."""

    @property
    def report(self) -> Path:
        return self.path / REPORT

    def __getitem__(self, name: str) -> Any:
        return self.figures[name]

    def __fspath__(self) -> str:
        return str(self.path)


class RunFolder:
    """Where a running job writes. `result.json` comes last, and marks the run as finished."""

    def __init__(self, path: Path, out: Path, command: str) -> None:
        self.path = path
        self._out = out
        self._command = command

    def log(self, row: Mapping[str, Any]) -> None:
        with (self.path / METRICS).open("a", encoding="utf-8") as metrics:
            metrics.write(json.dumps(row, allow_nan=False) + "\n")

    def logged(self, stage: str) -> list[dict[str, Any]]:
        """The rows of one stage so far."""
        rows = map(json.loads, (self.path / METRICS).read_bytes().splitlines())
        return [row for row in rows if row.get("stage") == stage]

    def finish(self, figures: Mapping[str, Any], report: str) -> FinishedRun:
        write_whole(self.path / REPORT, report)
        files = sorted(file.name for file in self.path.iterdir())
        result = {"format": FORMAT, "command": self._command, **figures, "files": files}
        text = json.dumps(result, indent=2, allow_nan=False)
        write_whole(self.path / RESULT, text + "\n")
        return FinishedRun(self._out, json.loads(text))


@contextmanager
def new_run(
    out: str | PathLike[str], command: str, settings: Settings, *, overwrite: bool
) -> Iterator[RunFolder]:
    """Claim `out` for a job.

    Bad input leaves the folder as it was. A used folder keeps its contents until the new run is
    complete, and even then loses only files that a run wrote.
    """
    out = Path(out)
    existed = out.exists()
    used = out.is_dir() and any(out.iterdir())
    if used and not overwrite:
        raise WayfoldError(f"{out} is not empty. Choose another --out, or add --overwrite.")
    run = RunFolder(out / ".replacement" if used else out, out, command)
    try:
        if used:
            shutil.rmtree(run.path, ignore_errors=True)
        run.path.mkdir(parents=True, exist_ok=True)
        values = settings.model_dump(mode="json", exclude_none=True)
        write_whole(run.path / CONFIG, tomli_w.dumps(values))
        (run.path / METRICS).touch()
    except OSError as error:
        raise WayfoldError(f"Cannot write to {out}: {error.strerror}. Change --out.") from None
    try:
        yield run
        if used:
            _replace_run(out, run.path)
    except WayfoldError:
        if not used:
            for file in out.iterdir():
                file.unlink()
        if not existed:
            out.rmdir()
        raise
    finally:
        if used:
            shutil.rmtree(run.path)


def read_result(run: str | PathLike[str]) -> dict[str, Any]:
    path = Path(run) / RESULT
    try:
        result = json.loads(path.read_bytes())
        found = result["format"]
    except OSError:
        raise WayfoldError(
            f"{run} is not a finished run: it has no {RESULT}. Give the --out folder of one."
        ) from None
    except (ValueError, LookupError, TypeError):
        raise WayfoldError(f"{path} is damaged or not wayfold's. Restore it, or rerun.") from None
    check_format(path, found, FORMAT)
    return result


def _replace_run(out: Path, replacement: Path) -> None:
    try:
        outdated = {RESULT, *read_result(out)["files"]}
    except WayfoldError:
        outdated = {RESULT}
    for file in out.iterdir():
        if file.name in outdated:
            file.unlink()
    for file in sorted(replacement.iterdir(), key=lambda file: file.name == RESULT):
        file.replace(out / file.name)
