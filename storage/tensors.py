"""Named arrays with a JSON description, in one safetensors file."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from ..errors import WayfoldError
from .files import check_format, write_whole

# One key, because safetensors writes several in an order that varies from run to run.
_KEY = "wayfold"


def write_tensors(
    path: Path, version: int, description: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
) -> None:
    metadata = {_KEY: json.dumps({"format": version, **description})}
    write_whole(path, save({name: np.ascontiguousarray(a) for name, a in arrays.items()}, metadata))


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
            yield json.loads(file.metadata()[_KEY]), file
    except WayfoldError:
        raise
    except (OSError, SafetensorError, LookupError, TypeError, ValueError) as error:
        raise WayfoldError(f"{path} is missing or damaged. Restore it, or rerun.") from error
