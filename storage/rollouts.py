"""The rollouts of a systematic exploration on disk, so that the next plan need not repeat them.

They hold observations, actions and terminations, but no reward or judgement.
"""

from collections.abc import Sequence
from itertools import pairwise
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from ..algorithms.encoder.inputs import Spaces, layout_for
from ..algorithms.episodes import Episode, Rollout
from ..algorithms.spaces import Layout
from ..experts.episode_sources import rollouts_to_batch
from .batches import values_from_rows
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
        observations, actions = (
            values_from_rows(space, arrays[key] + layout_for(space).starts)
            for space, key in zip(env_spaces, ("observations", "actions"), strict=True)
        )
        bounds, rollouts = pairwise([0, *np.cumsum(arrays["lengths"])]), []
        stored = zip(bounds, arrays["seeds"], arrays["terminated"], strict=True)
        for (start, end), seed, terminated in stored:
            taken = actions[start + 1 : end]  # The reset's row has no action.
            infos: list[dict[str, Any]] = [{} for _ in range(start, end)]
            episode = Episode(observations[start:end], taken, infos)
            rollouts.append(Rollout(int(seed), episode, [0.0] * len(taken), bool(terminated)))
        return rollouts
