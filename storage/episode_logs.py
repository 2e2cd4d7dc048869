"""Reading logged episodes, for `judge`: a Minari data set's folder, or Parquet.

docs/experts.md describes both. A log holds rewards, so it is read on the expert's side alone.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from gymnasium import Space, spaces

from ..algorithms.encoder.inputs import Spaces, layout_for
from ..algorithms.episodes import MAX_EPISODE_STEPS, Episode, Rollout
from ..core.errors import WayfoldError, import_extra
from .batches import (
    MAX_NUMBERS,
    MAX_STEPS,
    check_in_space,
    column_labels,
    column_numbers,
    episode_order,
    unbatch,
    values_from_rows,
)
from .recorded_spaces import infer_space

_REQUIRED = "episode", "step", "observation", "action"
_FILE = "__fragment_index"
"""pyarrow's name for the number of the file that a row came from."""
_MINARI_METADATA = "metadata.json"


@dataclass(frozen=True)
class EpisodeLog:
    """The episodes of a log, with their rewards, in the values of its spaces."""

    rollouts: list[Rollout]
    """Their seeds mean nothing. Without rewards in the log, every reward is 0."""
    spaces: Spaces
    are_spaces_inferred: bool
    has_rewards: bool


def read_episode_log(path: Path, env_spaces: Spaces | None = None) -> EpisodeLog:
    """Read a Minari data set's folder, a Parquet file, or a folder of Parquet files.

    If `env_spaces` are given, the episodes must fit them.
    """
    if not path.exists():
        raise WayfoldError(
            f"{path} does not exist. Give `episodes=` a Parquet file, or the folder of a Minari "
            "data set. Minari keeps those under ~/.minari/datasets."
        )
    minari_data = [each for each in (path / "data", path) if (each / _MINARI_METADATA).is_file()]
    try:
        if minari_data and b"total_episodes" in (minari_data[0] / _MINARI_METADATA).read_bytes():
            log = _read_minari(minari_data[0], env_spaces)
        else:
            log = _read_parquet(path, env_spaces)
    except WayfoldError as error:
        raise WayfoldError(f"{path}: {error}") from None
    # Minari checks its files by assertion.
    except (
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AssertionError,
        pa.ArrowException,
    ) as error:
        raise WayfoldError(
            f"{path} is damaged, or is neither Parquet nor a Minari data set ({error!s:.300}). "
            "Write it again as one of those."
        ) from None
    if not any(rollout.steps for rollout in log.rollouts):
        raise WayfoldError(f"{path} holds no steps. Log some episodes first.")
    return log


def _check_size(steps: int, numbers: int) -> None:
    if steps > MAX_STEPS or numbers > MAX_NUMBERS:
        raise WayfoldError(
            f"A log may hold {MAX_STEPS:,} steps and {MAX_NUMBERS:,} numbers. Keep fewer episodes."
        )


def _read_parquet(path: Path, env_spaces: Spaces | None) -> EpisodeLog:
    table = _read_table(path)
    order, lengths = episode_order(table)
    table, ends = table.take(order), np.cumsum(lengths)
    is_reset = table["step"].to_numpy() == 0
    if is_reset.all():
        raise WayfoldError("It holds no steps but resets. Log some episodes first.")
    _check_first_actions(table["action"].filter(is_reset))

    given = env_spaces or (None, None)
    observation_space, observations = _values(table["observation"], "observation", given[0])
    action_space, actions = _values(table["action"].filter(~is_reset), "action", given[1])
    rewards = [0.0] * len(table)
    if has_rewards := "reward" in table.column_names:
        rewards = _matrix(table["reward"].filter(~is_reset), "reward", width=1).ravel().tolist()
    infos = _table_infos(table)

    rollouts = []
    for number, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        acted = slice(start - number, end - number - 1)  # Each reset so far had no action.
        episode = Episode(observations[start:end], actions[acted], infos[start:end])
        terminated = bool(infos[end - 1].get("terminated"))
        rollouts.append(Rollout(0, episode, rewards[acted], terminated, ended=True))
    return EpisodeLog(rollouts, (observation_space, action_space), not env_spaces, has_rewards)


