"""Named arrays with a JSON description and a checksum, in one safetensors file."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from ..core.errors import WayfoldError
from .files import check_format, write_whole

# One key, because safetensors writes several in an order that varies from run to run.
_KEY = "wayfold"
# The checksum is the SHA-256 of the whole file, taken with these zeros in the checksum's place.
_BLANK = "0" * 64


def write_tensors(
    path: Path, version: int, description: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
) -> None:
    metadata = {_KEY: json.dumps({"sha256": _BLANK, "format": version, **description})}
    content = save({name: np.ascontiguousarray(a) for name, a in arrays.items()}, metadata)
    checksum = hashlib.sha256(content).hexdigest()
    write_whole(path, content.replace(_BLANK.encode(), checksum.encode(), 1))


@contextmanager
def reading_tensors(path: Path, version: int) -> Iterator[tuple[Any, dict[str, np.ndarray]]]:
    """The description and the arrays. A part that the block then misses counts as damage."""
    with _opened(path) as (description, file):
        check_format(path, description["format"], version)
        yield description, {name: file.get_tensor(name) for name in list(file.keys())}


def read_description(path: Path) -> Any:
    with _opened(path) as (description, _):
        return description


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    try:
        with safe_open(path, framework="numpy") as file:
            description = json.loads(file.metadata()[_KEY])
            # Files with no checksum start with their format. To look for the key "sha256" instead
            # would let damage to that key turn the check off.
            if next(iter(description), None) != "format":
                _verify(path, description.pop("sha256"))
            yield description, file
    except WayfoldError:
        raise
    except (OSError, SafetensorError, LookupError, TypeError, ValueError) as error:
        raise WayfoldError(f"{path} is missing or damaged. Restore it, or rerun.") from error


def _verify(path: Path, checksum: str) -> None:
    with path.open("rb") as file:
        header = file.read(8)
        header += file.read(int.from_bytes(header, "little"))
        blanked = header.replace(str(checksum).encode(), _BLANK.encode(), 1)
        found = hashlib.file_digest(file, lambda: hashlib.sha256(blanked))
    if found.hexdigest() != checksum:
        raise ValueError("The checksum does not match.")
