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
from .tensors import reading_tensors, write_tensors

ROLLOUTS, FORMAT = "walks.safetensors", 1


def write_rollouts(
    folder: Path, rollouts: Sequence[Rollout], layouts: tuple[Layout, Layout], name: str, code: str
) -> None:
    """Store the rollouts. `name` identifies the environment and options, and `code` its code."""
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
    run: str | PathLike[str],
    name: str,
    code: str,
    observation_space: Space[Any],
    action_space: Space[Any],
) -> list[Rollout]:
    """Return a run's rollouts, with rewards of 0 and empty infos.

    The list is empty unless the run has the same `name`, and the same `code` if it recorded one.
    """
    if not (path := Path(run) / ROLLOUTS).exists():
        return []
    with reading_tensors(path, FORMAT) as (description, arrays):
        if description["world"] != name or description.get("code", code) != code:
            return []
        ends = np.cumsum(arrays["lengths"])[:-1]
        return [
            Rollout(
                int(seed),
                Episode(
                    [_unflatten(observation_space, iter(row)) for row in observations],
                    [_unflatten(action_space, iter(row)) for row in actions[1:]],
                    [{} for _ in observations],
                ),
                rewards=[0.0] * len(actions[1:]),
                terminated=bool(terminated),
            )
            for seed, observations, actions, terminated in zip(
                arrays["seeds"],
                np.split(arrays["observations"], ends),
                np.split(arrays["actions"], ends),
                arrays["terminated"],
                strict=True,
            )
        ]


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
