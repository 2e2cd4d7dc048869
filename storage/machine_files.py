"""Task machines as JSON, and as DOT for Graphviz. docs/runs.md describes the format."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from os import PathLike
from pathlib import Path

from ..algorithms.control.task_machine import Switch, TaskMachine
from ..errors import WayfoldError
from .agent_files import stopped_encoder
from .files import check_format, write_whole

JSON, DOT, FORMAT = "machine.json", "machine.dot", 1


def write_machines(folder: Path, machines: Sequence[TaskMachine]) -> None:
    stored = {"format": FORMAT, "blocks": [asdict(machine) for machine in machines]}
    write_whole(folder / JSON, json.dumps(stored) + "\n")
    write_whole(folder / DOT, _dot(machines))


def read_machines(run: str | PathLike[str]) -> list[TaskMachine]:
    """Empty for a run that has no such file."""
    path = Path(stopped_encoder(run) or run) / JSON
    if not path.exists():
        return []
    try:
        stored = json.loads(path.read_bytes())
        check_format(path, stored["format"], FORMAT)
        return [
            TaskMachine(
                block["experts"], block["tasks"], [Switch(**one) for one in block["switches"]]
            )
            for block in stored["blocks"]
        ]
    except WayfoldError:
        raise
    except (OSError, ValueError, LookupError, TypeError):
        raise WayfoldError(f"{path} is damaged. Restore it, or delete it.") from None


def _dot(machines: Sequence[TaskMachine]) -> str:
    lines = ["digraph tasks {", "  rankdir=LR;", "  node [shape=circle];"]
    for block, machine in enumerate(machines):
        title = _quoted(", ".join(machine.experts) or f"Block {block}")
        lines += [f"  subgraph cluster_{block} {{", f"    label={title};"]
        lines.append(f"    b{block}_reset [shape=point];")
        lines += [f'    b{block}_{task} [label="{task}"];' for task in range(machine.tasks)]
        for switch in machine.switches:
            source = "reset" if switch.source is None else switch.source
            edge = f"b{block}_{source} -> b{block}_{switch.target}"
            lines.append(f"    {edge} [label={_quoted(switch.label)}];")
        lines.append("  }")
    return "\n".join([*lines, "}", ""])


def _quoted(text: str) -> str:
    """JSON escapes quotes and backslashes as DOT does."""
    return json.dumps(text, ensure_ascii=False)
