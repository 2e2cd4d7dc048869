"""The files that a job fills its folder with: settings, metrics, checkpoints, report and result."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..core.errors import WayfoldError
from ..core.progress import log
from .checkpoints import Checkpoints, digest
from .files import restrict_to_owner, write_whole
from .run_contents import (
    CHECKPOINTS,
    FORMAT,
    METRICS,
    REPORT,
    RESULT,
    check_free,
    own_files,
    result_of,
)


@dataclass(frozen=True)
class RunResult:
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

    def __init__(
        self, path: Path, out: Path, command: str, *, is_resumed: bool, owns_folder: bool
    ) -> None:
        self.path = path
        self.memo = Checkpoints(path / CHECKPOINTS, path / METRICS)
        self._out = out
        self._command = command
        self._files = own_files(path)
        self._owns_folder = owns_folder
        self._is_personal = False
        # Until its data is checked, a resumed job may yet be refused, and must change nothing.
        self._is_accepted = not is_resumed

    def begin(self, data: object) -> RunResult | None:
        """Go back to the last checkpoint, if it is of this `data`. Gives the run if it is done."""
        self.memo.data = digest([self._command, data])
        if result := result_of(self.path):
            self._accept(result.get("digest"))
            log.info("%s is finished already.", self._out)
            return RunResult(self._out, result)
        if self.memo.are_outdated():
            log.warning("The checkpoints are from another version of wayfold. Starting over.")
            self.memo.remove()
        logged, earlier = self.memo.latest()
        self._accept(earlier)
        for path in self.memo.files():
            restrict_to_owner(path)  # Version 0.1 left them readable.
        os.truncate(self.path / METRICS, min(logged, (self.path / METRICS).stat().st_size))
        if earlier:
            log.info("Going on from the last checkpoint.")
        return None

    def make_personal(self) -> None:
        """Let only its owner read the run's files, both those written so far and those to come.

        The folder is closed too, unless it is the user's or holds something of the user's.
        """
        self._is_personal = True
        if self._is_accepted:
            for name in self._files:
                restrict_to_owner(self.path / name)
            if self._owns_folder:
                restrict_to_owner(self.path)

    def check_write(self, path: Path) -> bool:
        """Note a file that the job is about to write, and say whether it is personal."""
        check_free(self.path, {path.name}, self._files)
        self._files.add(path.name)
        return self._is_personal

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

    def finish(self, figures: Mapping[str, Any], report: str) -> RunResult:
        write_whole(self.path / REPORT, report)
        files = sorted(self._files)
        own = {"digest": self.memo.data, "files": files} if self.memo.data else {"files": files}
        result = {"format": FORMAT, "command": self._command, **figures, **own}
        text = json.dumps(result, indent=2, allow_nan=False)
        write_whole(self.path / RESULT, text + "\n")
        return RunResult(self._out, json.loads(text))

    def _accept(self, earlier: str | None) -> None:
        if earlier not in (None, self.memo.data):
            raise WayfoldError(
                f"Cannot resume {self._out}: the data has changed since it began. Give the same "
                "input again, or start afresh with --overwrite in place of --resume."
            )
        self._is_accepted = True
        if self._is_personal:
            self.make_personal()
