"""Similarity batches as Parquet, one per file. docs/experts.md describes the format.

A folder of them comes from someone else, so nothing in it is trusted.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from gymnasium import Space, spaces

from ..algorithms.batches import MAX_TASKS, UNJUDGED, SimilarityBatch
from ..algorithms.encoder.inputs import Spaces, layout_for
from ..algorithms.episodes import MAX_EPISODE_STEPS
from ..algorithms.frames import MAX_FRAME_BYTES, is_image
from ..algorithms.spaces import Layout
from ..core.errors import WayfoldError
from .files import check_format, write_whole

FORMAT = 1
MAX_FILES, MAX_STEPS, MAX_NUMBERS = 1_000, 5_000_000, 200_000_000
"""The limits for one folder."""
_KEY = b"wayfold"
_REQUIRED = "episode", "step", "observation", "group"


def batch_files(folder: Path) -> list[Path]:
    """Return the folder's batch files, the oldest first."""
    files = (file for file in folder.iterdir() if file.suffix.lower() == ".parquet")
    return sorted(file for file in files if not file.name.startswith("."))


def add_batch(
    folder: Path,
    batch: SimilarityBatch,
    expert: str,
    layouts: tuple[Layout, Layout],
    code: Mapping[str, str] | None = None,
    recorded: Mapping[str, Any] | None = None,
) -> Path:
    """Write the batch to a new file in the folder, and return its path.

    Names sort from the oldest, and two writers at once cannot take the same one. `code` holds the
    fingerprints of the expert and the environment, each under what a message calls it.
    `recorded` is the JSON of a `RecordedSpaces`.
    """

    def list_column(rows: np.ndarray, layout: Layout, absent: np.ndarray | None = None) -> pa.Array:
        offsets = np.arange(len(rows) + 1, dtype=np.int32) * rows.shape[1]
        mask = None if absent is None else pa.array(absent)
        return pa.ListArray.from_arrays(offsets, (rows + layout.starts).ravel(), mask=mask)

    columns = {
        "episode": np.repeat(np.arange(len(batch.lengths)), batch.lengths),
        "step": batch.times,
        "observation": list_column(layouts[0].numbers(batch.observations), layouts[0]),
        "action": list_column(batch.actions, layouts[1], batch.times == 0),
        "group": pa.array(batch.groups, mask=batch.groups == UNJUDGED),
    }
    if frames := layouts[0].frames(batch.observations) if layouts[0].images else []:
        pixels = np.hstack([frame.reshape(len(frame), -1) for frame in frames])
        kind, buffers = pa.binary(pixels.shape[1]), [None, pa.py_buffer(pixels)]
        columns["frames"] = pa.Array.from_buffers(kind, len(pixels), buffers)
    spaces_entry = {"spaces": recorded} if recorded else {}
    header = json.dumps({"format": FORMAT, "expert": expert, "code": code, **spaces_entry})
    pq.write_table(pa.table(columns, metadata={_KEY: header}), sink := pa.BufferOutputStream())
    content = sink.getvalue().to_pybytes()
    number, checksum = len(batch_files(folder)), hashlib.sha256(content).hexdigest()[:8]
    path = folder / f"batch-{number:04}-{checksum}.parquet"
    write_whole(path, content)
    return path


def changed_code(folder: Path, expert: str, code: Mapping[str, str]) -> list[str]:
    """Return the keys of `code` that had another fingerprint in an earlier batch of this expert.

    The batches must have passed `read_batches`.
    """
    headers = (read_header(pq.read_schema(path)) for path in batch_files(folder))
    earlier = [header.get("code") for header in headers if header.get("expert") == expert]
    earlier = [old for old in earlier if isinstance(old, dict)]
    return [key for key, now in code.items() if any(old.get(key, now) != now for old in earlier)]


