"""The head: from an embedding to the odds of each place, and of being there already."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from .inputs import RELATIONS

Array: TypeAlias = Any
"""A NumPy array or a torch tensor, so that training and prediction share these lines."""


def head_shapes(dimension: int, width: int, places: int) -> dict[str, tuple[int, int]]:
    """Each layer's inputs and outputs."""
    return {
        "hidden": (dimension, width),
        "options": (width, places + 1),
        "pull": (width, RELATIONS),
    }


def scores(head: Mapping[str, Array], states: Array, relations: Array) -> Array:
    """(steps, places + 1) log odds. The last is for the spot where the track is now."""

    def linear(layer: str, inputs: Array) -> Array:
        return inputs @ head[f"{layer}.weight"].T + head[f"{layer}.bias"]

    hidden = linear("hidden", states).clip(min=0)
    options = linear("options", hidden)
    options[:, :-1] += (linear("pull", hidden)[:, None] @ relations)[:, 0]
    return options
