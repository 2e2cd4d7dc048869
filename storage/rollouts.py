"""The rollouts of a systematic exploration on disk, so that the next plan need not repeat them.

They hold observations, actions and terminations, but no reward or judgement.
"""

from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ..algorithms.episodes import Episode, Rollout
from ..algorithms.spaces import Layout
from ..experts.episode_sources import rollouts_to_batch
from .batches import Spaces
from .tensors import reading_tensors, write_tensors

ROLLOUTS, FORMAT = "walks.safetensors", 1


def write_rollouts(
    folder: Path, rollouts: Sequence[Rollout], layouts: tuple[Layout, Layout], name: str, code: str
) -> None:
    """Store the rollouts. `name` identifies the environment, and `code` is its fingerprint.

    The format calls rollouts "walks", and the environment's name "world".
    """
    batch = rollouts_to_batch(rollouts, layouts)
    arrays = {
        "observations": batch.observations,
        "actions": batch.actions,
        "lengths": batch.lengths,
        "seeds": np.array([rollout.seed for rollout in rollouts]),
        "terminated": np.array([rollout.terminated for rollout in rollouts]),
    }
    write_tensors(folder / ROLLOUTS, FORMAT, {"world": name, "code": code}, arrays)


def read_rollouts(
    run: str | PathLike[str], name: str, code: str, env_spaces: Spaces
) -> list[Rollout]:
    """Return a run's rollouts, with rewards of 0 and empty infos.

    The list is empty unless the run has the same `name`, and the same `code` if it recorded one.
    """
    if not (path := Path(run) / ROLLOUTS).exists():
        return []
    with reading_tensors(path, FORMAT) as (description, arrays):
        if description["world"] != name or description.get("code", code) != code:
            return []
        ends, rollouts = np.cumsum(arrays["lengths"])[:-1], []
        episodes = np.split(arrays["observations"], ends), np.split(arrays["actions"], ends)
        stored = zip(arrays["seeds"], *episodes, arrays["terminated"], strict=True)
        for seed, observation_rows, action_rows, terminated in stored:
            observations = [_unflatten(env_spaces[0], iter(row)) for row in observation_rows]
            actions = [_unflatten(env_spaces[1], iter(row)) for row in action_rows[1:]]
            episode = Episode(observations, actions, [{} for _ in observations])
            rollouts.append(Rollout(int(seed), episode, [0.0] * len(actions), bool(terminated)))
        return rollouts


def _unflatten(space: Space[Any], row: Iterator[float]) -> Any:
    """Read one value of the space from a flat row, which reverses `Layout.row`."""
    match space:
        case spaces.Dict():
            return {key: _unflatten(inner, row) for key, inner in space.items()}
        case spaces.Tuple():
            return tuple(_unflatten(inner, row) for inner in space)
        case spaces.Discrete():
            return int(next(row)) + int(space.start)
    assert space.shape is not None
    numbers = np.fromiter(row, space.dtype, int(np.prod(space.shape))).reshape(space.shape)
    return numbers + space.start if isinstance(space, spaces.MultiDiscrete) else numbers
