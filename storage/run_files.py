"""The files that a job fills its folder with: settings, metrics, checkpoints, report and result."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from shutil import rmtree
from typing import Any

from ..errors import WayfoldError
from ..progress import log
from .checkpoints import Checkpoints
from .files import check_format, write_whole
from .trees import digest

FORMAT = 1
CONFIG, METRICS, REPORT, RESULT = "config.toml", "metrics.jsonl", "report.html", "result.json"
CHECKPOINTS = "checkpoints"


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
        self.memo = Checkpoints(path / CHECKPOINTS, path / METRICS)
        self._out = out
        self._command = command

    def begin(self, data: object) -> FinishedRun | None:
        """Go back to the last checkpoint, if it is of this `data`. Gives the run if it is done."""
        self.memo.data = digest([self._command, data])
        if (self.path / RESULT).exists():
            result = read_result(self.path)
            self._check_data(result.get("digest"))
            log.info("%s is finished already.", self._out)
            return FinishedRun(self._out, result)
        if self.memo.are_outdated():
            log.warning("The checkpoints are from another version of wayfold. Starting over.")
            rmtree(self.memo.folder)
        logged, earlier = self.memo.latest()
        self._check_data(earlier)
        os.truncate(self.path / METRICS, min(logged, (self.path / METRICS).stat().st_size))
        if earlier:
            log.info("Going on from the last checkpoint.")
        return None

    def make_personal(self) -> None:
        """Let only its owner read the run."""
        self.path.chmod(0o700)

    def log(self, row: Mapping[str, Any]) -> None:
        line = json.dumps(row, allow_nan=False) + "\n"
        size = (self.path / METRICS).stat().st_size
        try:
            with (self.path / METRICS).open("a", encoding="utf-8") as metrics:
                metrics.write(line)
        except OSError:
            os.truncate(self.path / METRICS, size)  # A full disk may have taken half of the row.
            raise

    def logged(self, stage: str | None) -> list[dict[str, Any]]:
        """The rows of one stage so far. Those of a fit name none."""
        rows = map(json.loads, (self.path / METRICS).read_bytes().splitlines())
        return [row for row in rows if row.get("stage") == stage]

    def finish(self, figures: Mapping[str, Any], report: str) -> FinishedRun:
        write_whole(self.path / REPORT, report)
        files = sorted(file.name for file in self.path.iterdir() if file.name != CHECKPOINTS)
        own = {"digest": self.memo.data, "files": files} if self.memo.data else {"files": files}
        result = {"format": FORMAT, "command": self._command, **figures, **own}
        text = json.dumps(result, indent=2, allow_nan=False)
        write_whole(self.path / RESULT, text + "\n")
        return FinishedRun(self._out, json.loads(text))

    def _check_data(self, earlier: str | None) -> None:
        if earlier not in (None, self.memo.data):
            raise WayfoldError(
                f"Cannot resume {self._out}: the data has changed since it began. Give the same "
                "input again, or start afresh with --overwrite in place of --resume."
            )


def read_result(run: str | PathLike[str]) -> dict[str, Any]:
    path = Path(run) / RESULT
    try:
        result = json.loads(path.read_bytes())
        found = result["format"]
    except OSError:
        stopped = (Path(run) / CONFIG).exists()
        remedy = "Finish it with --resume." if stopped else "Give the --out folder of one."
        raise WayfoldError(f"{run} is not a finished run: it has no {RESULT}. {remedy}") from None
    except (ValueError, LookupError, TypeError):
        raise WayfoldError(f"{path} is damaged or not wayfold's. Restore it, or rerun.") from None
    check_format(path, found, FORMAT)
    return result
