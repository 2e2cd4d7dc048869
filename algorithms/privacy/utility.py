"""How far synthetic tracks are from the real ones. These figures are not private.

They are the usual measures of work on private trajectories, taken on the cells themselves. Each is
0 for the real tracks, and at most 1.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .curator import bounded_total
from .mechanism import Release
from .tables import NONE, CellTracks, count_items, pair

ROUTE_CELLS = range(3, 7)  # the lengths of frequent routes
FREQUENT = 200  # routes


class UtilityErrors(NamedTuple):
    """Each is the share of the synthetic data that would have to move, to match the real."""

    density: float  # of the visits, over the cells
    trip_ends: float  # of the tracks, over the pairs of a first and a last cell
    length: float  # of the tracks, over their numbers of visits
    frequent_routes: float  # the error in the commonest routes' counts a track, relative to them


def release_errors(
    names: Sequence[str], real: CellTracks, people: NDArray | None, release: Release
) -> tuple[UtilityErrors, float]:
    """Return the errors of a release, and the share of the real visits that its counts hold."""
    released_first = dict.fromkeys([*release.cells, *names])
    number_of = {name: number for number, name in enumerate(released_first)}
    numbers, n_released = np.array([number_of[name] for name in names]), len(release.cells)
    errors = utility_errors(real.renumbered(numbers, len(number_of))[0], release.synthetic)
    kept, _ = real.renumbered(np.where(numbers < n_released, numbers, NONE), n_released)
    owners = kept.tracks if people is None else people[kept.tracks]
    counts = count_items(owners, kept.cells, (real.n_tracks, n_released))
    return errors, bounded_total(counts, release.bounds["visits"]) / len(real.cells)


def utility_errors(real: CellTracks, synthetic: CellTracks) -> UtilityErrors:
    """Compare two sets of tracks whose cells are numbered alike."""
    both = real, synthetic
    ends = (pair(t.cells[t.is_first], t.cells[t.is_last], real.n_cells) for t in both)
    return UtilityErrors(
        _total_variation(real.cells, synthetic.cells),
        _total_variation(*ends),
        _total_variation(real.lengths, synthetic.lengths),
        _route_error(real, synthetic),
    )


def _total_variation(real: NDArray, synthetic: NDArray) -> float:
    values = np.unique(np.concatenate([real, synthetic]), return_inverse=True)[1]
    weights = np.repeat([1 / len(real), -1 / len(synthetic)], [len(real), len(synthetic)])
    return float(np.abs(np.bincount(values, weights)).sum() / 2)


def _route_error(real: CellTracks, synthetic: CellTracks) -> float:
    """Return the mean relative error, each at most 1, of the real tracks' commonest routes."""
    cells = np.concatenate([real.cells, synthetic.cells])
    tracks = np.concatenate([real.tracks, synthetic.tracks + real.n_tracks])
    routes, counts = cells, []
    for length in range(2, ROUTE_CELLS.stop):
        keys = pair(routes[:-1], cells[length - 1 :], real.n_cells)
        distinct, routes = np.unique(keys, return_inverse=True)
        owners = tracks[: len(routes)]
        is_whole, is_real = owners == tracks[length - 1 :], owners < real.n_tracks
        if length in ROUTE_CELLS:
            sides = is_whole & is_real, is_whole & ~is_real
            counts.append([np.bincount(routes[side], minlength=len(distinct)) for side in sides])
    true, found = np.hstack(counts) / np.array([[real.n_tracks], [synthetic.n_tracks]])
    top = np.argsort(-true, kind="stable")[: min(FREQUENT, np.count_nonzero(true))]
    return float(np.minimum(np.abs(found[top] / true[top] - 1), 1).sum() / max(len(top), 1))
