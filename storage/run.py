"""A run folder while a job fills it, and the typed result that the job returns."""

import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, PrivateAttr

from ..core.errors import WayfoldError
from ..core.options import spell_as_flags
from ..core.progress import log, report_result
from .checkpoints import DIGEST_PREFIX, Checkpoints, digest
from .curves import event_records
from .files import restrict_to_owner, write_whole
from .run_contents import (
    CHECKPOINTS,
    CURVES,
    FORMAT,
    METRICS,
    REPORT,
    RESULT,
    TRAINING_COMMANDS,
    check_free,
    own_files,
    result_of,
)


class Record(BaseModel):
    """A typed part of `result.json`. A field whose key is no Python name has it as an alias."""

    model_config = ConfigDict(frozen=True, extra="allow", validate_by_name=True)


class RunResult(Record):
    """What a command that writes a run folder returns. Each command adds its metrics as fields.

    `result.tasks` is typed, and `result["tasks"]` is the same value as `result.json` holds it. A
    result stands for its folder wherever a path is taken.
    """

    warnings: list[Annotated[str, AfterValidator(spell_as_flags)]] = []
    _path: Path = PrivateAttr()
    _stored: dict[str, Any] = PrivateAttr()

    @classmethod
    def of_folder(cls, path: Path, stored: dict[str, Any]) -> Self:
        result = cls.model_validate(stored)
        result._path, result._stored = path, stored
        return result

    @property
    def path(self) -> Path:
        return self._path

    @property
    def report(self) -> Path:
        return self._path / REPORT

    def to_dict(self) -> dict[str, Any]:
        """The contents of `result.json`."""
        return self._stored

    def __getitem__(self, key: str) -> Any:
        return self._stored[key]

    def __fspath__(self) -> str:
        return str(self._path)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self._path)!r})"


ResultT = TypeVar("ResultT", bound=RunResult)


class RunFolder:
    """Where a running job writes. `result.json` comes last, and marks the run as finished."""

    def __init__(
        self, path: Path, out: Path, command: str, *, is_resumed: bool, owns_folder: bool
    ) -> None:
        self.path = path
        self.checkpointer = Checkpoints(path / CHECKPOINTS, path / METRICS)
        self._out = out
        self._command = command
        self._files = own_files(path)
        self._owns_folder = owns_folder
        self._is_personal = False
        self._began = time.time()
        # Until its data is checked, a resumed job may yet be refused, and must change nothing.
        self._is_accepted = not is_resumed

    def begin(self, data: object, result_type: type[ResultT]) -> ResultT | None:
        """Check that a resumed job has the same input `data`, and go back to its last checkpoint.

        Returns the result if the job has finished already.
        """
        self.checkpointer.data = digest([self._command, data])
        if result := result_of(self.path):
            earlier = result.get("digest", "")
            if not (is_comparable := earlier.startswith(DIGEST_PREFIX)):
                log.warning("An earlier version made this run, so its input cannot be compared.")
            self._check_digest(earlier if is_comparable else None)
            log.info("%s is finished already.", self._out)
            return result_type.of_folder(self._out, result)
        if self.checkpointer.are_outdated():
            log.warning("The checkpoints are from another version of wayfold. Starting over.")
            self.checkpointer.remove()
        logged, earlier = self.checkpointer.latest()
        self._check_digest(earlier)
        os.truncate(self.path / METRICS, min(logged, (self.path / METRICS).stat().st_size))
        if earlier:
            log.info("Going on from the last checkpoint.")
        if CURVES in self._files:
            rows = self._rows()
            self._began -= rows[-1].get("elapsed_seconds", 0) if rows else 0
            write_whole(self.path / CURVES, event_records(rows, self._began))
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
        """Append a row to `metrics.jsonl` and, with the job's time so far, to any curves."""
        if trains := self._command in TRAINING_COMMANDS:
            row = {**row, "elapsed_seconds": round(time.time() - self._began, 2)}
        line = json.dumps(row, allow_nan=False) + "\n"
        size = (self.path / METRICS).stat().st_size
        try:
            with (self.path / METRICS).open("a", encoding="utf-8") as metrics:
                metrics.write(line)
        except OSError:
            os.truncate(self.path / METRICS, size)  # A full disk may have taken half of the row.
            raise
        if trains and (record := event_records([json.loads(line)], self._began)):
            if CURVES not in self._files:
                write_whole(self.path / CURVES, b"")
            with (self.path / CURVES).open("ab") as curves:
                curves.write(record)

    def logged(self, stage: str | None) -> list[dict[str, Any]]:
        """The rows of `metrics.jsonl` for one stage so far. A fit's rows have no stage."""
        return [row for row in self._rows() if row.get("stage") == stage]

    def finish(self, result: ResultT, report: str) -> ResultT:
        """Write the report and `result.json`, which holds the fields that `result` was given."""
        write_whole(self.path / REPORT, report)
        files = sorted(self._files)
        own = {"digest": self.checkpointer.data} if self.checkpointer.data else {}
        metrics = result.model_dump(by_alias=True, exclude_unset=True)
        stored = {"format": FORMAT, "command": self._command, **metrics, **own, "files": files}
        text = json.dumps(stored, indent=2, allow_nan=False)
        write_whole(self.path / RESULT, text + "\n")
        return result.of_folder(self._out, json.loads(text))

    def _rows(self) -> list[dict[str, Any]]:
        return [*map(json.loads, (self.path / METRICS).read_bytes().splitlines())]

    def _check_digest(self, earlier: str | None) -> None:
        if earlier not in (None, self.checkpointer.data):
            raise WayfoldError(
                f"Cannot resume {self._out}: the data has changed since it began. Give the same "
                "input again, or start afresh with `overwrite=True` in place of `resume=True`."
            )
        self._is_accepted = True
        if self._is_personal:
            self.make_personal()


def report_finished_run(result: RunResult) -> None:
    """Log the run's warnings, and print where its report is."""
    for warning in result.warnings:
        log.warning(warning)
    report_result(f"Report: {result.report}")
