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


def unrevealing_order(
    starts: NDArray, steps: NDArray, columns: Sequence[NDArray], seconds: NDArray
) -> NDArray:
    """A new number for each track, from a hash of `columns` of its own visits.

    The order is repeatable, yet it tells no tag and no clock time.
    """
    digest = steps.astype(np.uint64)
    for column in columns:
        whole = column if column.dtype.kind == "i" else (1000 * column).round()
        digest = _mix(digest + whole.astype(np.int64).view(np.uint64))
    order = np.lexsort((np.add.reduceat(seconds, starts), np.add.reduceat(digest, starts)))
    return np.argsort(order)


def _mix(bits: NDArray) -> NDArray:
    """One step of SplitMix64."""
    bits = bits + np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> 27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> 31)
