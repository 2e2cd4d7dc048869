"""The ids that tracks carry in a visits file."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def kept_ids(names: Sequence[str], tracks: NDArray) -> list[str]:
    """The owner's id for each piece of track. Pieces after the first are `id#2`, `id#3`."""
    ids, taken, number = [], set(names), 1
    for at, track in enumerate(tracks):
        name = names[track]
        if at == 0 or track != tracks[at - 1]:
            number = 1
        while at and track == tracks[at - 1] and name in taken:
            number += 1
            name = f"{names[track]}#{number}"
        ids.append(name)
    return ids


def fingerprints(first: NDArray, columns: Sequence[NDArray]) -> NDArray[np.uint64]:
    """A hash for each track, of `columns` of its own visits. `first` marks where tracks begin.

    Their order is repeatable, yet it tells no tag and no clock time.
    """
    starts = np.flatnonzero(first)
    digest = (np.arange(len(first)) - starts[np.cumsum(first) - 1]).astype(np.uint64)
    for column in columns:
        whole = column if column.dtype.kind == "i" else (1000 * column).round()
        digest = _mix(digest + whole.astype(np.int64).view(np.uint64))
    return np.add.reduceat(digest, starts)


def _mix(bits: NDArray) -> NDArray:
    """One step of SplitMix64."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)