def _read_table(path: Path) -> pa.Table:
    """Read all the files as one table, in which no two episodes have the same name."""
    files = [path]
    if path.is_dir():
        found = (file for file in path.rglob("*") if file.suffix.lower() == ".parquet")
        files = sorted(file for file in found if file.is_file() and file.name[0] not in "._")
    if not files:
        raise WayfoldError("It holds neither a Minari data set nor a .parquet file.")
    metadata = [*map(pq.read_metadata, files)]
    groups = [each.row_group(n) for each in metadata for n in range(each.num_row_groups)]
    numbers = sum(group.column(n).num_values for group in groups for n in range(group.num_columns))
    _check_size(sum(each.num_rows for each in metadata), numbers)

    dataset = ds.dataset([*map(str, files)], partitioning="hive", partition_base_dir=str(path))
    schemas = [dataset.schema, *(each.schema.to_arrow_schema() for each in metadata)]
    dataset = dataset.replace_schema(pa.unify_schemas(schemas, promote_options="permissive"))
    if missing := [name for name in _REQUIRED if name not in dataset.schema.names]:
        raise WayfoldError(
            f"It has no column {missing[0]}, only {', '.join(dataset.schema.names):.300}. "
            f"Name its columns {', '.join(_REQUIRED)} and reward."
        )
    table = dataset.to_table(columns=[*dataset.schema.names, _FILE]).unify_dictionaries()
    if not len(table):
        raise WayfoldError("It has no rows. Log some episodes first.")

    # An episode may go on in another file, or each file may number its own from the start.
    episodes, file_numbers = column_labels(table, "episode"), table[_FILE].to_numpy()
    begun = episodes[column_numbers(table["step"].combine_chunks(), "step") == 0]
    if len(files) > 1 and episodes.min() >= 0 and len(np.unique(begun)) < len(begun):
        file_names = pa.array([str(file.relative_to(path)) for file in files]).take(file_numbers)
        names = pc.binary_join_element_wise(table["episode"].cast(pa.string()), file_names, " of ")
        table = table.set_column(table.column_names.index("episode"), "episode", names)
    return table.drop_columns(_FILE)


def _check_first_actions(at_resets: pa.ChunkedArray) -> None:
    """Refuse a log whose actions stand beside the observations that they were taken from.

    One value at every reset is only a placeholder for null.
    """
    if len({repr(action) for action in at_resets.drop_null().to_pylist()}) > 1:
        raise WayfoldError(
            "Its rows for step 0 hold actions, so each action seems to stand beside the "
            "observation that it was taken from. Move each action and its reward down one row, "
            "beside the observation that it led to, and leave them null at step 0."
        )


def _matrix(column: pa.ChunkedArray, name: str, width: int | None = None) -> np.ndarray:
    """Return a column of numbers, or of equally long lists of them, as (rows, width)."""
    values = column.combine_chunks()
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if values.null_count:
        raise WayfoldError(
            f"Its column {name} holds null. Every row needs an observation and, after step 0, the "
            "action that led to it and that action's reward."
        )
    if not hasattr(values.type, "value_type"):
        return column_numbers(values, name)[:, None]
    widths = np.unique(pc.list_value_length(values))
    if len(widths) > 1 or widths[0] == 0 or width not in (None, widths[0]):
        raise WayfoldError(
            f"Its column {name} holds lists of {' and of '.join(map(str, widths[:2]))} numbers. "
            f"Write {'one number' if width else 'equally many, and at least one,'} in each row."
        )
    return column_numbers(values.flatten(), name).reshape(len(values), -1)


