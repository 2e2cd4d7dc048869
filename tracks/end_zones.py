"""Ending a trip where it leaves a place such as the tills."""

import numpy as np
from numpy.typing import NDArray

DETOUR_VISITS, DETOUR_SECONDS = 2, 60  # a way out and back within both is a change of till


def cut_at_end_zone(
    first: NDArray[np.bool_], is_end: NDArray[np.bool_], seconds: NDArray
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Which visits begin a trip, and which belong to one. `first` marks the pieces of track.

    What follows an end and gets to no other, such as the way back to the cart park, is no trip.
    """
    begins = first | (is_end != np.roll(is_end, 1))
    starts, run_of = np.flatnonzero(begins), np.cumsum(begins) - 1
    follows_end = ~is_end[starts] & ~first[starts]
    returns = np.append(~first[starts[1:]], False)
    is_detour = np.bincount(run_of) <= DETOUR_VISITS
    is_detour &= np.bincount(run_of, seconds) < DETOUR_SECONDS
    return first | (begins & (follows_end & ~is_detour)[run_of]), (returns | ~follows_end)[run_of]
