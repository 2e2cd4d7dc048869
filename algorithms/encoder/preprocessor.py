"""Reducing an observation with images, text or unread keys to the short vector that memories read.

The rest of the learner then works as it does on any vector. Whatever the memories do not read is
still given to the policy.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from gymnasium import Space, spaces

from ...core.errors import WayfoldError
from ..batches import SimilarityBatch
from ..spaces import Layout, TextPart
from .image_network import SUMMARY_SIZE, ImageNetwork
from .soft_bins import LearntFeatures, SoftBinCodec

ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class Preprocessor:
    """Maps a row to the columns for the memories, followed by the features for the policy alone.

    Its *vector* is each image's summary, and then the observation's other numbers.
    """

    layout: Layout
    networks: list[ImageNetwork]
    """One for each image."""
    read: np.ndarray
    """The columns of the vector that the memories read."""
    unread: np.ndarray
    """Those for the policy alone. Text that never changed is in neither."""
    unread_codec: SoftBinCodec | None = None

    @classmethod
    def fit(
        cls,
        layout: Layout,
        networks: list[ImageNetwork],
        rows: np.ndarray,
        keys: Sequence[str] | None,
    ) -> Self:
        """Divide the columns by `keys`, and scale the unread ones to some sample `rows`."""
        paths = [image.path for image in layout.images for _ in range(SUMMARY_SIZE)]
        is_text = [False] * len(paths)
        for part in layout.parts:
            paths += [part.path] * len(part.sizes)
            is_text += [isinstance(part, TextPart)] * len(part.sizes)
        is_read = np.array([not keys or path[0] in keys for path in paths])
        vectors, _ = cls(layout, networks, np.zeros(0), np.zeros(0))._vectors(rows)
        is_used = np.ptp(vectors, axis=0).astype(bool) | ~np.array(is_text)
        is_used[is_read.argmax()] = True  # A memory needs some input, if only a constant.
        read, unread = np.flatnonzero(is_used & is_read), np.flatnonzero(is_used & ~is_read)
        fitted = cls(layout, networks, read, unread)
        if not len(unread):
            return fitted
        codec = SoftBinCodec.fit(fitted._space_of(unread), vectors[:, unread])
        return replace(fitted, unread_codec=codec)

    @cached_property
    def memory_space(self) -> Space[Any]:
        """The space of the columns that the memories read."""
        return self._space_of(self.read)

    @cached_property
    def policy_size(self) -> int:
        """The number of features that are for the policy alone."""
        unread = self.unread_codec.size if self.unread_codec else 0
        return unread + sum(network.map_size for network in self.networks)

    def apply(self, rows: np.ndarray) -> np.ndarray:
        """Map rows, (..., width), to the memories' columns and the policy's own features."""
        vectors, maps = self._vectors(rows.reshape(-1, rows.shape[-1]))
        unread = [self.unread_codec.encode(vectors[:, self.unread])] if self.unread_codec else []
        joined = np.hstack([vectors[:, self.read], *unread, *maps])
        return joined.reshape(*rows.shape[:-1], joined.shape[1])

    def reduce(self, batch: SimilarityBatch) -> SimilarityBatch:
        """Return the batch with the observations of `memory_space`."""
        return replace(
            batch, observations=self._vectors(batch.observations)[0][:, self.read].copy()
        )

    def to_arrays(self) -> dict[str, np.ndarray]:
        arrays = {"read": self.read, "unread": self.unread}
        groups = {f"image{index}": network.weights for index, network in enumerate(self.networks)}
        groups |= {"codec": self.unread_codec.to_arrays()} if self.unread_codec else {}
        return arrays | {f"{at}.{name}": a for at, own in groups.items() for name, a in own.items()}

    @classmethod
    def from_arrays(cls, layout: Layout, arrays: Mapping[str, np.ndarray]) -> Self:
        def group(prefix: str) -> dict[str, np.ndarray]:
            names = (name for name in arrays if name.startswith(prefix))
            return {name.removeprefix(prefix): arrays[name] for name in names}

        networks = [ImageNetwork(group(f"image{index}.")) for index in range(len(layout.images))]
        stored = cls(layout, networks, arrays["read"], arrays["unread"])
        if not len(stored.unread):
            return stored
        codec = SoftBinCodec.from_arrays(
            Layout.of(stored._space_of(stored.unread)), group("codec.")
        )
        return replace(stored, unread_codec=codec)

    def _vectors(self, rows: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the rows' vectors, and each image's feature maps."""
        summaries, maps = [], []
        for network, frames in zip(self.networks, self.layout.frames(rows), strict=True):
            starts = range(0, max(len(frames), 1), ROWS_AT_ONCE)
            pieces = [network(frames[start : start + ROWS_AT_ONCE]) for start in starts]
            summary, feature_map = map(np.concatenate, zip(*pieces, strict=True))
            summaries.append(summary)
            maps.append(feature_map)
        return np.hstack([*summaries, self.layout.numbers(rows)]), maps

    def _space_of(self, columns: np.ndarray) -> Space[Any]:
        """Return a space for these columns of the vector, in rising order."""
        numbers = columns - SUMMARY_SIZE * len(self.networks)
        learnt = int((numbers < 0).sum())
        leaves: list[Space[Any]] = [LearntFeatures(-1, 1, (learnt,))] if learnt else []
        for size in self.layout.sizes[numbers[learnt:]]:
            leaves.append(spaces.Discrete(size) if size else spaces.Box(-np.inf, np.inf, ()))
        return spaces.Tuple(leaves)


def needs_preprocessor(layout: Layout, keys: Sequence[str] | None) -> bool:
    """Return whether there is anything to reduce. Raise WayfoldError if a key is unknown."""
    paths = [part.path for part in layout.parts] + [image.path for image in layout.images]
    known = [*dict.fromkeys(path[0] for path in paths if path and isinstance(path[0], str))]
    if unknown := [key for key in keys or () if key not in known]:
        raise WayfoldError(
            f"learner.keys names {unknown[0]!r}, and the observation has "
            + (f"the keys {', '.join(known)}. Name some of those." if known else "none. Drop it.")
        )
    return not layout.is_numeric or bool(keys and {*known} - {*keys})
