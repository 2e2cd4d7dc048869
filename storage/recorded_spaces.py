"""The spaces that a batch records, so that an encoder can be trained with no environment.

They are the environment's own or, for a log that names none, inferred from its values.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow.parquet as pq
from gymnasium import Space, spaces

from ..algorithms.encoder.inputs import Spaces, layout_for
from ..algorithms.frames import MAX_IMAGE_NUMBERS, ImagePart, is_image
from ..algorithms.spaces import MAX_CATEGORIES, is_text
from ..core.errors import WayfoldError
from .batches import MAX_FILES, batch_files, damaged_batch, read_header

MAX_VALUES_PER_COLUMN = 256
"""Among several columns, whole numbers over a wider range are taken for measurements."""
_MAX_TEXT_LENGTH = 10_000


@dataclass(frozen=True)
class RecordedSpaces:
    """What a batch says about the environment of its episodes."""

    spaces: Spaces
    max_episode_steps: int
    env: str | None = None
    """The environment's name, unless the episodes came from a log alone."""
    are_inferred: bool = False

    def to_json(self) -> dict[str, Any]:
        return {
            "observation": _space_to_json(self.spaces[0]),
            "action": _space_to_json(self.spaces[1]),
            "max_episode_steps": self.max_episode_steps,
            "env": self.env,
            "inferred": self.are_inferred,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        both = _space_from_json(stored["observation"]), _space_from_json(stored["action"])
        for space in both:
            layout_for(space)  # It raises for a space that is too large.
        env = stored["env"] and str(stored["env"])[:200]
        return cls(both, int(stored["max_episode_steps"]), env, bool(stored["inferred"]))


def read_recorded_spaces(folder: Path) -> list[RecordedSpaces]:
    """Return the records of those batches in the folder that have one."""
    records = []
    for path in batch_files(folder)[:MAX_FILES]:
        try:
            header = read_header(pq.read_schema(path))
            records += [RecordedSpaces.from_json(header["spaces"])] if "spaces" in header else []
        except WayfoldError as error:
            raise WayfoldError(f"{path}: {error}") from None
        except Exception as error:  # Gymnasium checks spaces by assertion.
            raise damaged_batch(path, error) from None
    return records


def common_spaces(records: Sequence[RecordedSpaces]) -> RecordedSpaces:
    """Return the first record that was not inferred, or else spaces that hold all inferred ones."""
    longest = max(record.max_episode_steps for record in records)
    if declared := next((record for record in records if not record.are_inferred), None):
        return RecordedSpaces(declared.spaces, longest, declared.env)
    observation, action = map(_covering, zip(*(record.spaces for record in records), strict=True))
    return RecordedSpaces((observation, action), longest, are_inferred=True)


def infer_space(rows: np.ndarray) -> Space[Any]:
    """Return a space for these values, (steps, columns).

    Whole numbers of a small range are categories, which count from 0 if that keeps the range small.
    Anything else is an unbounded Box.
    """
    columns = rows.shape[1]
    widest = MAX_CATEGORIES if columns == 1 else MAX_VALUES_PER_COLUMN
    low, high = rows.min(axis=0), rows.max(axis=0)
    starts = np.where(high < widest, np.minimum(low, 0), low)
    sizes = high - starts + 1
    is_small = sizes.max() <= widest and sizes.sum() <= MAX_CATEGORIES and abs(rows).max() < 2**31
    if not is_small or (rows % 1).any():
        return spaces.Box(-np.inf, np.inf, (columns,), np.float64)
    if columns == 1:
        return spaces.Discrete(int(sizes[0]), start=int(starts[0]))
    return spaces.MultiDiscrete(sizes.astype(np.int64), start=starts.astype(np.int64))


def _covering(inferred: Iterable[Space[Any]]) -> Space[Any]:
    """Return the space that would be inferred from the values of all these spaces."""
    extremes = []
    for space in inferred:
        if isinstance(space, spaces.Box):
            return space
        layout = layout_for(space)
        extremes += [layout.starts, layout.starts + layout.sizes - 1]
    if len({len(row) for row in extremes}) > 1:
        raise WayfoldError(
            "The batches differ in how many numbers an observation or an action has, so they come "
            "from different environments. Give each environment a folder and a run of its own."
        )
    return infer_space(np.array(extremes))


def _space_to_json(space: Space[Any]) -> dict[str, Any]:
    match space:
        case spaces.Dict():
            return {"dict": [[key, _space_to_json(inner)] for key, inner in space.items()]}
        case spaces.Tuple():
            return {"tuple": [*map(_space_to_json, space)]}
        case spaces.Discrete():
            return {"discrete": int(space.n), "start": int(space.start)}
        case spaces.MultiDiscrete():
            return {"multi_discrete": space.nvec.tolist(), "start": space.start.tolist()}
        case spaces.MultiBinary():
            return {"multi_binary": space.shape}
        case spaces.Box() if is_image(space):
            image = ImagePart.of(space, [])
            return {"box": space.shape, "image_range": [image.low, image.high]}
        case _ if is_text(space):
            return {"text": True}
        # Learning needs no bounds, and real logs often stray outside theirs.
        case _:
            return {"box": space.shape}


def _space_from_json(stored: dict[str, Any]) -> Space[Any]:
    match stored:
        case {"dict": items}:
            return spaces.Dict([(key, _space_from_json(inner)) for key, inner in items])
        case {"tuple": items}:
            return spaces.Tuple(map(_space_from_json, items))
        case {"discrete": count, "start": start}:
            return spaces.Discrete(count, start=start)
        case {"multi_discrete": counts, "start": starts}:
            return spaces.MultiDiscrete(counts, start=starts)
        case {"multi_binary": shape}:
            return spaces.MultiBinary(shape)
        case {"box": shape} if math.prod(map(int, shape)) <= MAX_IMAGE_NUMBERS:
            low, high = stored.get("image_range", (-np.inf, np.inf))
            return spaces.Box(low, high, tuple(shape))
        case {"text": True}:
            return spaces.Text(_MAX_TEXT_LENGTH)
    raise ValueError("it records an unknown kind of space")
