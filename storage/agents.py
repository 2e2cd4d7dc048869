"""The files of a trained agent: its encoder, its policy, and each block's observed switches.

The encoder and the policy are safetensors files. The switches are JSON, and DOT for Graphviz.
docs/runs.md describes the formats.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ..algorithms.control.agent import POLICY_TYPES, Agent
from ..algorithms.control.policies import Policy
from ..algorithms.encoder.codec import Codec
from ..algorithms.encoder.encoder import MEMORIES, Encoder
from ..algorithms.encoder.inputs import CODECS, EncoderInputs
from ..algorithms.encoder.memory import Memory
from ..algorithms.encoder.observed_switches import ObservedSwitches, Switch
from ..algorithms.encoder.preprocessor import Preprocessor
from ..algorithms.frames import ImagePart
from ..algorithms.spaces import Layout, Part, TextPart
from ..core.errors import WayfoldError
from .files import check_format, write_whole
from .run_contents import RESULT, read_result, stored_config
from .tensors import reading_tensors, write_tensors

ENCODER, ENCODER_FORMAT = "encoder.safetensors", 1
POLICY_FORMAT = 1
MACHINE_JSON, MACHINE_DOT, MACHINE_FORMAT = "machine.json", "machine.dot", 1
_DEFAULT_CODEC, _DEFAULT_MEMORY = "soft_bins", "gated_cell"
"""An encoder's file lists a part under `kinds` only if it is of another kind than these."""


def write_encoder(folder: Path, encoder: Encoder) -> None:
    write_tensors(folder / ENCODER, ENCODER_FORMAT, *encoder_to_tensors(encoder))


def encoder_to_tensors(encoder: Encoder) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Return a description, and the arrays of each codec and each block as `GROUP/NAME`."""
    codecs = {name: it for name, it in vars(encoder.inputs).items() if isinstance(it, Codec)}
    description: dict[str, Any] = {
        "layouts": {name: asdict(codec.layout)["parts"] for name, codec in codecs.items()},
        "blocks": [{"snaps": block.snaps, "experts": block.experts} for block in encoder.blocks],
    }
    groups: dict[str, Codec | Memory] = {**codecs}
    groups |= {f"block{index}": block for index, block in enumerate(encoder.blocks)}
    arrays: dict[str, np.ndarray] = {}
    for group, part in groups.items():
        arrays |= {f"{group}/{name}": array for name, array in part.to_arrays().items()}
        if part.kind not in (_DEFAULT_CODEC, _DEFAULT_MEMORY):
            description.setdefault("kinds", {})[group] = part.kind
    if preprocessor := encoder.inputs.preprocessor:
        layout = preprocessor.layout
        texts = [index for index, part in enumerate(layout.parts) if isinstance(part, TextPart)]
        description["preprocessor"] = {**asdict(layout), "texts": texts}
        arrays |= {f"preprocessor/{name}": a for name, a in preprocessor.to_arrays().items()}
    return description, arrays


def stopped_encoder(run: str | PathLike[str]) -> Path | None:
    """Return the folder that holds the encoder of an unfinished run, if it got that far."""
    if (Path(run) / RESULT).exists():
        return None
    # With `overwrite=True`, the job works in a subfolder.
    config = stored_config(run)
    folders = [config.parent, Path(run)] if config else []
    return next((folder for folder in folders if (folder / ENCODER).is_file()), None)


def read_encoder(run: str | PathLike[str]) -> Encoder:
    """Return the encoder of a run, even of one that was stopped after storing it."""
    stopped = stopped_encoder(run)
    if not stopped and ENCODER not in (result := read_result(run))["files"]:
        command = result["command"]
        raise WayfoldError(f"{run} is a `{command}` run, with no encoder. Give a `train` run.")
    with reading_tensors(Path(stopped or run) / ENCODER, ENCODER_FORMAT) as (description, arrays):
        return encoder_from_tensors(description, arrays)


def encoder_from_tensors(description: dict[str, Any], arrays: dict[str, np.ndarray]) -> Encoder:
    """The inverse of `encoder_to_tensors`."""
    kinds = description.get("kinds", {})
    codec_types = {codec.kind: codec for codec in CODECS}
    memory_types = {memory.kind: memory for memory in MEMORIES}
    codecs, blocks = {}, []
    for name, parts in description["layouts"].items():
        layout = Layout(tuple(Part(**part) for part in parts))
        codec_type = codec_types[kinds.get(name, _DEFAULT_CODEC)]
        codecs[name] = codec_type.from_arrays(layout, _group(arrays, name))
    for index, block in enumerate(description["blocks"]):
        name = f"block{index}"
        memory_type = memory_types[kinds.get(name, _DEFAULT_MEMORY)]
        common = {"snaps": block["snaps"], "experts": tuple(block.get("experts", ()))}
        blocks.append(memory_type.from_arrays(_group(arrays, name), **common))
    preprocessor = None
    if stored := description.get("preprocessor"):
        leaves = enumerate(stored["parts"])
        parts = tuple((TextPart if i in stored["texts"] else Part)(**part) for i, part in leaves)
        layout = Layout(parts, tuple(ImagePart(**image) for image in stored["images"]))
        preprocessor = Preprocessor.from_arrays(layout, _group(arrays, "preprocessor"))
    return Encoder(EncoderInputs(codecs["observation"], codecs.get("action"), preprocessor), blocks)


def write_policy(folder: Path, policy: Policy) -> None:
    write_tensors(folder / policy.file_name, POLICY_FORMAT, *policy.to_tensors())


def read_agent(run: str | PathLike[str]) -> Agent:
    """Return the run's encoder with its policy, which is None if the run has finished none."""
    encoder = read_encoder(run)
    files = [] if stopped_encoder(run) else read_result(run)["files"]
    names = [kind.file_name for kind in POLICY_TYPES.values() if kind.file_name in files]
    if not names:
        return Agent(encoder, None)
    with reading_tensors(Path(run) / names[0], POLICY_FORMAT) as (description, tensors):
        policy_type = POLICY_TYPES[description.get("kind", "plan")]
        return Agent(encoder, policy_type.from_tensors(description, tensors))


