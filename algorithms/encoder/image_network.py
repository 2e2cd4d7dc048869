"""The convolutional network that turns frames into features, in NumPy alone.

Both convolutions have a stride as large as their kernel, so each is one matrix product over
patches. That makes it fast on a CPU. `image_training.py` learns the weights.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

MAX_PATCHES_ACROSS = 16
MAX_SYMBOLS = 64
"""A small frame with at most this many pairs of a channel and a value is read as symbols."""
SUMMARY_SIZE = 32


@dataclass(frozen=True)
class ImageNetwork:
    """Gives a frame a short *summary* for the memory, and its feature map for the policy."""

    weights: Mapping[str, np.ndarray]
    """`symbols` and `mean`, which say how pixels enter, and each layer's `weight` and `bias`."""

    @property
    def map_size(self) -> int:
        return self.weights["summary.weight"].shape[1]

    def __call__(self, frames: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Map uint8 frames, (n, height, width, channels), to summaries and flat feature maps."""
        inputs = first_patches(frames, self.weights["symbols"]) - self.weights["mean"]
        hidden = np.maximum(self._linear("first", inputs), 0)
        hidden = patches(hidden, *second_kernel(frames.shape))
        hidden = np.maximum(self._linear("second", hidden), 0)
        feature_map = hidden.reshape(len(frames), self.map_size)
        summary = np.tanh(self._linear("summary", feature_map))
        return summary, (feature_map - self.weights["map.mean"]) * self.weights["map.scale"]

    def _linear(self, layer: str, inputs: np.ndarray) -> np.ndarray:
        weight = self.weights[f"{layer}.weight"]
        outputs = inputs.reshape(-1, weight.shape[1]) @ weight.T + self.weights[f"{layer}.bias"]
        return outputs.reshape(*inputs.shape[:-1], len(weight))


def find_symbols(frames: np.ndarray) -> np.ndarray:
    """Return the channel and the value of each symbol, (2, symbols), or none for a picture."""
    if max(frames.shape[1:3]) <= MAX_PATCHES_ACROSS:
        values = [np.unique(frames[..., channel]) for channel in range(frames.shape[-1])]
        if sum(map(len, values)) <= MAX_SYMBOLS:
            channels = np.arange(len(values)).repeat([*map(len, values)])
            return np.array([channels, np.concatenate(values)], np.uint8)
    return np.zeros((2, 0), np.uint8)


def first_patches(frames: np.ndarray, symbols: np.ndarray) -> np.ndarray:
    """Return the first layer's inputs as uint8: patches of pixels, or one-hot symbols."""
    if symbols.size:
        return (frames[..., symbols[0]] == symbols[1]).view(np.uint8)
    return patches(frames, *_first_kernel(frames.shape))


def second_kernel(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the kernel that leaves at most 8 by 8 positions, for frames of this `shape`."""
    sides = map(math.ceil, np.divide(shape[1:3], _first_kernel(shape)))
    return tuple(1 + (side > MAX_PATCHES_ACROSS // 2) for side in sides)


def patches(planes: Any, down: int, across: int) -> Any:
    """Cut (n, height, width, channels), in NumPy or torch, into (n, rows, columns, patch).

    The last row or column is repeated to fill the last patches.
    """
    for axis, step in (1, down), (2, across):
        if (side := planes.shape[axis]) % step:
            kept = np.arange(side + -side % step).clip(max=side - 1).tolist()
            planes = planes[:, kept] if axis == 1 else planes[:, :, kept]
    count, height, width, channels = planes.shape
    grid = count, height // down, width // across
    cut = planes.reshape(*grid[:2], down, grid[2], across * channels).swapaxes(2, 3)
    return cut.reshape(*grid, down * across * channels)


def _first_kernel(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.ceil(side / MAX_PATCHES_ACROSS) for side in shape[1:3])