def read_batches(folder: Path, env_spaces: Spaces) -> Iterator[tuple[str | None, SimilarityBatch]]:
    """Yield each file's expert, if it names one, and its checked batch, the oldest first.

    The sizes in a file's metadata are checked before any of its rows are read.
    """
    paths, layout = batch_files(folder), layout_for(env_spaces[0])
    steps = numbers = 0
    for path in paths:
        try:
            with pq.ParquetFile(path) as file:
                metadata = file.metadata
                groups = map(metadata.row_group, range(metadata.num_row_groups))
                chunks = [group.column(n) for group in groups for n in range(group.num_columns)]
                steps += metadata.num_rows
                numbers += sum(chunk.num_values for chunk in chunks)
                size = sum(chunk.total_uncompressed_size for chunk in chunks)
                too_many_numbers = max(numbers, size // 8) > MAX_NUMBERS
                _check_frame_bytes(steps, layout)
                if len(paths) > MAX_FILES or steps > MAX_STEPS or too_many_numbers:
                    raise WayfoldError(
                        f"A folder may hold {MAX_FILES:,} files, {MAX_STEPS:,} steps and "
                        f"{MAX_NUMBERS:,} numbers. Keep fewer batches in it."
                    )
                name = read_header(file.schema_arrow).get("expert")
                _check_frames_column(file.schema_arrow, layout)
                batch = _to_batch(_read_table(path, file.schema_arrow), env_spaces)
                yield None if name is None else str(name)[:200], batch
        except WayfoldError as error:
            raise WayfoldError(f"{path}: {error}") from None
        except (OSError, ValueError, AttributeError, pa.ArrowException) as error:
            raise damaged_batch(path, error) from None


def damaged_batch(path: Path, cause: Exception) -> WayfoldError:
    return WayfoldError(
        f"{path} is damaged, or is no batch ({cause}). Write it again, "
        "or move it out of the folder."
    )


def most_steps(layout: Layout) -> int:
    """Return how many steps with such observations a folder may hold."""
    return min(MAX_STEPS, MAX_FRAME_BYTES // layout.width) if layout.images else MAX_STEPS


def check_room(folder: Path, env_spaces: Spaces, new_steps: int) -> None:
    """Refuse a new batch that would take the folder past the limits of `read_batches`."""
    paths = batch_files(folder) if folder.exists() else []
    observation, action = map(layout_for, env_spaces)
    # A row also holds its episode, its step and its group. Frames have a far lower limit.
    row_numbers = len(observation.sizes) + len(action.sizes) + 3
    limit = min(most_steps(observation), MAX_NUMBERS // row_numbers)
    steps = new_steps + sum(pq.read_metadata(path).num_rows for path in paths)
    if steps > limit or len(paths) >= MAX_FILES:
        excess = f"{limit:,} steps" if steps > limit else f"{MAX_FILES:,} files"
        remedy = "Lower `steps=`." if new_steps > limit else "Choose another `out=`."
        raise WayfoldError(f"{folder} would hold over {excess}. {remedy}")


def _check_frame_bytes(steps: int, layout: Layout) -> None:
    if layout.images and steps > (limit := most_steps(layout)):
        raise WayfoldError(f"A folder may hold {limit:,} such frames. Keep fewer batches in it.")


def _check_frames_column(schema: pa.Schema, layout: Layout) -> None:
    size = layout.width - 4 * len(layout.sizes) if layout.images else 0
    found = schema.field("frames").type if "frames" in schema.names else None
    if found != (pa.binary(size) if size else None):
        raise WayfoldError(
            f"Its column frames is {found or 'missing'}, and this environment's frames have "
            f"{size:,} bytes. Use the `env=` that the episodes came from."
        )


def read_header(schema: pa.Schema) -> Any:
    """Return the JSON that wayfold keeps in a batch's schema. Refuse a later format."""
    header = json.loads((schema.metadata or {}).get(_KEY, "{}"))
    check_format(Path("It"), header.get("format", FORMAT), FORMAT)  # Callers add the file's name.
    return header


def _read_table(path: Path, schema: pa.Schema) -> pa.Table:
    if missing := [name for name in _REQUIRED if name not in schema.names]:
        raise WayfoldError(
            f"It has no column {missing[0]}. A batch has {', '.join(_REQUIRED)} and perhaps action."
        )
    # Text stays a dictionary, or one long value that repeats could fill the memory.
    names = [name for name in (*_REQUIRED, "action") if name in schema.names]
    has_frames = "frames" in schema.names
    table = pq.read_table(
        path, columns=names + ["frames"] * has_frames, read_dictionary=names, partitioning=None
    )
    if not len(table):
        raise WayfoldError("It has no rows. Move it out of the folder.")
    return table.unify_dictionaries()


def episode_order(table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    """Return the order of the rows by episode and step, and the number of rows of each episode."""
    episodes = column_labels(table, "episode")
    steps = column_numbers(table["step"].combine_chunks(), "step")
    order = np.lexsort([steps, episodes])
    lengths = np.bincount(episodes + 1)[1:]
    if episodes.min() < 0 or lengths.max() > MAX_EPISODE_STEPS + 1:
        raise WayfoldError(f"Every row needs an episode, of at most {MAX_EPISODE_STEPS:,} steps.")
    times = np.arange(len(table)) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    if (wrong := order[steps[order] != times]).size:
        raise WayfoldError(
            f"In episode {table['episode'][int(wrong[0])].as_py()!r:.50}, a step is missing or "
            "comes twice. Number each episode's steps 0, 1, 2 and so on, from the reset."
        )
    return order, lengths


def _to_batch(table: pa.Table, env_spaces: Spaces) -> SimilarityBatch:
    """Sort the rows by episode and step, and check every value against the spaces."""
    order, lengths = episode_order(table)
    times = table["step"].to_numpy()[order]
    groups = column_labels(table, "group")[order]
    if groups.max() >= MAX_TASKS:
        raise WayfoldError(
            f"It has over {MAX_TASKS:,} groups. Give one to each task, not each step."
        )
    actions = np.zeros((len(table), len(layout_for(env_spaces[1]).sizes)), np.float32)
    if "action" in table.column_names:
        actions[times > 0] = _rows(table["action"].take(order[times > 0]), "action", env_spaces[1])
    observations = _rows(table["observation"].take(order), "observation", env_spaces[0])
    if "frames" in table.column_names:
        frames = table["frames"].take(order).combine_chunks()
        if frames.null_count:
            raise WayfoldError("Its column frames holds null. Give every row its frames.")
        pixels = np.frombuffer(frames.buffers()[1], np.uint8, len(frames) * frames.type.byte_width)
        observations = layout_for(env_spaces[0]).join(
            observations, [pixels.reshape(len(table), -1)]
        )
    return SimilarityBatch(observations, actions, groups, lengths)


def column_labels(table: pa.Table, name: str) -> np.ndarray:
    """Number a column's distinct values from 0, in sorted order. Null and NaN get UNJUDGED."""
    column = pc.dictionary_encode(table[name].combine_chunks())
    is_missing = pc.is_null(column.dictionary, nan_is_null=True)
    value_ranks = pc.if_else(is_missing, None, pc.rank(column.dictionary))
    ranks = pc.fill_null(value_ranks.take(column.indices), 0).to_numpy()
    return (np.unique(np.append(ranks, 0), return_inverse=True)[1][:-1] - 1).astype(np.int32)


def column_numbers(values: pa.Array, name: str) -> np.ndarray:
    """Return the finite numbers of the column `name`, as float64."""
    kind = values.type
    if not (pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)):
        raise WayfoldError(f"Its column {name} holds {kind}. Write numbers there.")
    numbers = values.to_numpy(zero_copy_only=False).astype(np.float64)
    if not (np.abs(numbers) < 1e38).all():
        raise WayfoldError(f"Its column {name} holds null, NaN or infinity. Write finite numbers.")
    return numbers


def _rows(column: pa.ChunkedArray, name: str, space: Space[Any]) -> np.ndarray:
    """Return a column of observations or actions as rows of the space's layout, (steps, width)."""
    values = column.combine_chunks()
    is_list = hasattr(values, "flatten") and hasattr(values.type, "value_type")
    widths = pc.fill_null(pc.list_value_length(values), 0).to_numpy() if is_list else np.ones(1)
    width = _check_widths(widths, name, space)
    rows = column_numbers(values.flatten() if is_list else values, name).reshape(len(values), width)
    check_in_space(rows, name, space)
    return (rows - layout_for(space).starts).astype(np.float32)


def _check_widths(widths: np.ndarray, name: str, space: Space[Any]) -> int:
    width = len(layout_for(space).sizes)
    if (widths != width).any():
        raise WayfoldError(
            f"An {name} has {widths[widths != width][0]:.0f} numbers, and this environment's "
            f"{space} has {width}. Use the `env=` that the episodes came from."
        )
    return width


def check_in_space(rows: np.ndarray, name: str, space: Space[Any]) -> None:
    """Refuse rows of the environment's own finite numbers, (steps, width), that leave the space."""
    _check_widths(np.array(rows.shape[1:]), name, space)
    layout = layout_for(space)
    low, high = np.array([*_bounds(space)], dtype=np.float64).reshape(-1, 2).T
    slack = 1e-6 * np.abs(rows) * (layout.sizes == 0)  # A float32 bound may round inward.
    outside = (rows + slack < low) | (rows - slack > high) | (layout.sizes > 0) & (rows % 1 != 0)
    if outside.any():
        raise WayfoldError(
            f"The {name} {rows[outside.any(axis=1)][0].tolist()!s:.200} is not in this "
            f"environment's {space}. Use the `env=` that the episodes came from."
        )


def _bounds(space: Space[Any]) -> Iterator[tuple[float, float]]:
    """Yield each column's lowest and highest value."""
    match space:
        case spaces.Dict() | spaces.Tuple():
            for inner in space.values() if isinstance(space, spaces.Dict) else space:
                yield from _bounds(inner)
        case spaces.Box() if is_image(space):
            return
        case spaces.Box():
            yield from zip(space.low.ravel(), space.high.ravel(), strict=True)
        case _:
            layout = layout_for(space)
            yield from zip(layout.starts, layout.starts + layout.sizes - 1, strict=True)


def values_from_rows(space: Space[Any], rows: np.ndarray) -> list[Any]:
    """Turn rows of the environment's own numbers, (steps, width), into values of the space."""
    return unbatch(space, _split_columns(space, iter(rows.T)))


def _split_columns(space: Space[Any], columns: Iterator[np.ndarray]) -> Any:
    """Take the space's columns, and nest them as Minari does: an array (steps, ...) per leaf."""
    match space:
        case spaces.Dict():
            return {key: _split_columns(inner, columns) for key, inner in space.items()}
        case spaces.Tuple():
            return tuple(_split_columns(inner, columns) for inner in space)
    shape = space.shape or ()
    taken = [next(columns) for _ in range(int(np.prod(shape)))]
    return np.stack(taken, axis=1).reshape(-1, *shape).astype(space.dtype)


def unbatch(space: Space[Any], nested: Any) -> list[Any]:
    """Turn nested arrays, each (steps, ...), into one value of the space for each step."""
    match space:
        case spaces.Dict():
            parts = (unbatch(inner, nested[key]) for key, inner in space.items())
            return [dict(zip(space.keys(), step, strict=True)) for step in zip(*parts, strict=True)]
        case spaces.Tuple():
            return [*zip(*map(unbatch, space, nested), strict=True)]
    return [*nested] if space.shape else np.ravel(nested).tolist()
