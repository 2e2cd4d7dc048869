"""What the cell reads at each step, and how each place lies from there. All of it is the past."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..compiled import fast, kernel
from ..phmm.scaling import Scaling
from .atlas import Atlas
from .steps import Steps, distances

LAGS = (1, 4)  # steps over which a heading is taken
SHORT = 0.01  # of the site: a move this short has only half a heading
FADING = 0.9  # of the trail, at each step
MEMORIES = 3  # of landmarks: at the origin, passed of late, and stayed at
RELATIONS = 9


class Described(NamedTuple):
    """One row per step."""

    inputs: NDArray  # (N, inputs)
    bearings: NDArray  # (N, 11) the local spot, the trip's origin from there, and three headings


def input_count(atlas: Atlas, scaling: Scaling) -> int:
    return (1 + MEMORIES) * len(atlas.landmarks) + 4 + 3 * (len(LAGS) + 1) + len(scaling.mean) + 1


def describe(steps: Steps, atlas: Atlas, scaling: Scaling, dtype: type = np.float64) -> Described:
    spots, at = atlas.local(steps.spots), np.arange(len(steps.spots))
    first = np.maximum.accumulate(at * steps.begins)
    origin = np.maximum.accumulate(at * (steps.begins | steps.staying))
    earlier = [*(np.maximum(at - lag, first) for lag in LAGS), origin]
    moves = np.stack([spots[:, :2] - spots[then, :2] for then in earlier], axis=1)
    lengths = np.linalg.norm(moves, axis=2, keepdims=True)
    headings = (moves / (lengths + SHORT)).reshape(len(at), -1)
    near = np.exp(-0.5 * (distances(spots[:, None], atlas.landmarks) / atlas.reach) ** 2)
    near = np.where(near > 1e-6, near, 0).astype(dtype)
    inputs = [
        near,
        near[origin],
        *_trails(near, steps.staying, steps.begins),
        2 * spots[:, :2].clip(-2, 2),
        2 * spots[origin, :2].clip(-2, 2),
        headings,
        np.log1p(10 * lengths[..., 0]),
        scaling.apply(steps.motion),
        steps.staying[:, None],
    ]
    bearings = [spots, -moves[:, -1], headings]
    return Described(np.hstack(inputs, dtype=dtype), np.hstack(bearings, dtype=dtype))


@fast
def relations(bearings: NDArray, places: NDArray) -> NDArray:
    """(steps, RELATIONS, places): how far each place is, whether it is ahead, and by what detour.

    These mean the same all over the site, so a few tracks teach them.
    """
    found = np.empty((len(bearings), RELATIONS, len(places)), dtype=bearings.dtype)
    place_x, place_y, levels = np.ascontiguousarray(places.T)
    for at in range(len(bearings)):
        x, y, level, back_x, back_y, now_x, now_y, late_x, late_y, trip_x, trip_y = bearings[at]
        come = np.sqrt(back_x**2 + back_y**2)
        for place in range(len(places)):
            east, north = place_x[place] - x, place_y[place] - y
            flat = np.sqrt(east**2 + north**2)
            way = flat + (levels[place] != level)
            whole = np.sqrt((east - back_x) ** 2 + (north - back_y) ** 2)
            ahead = (east * now_x + north * now_y) / (flat + SHORT)
            found[at, 0, place] = ahead
            found[at, 1, place] = max(ahead, 0) ** 4
            found[at, 2, place] = (east * late_x + north * late_y) / (flat + SHORT)
            found[at, 3, place] = (east * trip_x + north * trip_y) / (flat + SHORT)
            found[at, 4, place] = min(way, 2)
            found[at, 5, place] = 0.6 / (way + 0.3)
            found[at, 6, place] = 0.1 / (way + 0.05)
            found[at, 7, place] = 0.4 / (come + flat - whole + 0.2)
            found[at, 8, place] = 0.4 / (whole + 0.2)
    return found


@kernel
def _trails(near: NDArray, staying: NDArray, begins: NDArray) -> tuple[NDArray, NDArray]:
    """The landmarks that the track passed of late, and all those at which it has stayed."""
    passed, stayed = near.copy(), np.zeros_like(near)
    for at in range(len(near)):
        for mark in range(near.shape[1]):
            if not begins[at]:
                passed[at, mark] = max(near[at, mark], FADING * passed[at - 1, mark])
                stayed[at, mark] = stayed[at - 1, mark]
            if staying[at]:
                stayed[at, mark] = max(stayed[at, mark], near[at, mark])
    return passed, stayed