def _values(column: pa.ChunkedArray, name: str, space: Space[Any] | None) -> tuple[Space, list]:
    """Return the column's space, inferred unless it is given, and each row's value in it."""
    if space is not None and not layout_for(space).is_numeric:
        raise WayfoldError("A log in Parquet holds no images or text. Write it with Minari.")
    rows = _matrix(column, name)
    if space is None:
        space = infer_space(rows)
        if isinstance(space, spaces.Box) and not hasattr(column.type, "value_type"):
            space = spaces.Box(-np.inf, np.inf, (), np.float64)
    check_in_space(rows, name, space)
    return space, values_from_rows(space, rows)


def _table_infos(table: pa.Table) -> list[dict[str, Any]]:
    """Return each row's other columns. The fields of a column `info` count as columns."""
    others = table.drop_columns(
        [name for name in (*_REQUIRED, "reward") if name in table.schema.names]
    )
    infos = others.to_pylist() if others.num_columns else [{} for _ in range(len(table))]
    return [row | row["info"] if isinstance(row.get("info"), dict) else row for row in infos]


def _read_minari(data: Path, env_spaces: Spaces | None) -> EpisodeLog:
    storage_type = import_extra("minari.dataset.minari_storage", "minari").MinariStorage
    metadata = json.loads((data / _MINARI_METADATA).read_bytes())
    # Minari would make the environment that the data set names, and so run its code.
    if not {"observation_space", "action_space"} <= metadata.keys():
        raise WayfoldError("It records no spaces. Save it again with a current Minari.")
    if metadata.get("data_format") == "hdf5":
        import_extra("h5py", "minari")
    storage = storage_type.read(data)
    own = storage.observation_space, storage.action_space
    layouts = layout_for(own[0]), layout_for(own[1])
    if env_spaces and layouts != tuple(map(layout_for, env_spaces)):
        raise WayfoldError(
            f"Its spaces are {own[0]} and {own[1]}, and not {env_spaces[0]} and {env_spaces[1]}. "
            "Check `env=`, and give each environment an `out=` of its own."
        )
    steps = storage.total_steps + storage.total_episodes
    pixels = sum(math.prod(image.shape) for image in layouts[0].images)
    _check_size(steps, steps * (pixels // 4 + sum(len(layout.sizes) for layout in layouts)))

    rollouts = []
    for stored in storage.get_episodes(range(storage.total_episodes)):
        observations = unbatch(own[0], stored["observations"])
        actions, rewards = unbatch(own[1], stored["actions"]), np.ravel(stored["rewards"])
        is_whole = len(observations) - 1 == len(actions) == len(rewards) <= MAX_EPISODE_STEPS
        if not (is_whole and np.isfinite(rewards).all()):
            raise WayfoldError(
                f"Episode {stored['id']} needs at most {MAX_EPISODE_STEPS:,} actions, a finite "
                "reward for each, and one observation more. Mend it, or leave it out."
            )
        episode = Episode(observations, actions, _minari_infos(stored["infos"], len(observations)))
        terminated = bool(np.any(stored["terminations"][-1:]))
        rollouts.append(Rollout(0, episode, rewards.astype(float).tolist(), terminated, ended=True))
        rollouts[-1].rows(layouts)  # It raises for a value that does not fit its space.
    return EpisodeLog(rollouts, own, are_spaces_inferred=False, has_rewards=True)


def _minari_infos(stored: Mapping[str, Any] | None, count: int) -> list[dict[str, Any]]:
    """Turn a column for each key into an `info` for each of `count` observations."""
    infos: list[dict[str, Any]] = [{} for _ in range(count)]
    for key, column in (stored or {}).items():
        values: list[Any] = []
        if isinstance(column, Mapping):
            values = _minari_infos(column, count)
        elif np.ndim(column) and len(column) in (count, count - 1):  # The reset may have none.
            values = [*column] if np.ndim(column) > 1 else np.asarray(column).tolist()
        for info, value in zip(infos[count - len(values) :], values, strict=True):
            info[key] = value.decode(errors="replace") if isinstance(value, bytes) else value
    return infos