def write_machines(
    folder: Path, machines: Sequence[ObservedSwitches], names: Sequence[str] = ()
) -> None:
    """Write each block's observed switches as JSON, and as DOT with the columns' `names`."""
    blocks = [asdict(machine) for machine in machines]
    for switch in (switch for block in blocks for switch in block["switches"]):
        if not switch["conditions"]:
            del switch["conditions"]
    stored = {"format": MACHINE_FORMAT, "blocks": blocks}
    write_whole(folder / MACHINE_JSON, json.dumps(stored) + "\n")
    write_whole(folder / MACHINE_DOT, _dot(machines, names))


def read_machines(run: str | PathLike[str]) -> list[ObservedSwitches]:
    """Return the observed switches of each block, or nothing if the run has no such file."""
    path = Path(stopped_encoder(run) or run) / MACHINE_JSON
    if not path.exists():
        return []
    try:
        stored = json.loads(path.read_bytes())
        check_format(path, stored["format"], MACHINE_FORMAT)
        return [
            ObservedSwitches(b["experts"], b["tasks"], [Switch(**s) for s in b["switches"]])
            for b in stored["blocks"]
        ]
    except WayfoldError:
        raise
    except (OSError, ValueError, LookupError, TypeError):
        raise WayfoldError(f"{path} is damaged. Restore it, or delete it.") from None


def _dot(machines: Sequence[ObservedSwitches], names: Sequence[str]) -> str:
    """Return a Graphviz graph, with a subgraph for each block."""
    lines = ["digraph tasks {", "  rankdir=LR;", "  node [shape=circle];"]
    for block, machine in enumerate(machines):
        title = _quoted(", ".join(machine.experts) or f"Block {block}")
        lines += [f"  subgraph cluster_{block} {{", f"    label={title};"]
        lines.append(f"    b{block}_reset [shape=point];")
        lines += [f'    b{block}_{task} [label="{task}"];' for task in range(machine.tasks)]
        for switch in machine.switches:
            source = "reset" if switch.source is None else switch.source
            edge = f"b{block}_{source} -> b{block}_{switch.target}"
            lines.append(f"    {edge} [label={_quoted(switch.describe(names))}];")
        lines.append("  }")
    return "\n".join([*lines, "}", ""])


def _quoted(text: str) -> str:
    """Quote a DOT label. JSON escapes quotes and backslashes in the same way."""
    return json.dumps(text, ensure_ascii=False)


def _group(arrays: dict[str, np.ndarray], group: str) -> dict[str, np.ndarray]:
    """Return the arrays that are named `GROUP/NAME`, by NAME."""
    prefix = f"{group}/"
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}
