"""Recognising a run, and which of the files in its folder it wrote. Nothing here writes."""

import json
import os
import re
import tomllib
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from ..core.errors import WayfoldError
from .files import check_format, target_of_scratch

FORMAT = 1
CONFIG, METRICS, REPORT, RESULT = "config.toml", "metrics.jsonl", "report.html", "result.json"
CHECKPOINTS, CURVES = "checkpoints", "events.out.tfevents.wayfold"
TRAINING_COMMANDS = ("train", "compare", "sweep", "fit", "embed")
"""These can be resumed, and log times and curves for TensorBoard."""
RELEASED_VISITS = "visits.parquet"
REPLACEMENT = ".replacement"
"""The hidden subfolder in which a run grows while an earlier one is still in the folder."""

_ENCODER = {"encoder.safetensors", "machine.json", "machine.dot"}
_AGENT = {*_ENCODER, "policy.safetensors", "plan.safetensors", "walks.safetensors"}
_OUTPUTS = {
    "train": _AGENT,
    "compare": _AGENT,
    "sweep": _AGENT,
    "export": _ENCODER,
    "fit": {"model.safetensors", "patterns.parquet"},
    "embed": {"destinations.safetensors", "stops.geojson", "groups.geojson"},
    "diff": {"changes.parquet"},
    "describe": {
        f"{name}.parquet"
        for name in ("cells", "journeys", "entries", "flows", "routes", "occupancy")
    },
    "release": {f"{name}.parquet" for name in ("visits", "cells", "flows", "dwell", "lengths")},
}
"""What each command may write beside the four files of every run. No other name is ever removed."""

HEADING = "# The settings of a run of `wayfold {}`.\n"
"""The first line of a run's `config.toml`, with the command."""
_AGENT_KEYS = {"env", "env_options", "expert", "trainer", "learner", "dqn", "cluster", "seed"}
_KEYS = {
    "sweep": {*_AGENT_KEYS, "sweep"},
    "compare": {*_AGENT_KEYS, "compare"},
    "train": {*_AGENT_KEYS, "plan"},
    "fit": {"inputs", "min_tracks", "seed", "exclude", "cluster", "max_states", "floor_plan"},
    "embed": {"inputs", "min_tracks", "seed", "exclude", "cluster", "max_steps", "learner"},
    "diff": {"inputs", "min_tracks", "seed", "confidence", "floor_plan"},
    "audit": {"inputs", "min_tracks", "seed", "exclude", "keep_ids", "end_zone"},
}
"""A `config.toml` of format 1 may have no heading. It is then recognised by these keys."""
_ROW_KEYS = {"stage", "chain", "features", "compared"}
"""Each row of a run's metrics has one of these."""


def read_result(run: str | PathLike[str]) -> dict[str, Any]:
    path = Path(run) / RESULT
    try:
        result = json.loads(path.read_bytes())
    except OSError:
        remedy = (
            "Finish it with `resume=True`."
            if command_of(Path(run))
            else "Give the `out=` folder of one."
        )
        raise WayfoldError(f"{run} is not a finished run: it has no {RESULT}. {remedy}") from None
    except (ValueError, RecursionError):
        result = None
    match result:
        case {"format": int(found)} if found > FORMAT:
            check_format(path, found, FORMAT)
        case {"format": 1, "command": str(), "files": list(files)} if all(
            isinstance(name, str) for name in files
        ):
            return result
    raise WayfoldError(f"{path} is damaged or not wayfold's. Restore it, or rerun.")


def result_of(folder: Path) -> dict[str, Any] | None:
    """The result, if the folder holds a finished run."""
    with suppress(WayfoldError):
        if is_plain_file(folder / RESULT) and CONFIG in (result := read_result(folder))["files"]:
            return result
    return None


def command_of(folder: Path) -> str | None:
    """The command whose run, finished or not, the folder holds."""
    if result := result_of(folder):
        return result["command"]
    if not (is_plain_file(folder / CONFIG) and is_plain_file(folder / METRICS)):
        return None
    try:
        # A user may well have copied a run's settings, so the metrics must be a run's too.
        with (folder / METRICS).open("rb") as metrics:
            row = metrics.readline()
        if row.endswith(b"\n") and _ROW_KEYS.isdisjoint(json.loads(row)):
            return None
        text = (folder / CONFIG).read_text(encoding="utf-8")
        if heading := re.match(HEADING.format(r"(\w+)"), text):
            return heading[1]
        stated = tomllib.loads(text).keys()
    except (OSError, ValueError, TypeError):
        return None
    return next((command for command, keys in _KEYS.items() if keys <= stated), None)


def runs_in(out: Path) -> list[Path]:
    """The folders that hold a run, the latest first. An interrupted overwrite leaves one."""
    hidden = filter(is_replacement, out.glob(f"{REPLACEMENT}*"))
    return [*filter(command_of, [*sorted(hidden, key=replacement_number, reverse=True), out])]


def is_replacement(folder: Path) -> bool:
    suffix = folder.name.removeprefix(REPLACEMENT)
    is_named_so = suffix != folder.name and (not suffix or suffix.isdecimal())
    return is_named_so and not folder.is_symlink()


def replacement_number(replacement: Path) -> int:
    return int(replacement.name.removeprefix(REPLACEMENT) or 0)


def stored_config(out: str | PathLike[str]) -> Path | None:
    """The `config.toml` of the latest run in the folder, if it holds one that can be read."""
    with suppress(OSError):
        return next((run / CONFIG for run in runs_in(Path(out)) if (run / CONFIG).exists()), None)
    return None


def names_written_by(command: str) -> set[str]:
    curves = [CURVES] if command in TRAINING_COMMANDS else []
    return {CONFIG, METRICS, REPORT, RESULT, *curves, *_OUTPUTS.get(command, ())}


def own_files(folder: Path) -> set[str]:
    """The names of the files that the folder's run wrote there, without its checkpoints."""
    if (command := command_of(folder)) is None:
        return set()
    names = {name for name in names_written_by(command) if is_plain_file(folder / name)}
    if result := result_of(folder):
        return names & {RESULT, *result["files"]}
    if REPORT in names and b"wayfold</title>" not in (folder / REPORT).read_bytes():
        names.remove(REPORT)
    return names - {RESULT}


def scratch_files(folder: Path) -> list[Path]:
    """The files that a killed job was writing in the folder."""
    names = set().union(*map(names_written_by, _OUTPUTS))
    found = folder.glob(".*.partial")
    return [path for path in found if target_of_scratch(path.name) in names and is_plain_file(path)]


def check_free(folder: Path, names: set[str], own: set[str]) -> None:
    """Refuse if something other than the files `own` has one of these names."""
    if taken := sorted(name for name in names - own if os.path.lexists(folder / name)):
        raise WayfoldError(
            f"{folder} holds {', '.join(taken)}, which this job would replace and which wayfold "
            "does not recognise as its own. Move or remove that, or choose another `out=`."
        )


def is_plain_file(path: Path) -> bool:
    """wayfold makes no symbolic links, so one is always the user's."""
    return path.is_file() and not path.is_symlink()
