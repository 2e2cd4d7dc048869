"""Images in an observation: recognising them, and storing each as a small frame of bytes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import spaces

from ..core.errors import WayfoldError

MAX_IMAGE_NUMBERS, MAX_CHANNELS = 512 * 512 * 4, 16
MAX_FRAME_SIDE = 96
"""A larger image is shrunk to this, by averaging blocks of pixels."""
MAX_FRAME_BYTES = 2**30
"""The budget for all the frames that the learner keeps."""
MAX_VECTOR_NUMBERS = 1_024


@dataclass(frozen=True)
class ImagePart:
    """One image of a space. These field names are also a file format."""

    path: Sequence[str | int]
    """The keys and indices that lead to it through any Dict and Tuple spaces."""
    shape: Sequence[int]
    """As the environment gives it."""
    low: float
    high: float
    """The values that become the bytes 0 and 255."""

    @classmethod
    def of(cls, box: spaces.Box, path: Sequence[str | int]) -> "ImagePart":
        """Describe the images of `box`, or raise WayfoldError if they pass the limits."""
        shape = [int(side) for side in box.shape]
        if len(shape) > 4 or math.prod(shape) > MAX_IMAGE_NUMBERS:
            raise _too_large(box.shape)
        low, high = float(box.low.min()), float(box.high.max())
        if box.low.dtype.kind in "iub" and low >= 0 and high <= 255:
            low, high = 0.0, 255.0
        if not 0 < high - low < 1e30:
            raise WayfoldError(
                f"The image of shape {box.shape} has no finite bounds, so it cannot be stored as "
                "bytes. Declare its range, as in Box(0.0, 1.0, shape)."
            )
        image = cls(path, shape, low, high)
        if image.frame_shape[2] > MAX_CHANNELS:
            raise _too_large(box.shape)
        return image

    @property
    def frame_shape(self) -> tuple[int, ...]:
        """The height, the width and the channels of a stored frame."""
        height, width, channels = _channels_last(np.broadcast_to(0, self.shape)).shape
        return height // _downscale_factor(height), width // _downscale_factor(width), channels

    def frame(self, image: Any) -> np.ndarray:
        """Return the image as uint8, (height, width, channels). Raise ValueError if it is none."""
        pixels = _channels_last(np.asarray(image).reshape(self.shape))
        down, across = map(_downscale_factor, pixels.shape[:2])
        if pixels.dtype == np.uint8 and (self.low, self.high, down, across) == (0, 255, 1, 1):
            return pixels
        rows = sum(pixels[i::down][: len(pixels) // down].astype("f4") for i in range(down))
        width = pixels.shape[1] // across
        total: Any = sum(np.asarray(rows)[:, i::across][:, :width] for i in range(across))
        if not np.isfinite(total).all():
            raise WayfoldError("An image holds NaN or infinity. Have it hold finite numbers.")
        scaled = (total / (down * across) - self.low) * (255 / (self.high - self.low))
        return scaled.round().clip(0, 255).astype(np.uint8)


def is_image(box: spaces.Box) -> bool:
    """A small array of real numbers is a vector, unless its shape or its bounds say otherwise."""
    if len(box.shape) < 2:
        return False
    is_large = math.prod(box.shape) > MAX_VECTOR_NUMBERS
    return is_large or box.high.max() == 255 or (len(box.shape) > 2 and box.is_bounded())


def _channels_last(pixels: np.ndarray) -> np.ndarray:
    """The shorter of the first and last axes holds the channels. Stacked frames add channels."""
    if pixels.ndim == 2:
        return pixels[..., None]
    if pixels.ndim == 4:
        return np.concatenate([*map(_channels_last, pixels)], axis=-1)
    return np.moveaxis(pixels, 0, -1) if pixels.shape[0] < min(pixels.shape[1:]) else pixels


def _downscale_factor(side: int) -> int:
    return math.ceil(side / MAX_FRAME_SIDE)


def _too_large(shape: tuple[int, ...]) -> WayfoldError:
    return WayfoldError(
        f"An image has the shape {shape}, and wayfold takes up to {MAX_IMAGE_NUMBERS:,} numbers "
        f"in up to {MAX_CHANNELS} channels. Wrap the environment in "
        "gymnasium.wrappers.ResizeObservation or GrayscaleObservation, or stack fewer frames."
    )
