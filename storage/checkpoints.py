"""An unfinished job's progress: a folder with one safetensors file for each thing kept."""

from pathlib import Path
from typing import Any

import numpy as np

from ..algorithms.memo import Memo
from .tensors import read_description, reading_tensors, write_tensors
from .trees import flatten, rebuild

FORMAT = 1
"""Checkpoints name the classes that they hold, so moving or changing one makes a new format."""


class Checkpoints(Memo):
    def __init__(self, folder: Path, metrics: Path) -> None:
        self.folder, self._metrics = folder, metrics
        self.data: str | None = None
        """The digest of the job's input, which every checkpoint carries."""

    def keep(self, name: str, value: object) -> None:
        arrays: list[np.ndarray] = []
        description = {
            "value": flatten(value, arrays),
            "data": self.data,
            "logged": self._metrics.stat().st_size,
        }
        self.folder.mkdir(exist_ok=True)
        numbered = {str(at): array for at, array in enumerate(arrays)}
        write_tensors(self._path(name), FORMAT, description, numbered)

    def recall(self, name: str) -> Any:
        if not self._path(name).exists():
            return None
        with reading_tensors(self._path(name), FORMAT) as (description, arrays):
            return rebuild(description["value"], [arrays[str(at)] for at in range(len(arrays))])

    def files(self) -> list[Path]:
        return sorted(self.folder.glob("*.safetensors"))

    def are_outdated(self) -> bool:
        return any(read_description(path)["format"] != FORMAT for path in self.files())

    def latest(self) -> tuple[int, str | None]:
        """The size that the metrics had at the last checkpoint, and the digest that it carries."""
        found = map(read_description, self.files())
        return max(((one["logged"], one["data"]) for one in found), default=(0, None))

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"
