"""An unfinished job's progress: a folder with one safetensors file for each saved value.

A value is stored as JSON beside a list of arrays. Unlike a pickle, that can run no code.
"""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import fields, is_dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from ..core.checkpointer import Checkpointer
from ..core.errors import WayfoldError
from .files import OWNER_ONLY, guarding, remove_if_empty, target_of_scratch
from .run_contents import check_free, is_plain_file
from .tensors import read_description, reading_tensors, write_tensors

FORMAT = 3
"""Checkpoints hold the names of modules, classes and fields, so renaming one makes a new format."""
RECORD_MODULE = re.compile(r"wayfold\.(algorithms|core|distributed|experts|movement|rewards)\..+")
"""A checkpoint can make the job import nothing else."""
DIGEST_PREFIX = "2-"


def flatten(value: Any, arrays: list[np.ndarray]) -> Any:
    """The JSON for `value`. Its arrays are appended to `arrays`."""
    kind = type(value)
    if isinstance(value, np.ndarray | np.generic):
        arrays.append(np.ravel(value))
        return {"array": len(arrays) - 1, "shape": value.shape}
    if isinstance(value, np.random.Generator):
        return {"generator": value.bit_generator.state}
    if names := _field_names(kind):
        parts = {name: flatten(getattr(value, name), arrays) for name in names}
        return {"record": f"{kind.__module__}.{kind.__name__}", "fields": parts}
    if isinstance(value, Mapping):
        return {"pairs": flatten([[*pair] for pair in value.items()], arrays)}
    if isinstance(value, tuple):
        return {"tuple": flatten([*value], arrays)}
    return [flatten(item, arrays) for item in value] if isinstance(value, list) else value


def rebuild(tree: Any, arrays: Sequence[np.ndarray]) -> Any:
    """The inverse of `flatten`."""
    match tree:
        case {"array": index, "shape": shape}:
            return arrays[index].reshape(shape)[()]
        case {"generator": state}:
            generator = np.random.default_rng()
            generator.bit_generator.state = state
            return generator
        case {"record": name, "fields": parts}:
            return _record_type(name)(
                **{field: rebuild(part, arrays) for field, part in parts.items()}
            )
        case {"pairs": pairs}:
            return dict(rebuild(pairs, arrays))
        case {"tuple": items}:
            return tuple(rebuild(items, arrays))
        case list():
            return [rebuild(item, arrays) for item in tree]
    return tree


def digest(value: object) -> str:
    """A hash of the contents of `value`, in which the names of classes and fields play no part."""

    def without_names(node: dict[str, Any]) -> Any:
        return [*node["fields"].values()] if node.keys() == {"record", "fields"} else node

    arrays: list[np.ndarray] = []
    tree = json.loads(json.dumps(flatten(value, arrays)), object_hook=without_names)
    hashed = hashlib.sha256(json.dumps(tree).encode())
    for array in arrays:
        hashed.update(array.data)
    return DIGEST_PREFIX + hashed.hexdigest()


def _field_names(kind: Any) -> Sequence[str]:
    if is_dataclass(kind):
        return [field.name for field in fields(kind)]
    return getattr(kind, "_fields", ())


def _record_type(name: str) -> Any:
    """Import the class, since a resumed job skips the code that first imported it."""
    module, _, own_name = name.rpartition(".")
    if RECORD_MODULE.fullmatch(module):
        kind = getattr(import_module(module), own_name, None)
        if isinstance(kind, type) and _field_names(kind) and kind.__module__ == module:
            return kind
    raise TypeError(f"{name} is no record of wayfold's.")


class Checkpoints(Checkpointer):
    """A run's checkpoints. They may hold single visits, so only their owner can read them."""

    def __init__(self, folder: Path, metrics: Path) -> None:
        self.folder, self._metrics = folder, metrics
        self.data: str | None = None
        """The digest of the job's input, which every checkpoint carries."""

    def save(self, name: str, value: object) -> None:
        arrays: list[np.ndarray] = []
        description = {
            "name": name,
            "value": flatten(value, arrays),
            "data": self.data,
            "logged": self._metrics.stat().st_size,
        }
        self.folder.mkdir(OWNER_ONLY, exist_ok=True)
        numbered = {str(index): array for index, array in enumerate(arrays)}
        with guarding(self.folder, self._check_write):
            write_tensors(self._path(name), FORMAT, description, numbered)

    def load(self, name: str) -> Any:
        if not self._path(name).exists():
            return None
        with reading_tensors(self._path(name), FORMAT) as (description, arrays):
            return rebuild(description["value"], [arrays[str(i)] for i in range(len(arrays))])

    def files(self) -> list[Path]:
        """The checkpoint files, without any of the user's that lie among them."""
        return sorted(filter(_is_checkpoint, self._entries("*.safetensors")))

    def remove_scratch(self) -> None:
        for path in self._entries(".*.safetensors.*.partial"):
            if target_of_scratch(path.name):
                path.unlink()

    def remove(self) -> None:
        self.remove_scratch()
        for path in self.files():
            path.unlink()
        remove_if_empty(self.folder)

    def are_outdated(self) -> bool:
        return any(read_description(path)["format"] != FORMAT for path in self.files())

    def latest(self) -> tuple[int, str | None]:
        """The size that the metrics had at the last checkpoint, and the digest that it carries."""
        found = map(read_description, self.files())
        return max(((saved["logged"], saved["data"]) for saved in found), default=(0, None))

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"

    def _entries(self, pattern: str) -> list[Path]:
        paths = () if self.folder.is_symlink() else self.folder.glob(pattern)
        return [*filter(is_plain_file, paths)]

    def _check_write(self, path: Path) -> bool:
        if not _is_checkpoint(path):
            check_free(self.folder, {path.name}, own=set())
        return True


def _is_checkpoint(path: Path) -> bool:
    try:
        description = read_description(path)
    except WayfoldError:
        return False
    # A copy that the user keeps under another name is the user's.
    return "logged" in description and description.get("name", path.stem) == path.stem
