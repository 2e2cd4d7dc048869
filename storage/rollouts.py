"""A survey's walks, so that the next plan in that environment need not repeat them.

They hold observations, actions and endings, and no reward or judgement.
"""

from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from ..algorithms.episodes import Episode, Rollout
from ..algorithms.spaces import Layout
from ..experts.worker import rollouts_to_batch
from .tensors import reading_tensors, write_tensors

WALKS, FORMAT = "walks.safetensors", 1


def write_rollouts(
    folder: Path, walks: Sequence[Rollout], layouts: tuple[Layout, Layout], world: str, code: str
) -> None:
    """`world` names the environment and its options, and `code` is its fingerprint."""
    batch = rollouts_to_batch(walks, layouts)
    arrays = {
        "observations": batch.observations,
        "actions": batch.actions,
        "lengths": batch.lengths,
        "seeds": np.array([walk.seed for walk in walks]),
        "terminated": np.array([walk.terminated for walk in walks]),
    }
    write_tensors(folder / WALKS, FORMAT, {"world": world, "code": code}, arrays)


def read_rollouts(
    run: str | PathLike[str],
    world: str,
    code: str,
    observation_space: Space[Any],
    action_space: Space[Any],
) -> list[Rollout]:
    """Empty unless the run surveyed the same `world`, with the same `code` if it recorded any."""
    if not (path := Path(run) / WALKS).exists():
        return []
    with reading_tensors(path, FORMAT) as (description, arrays):
        if description["world"] != world or description.get("code", code) != code:
            return []
        ends = np.cumsum(arrays["lengths"])[:-1]
        return [
            Rollout(
                int(seed),
                Episode(
                    [_value(observation_space, iter(row)) for row in observations],
                    [_value(action_space, iter(row)) for row in actions[1:]],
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


def _value(space: Space[Any], row: Iterator[float]) -> Any:
    """The reverse of `Layout.row`."""
    match space:
        case spaces.Dict():
            return {key: _value(inner, row) for key, inner in space.items()}
        case spaces.Tuple():
            return tuple(_value(inner, row) for inner in space)
        case spaces.Discrete():
            return int(next(row)) + int(space.start)
    assert space.shape is not None
    numbers = np.fromiter(row, space.dtype, int(np.prod(space.shape))).reshape(space.shape)
    return numbers + space.start if isinstance(space, spaces.MultiDiscrete) else numbers
