"""Finding the stochastic transitions among replayed steps.

Huber's loss discounts large errors. That steadies learning where they come from the network, but
where they come from chance it hides a rare large loss. Such steps need the squared error.
"""

import numpy as np

_MIN_DISTANCE_RATIO = 1.5
"""Of the distance between neighbours' next observations to that between their observations."""


def have_several_outcomes(keys: np.ndarray, outcomes: np.ndarray) -> np.ndarray:
    """Return whether another step with each one's key had another outcome. All are (steps,).

    It hashes, since sorting a full replay takes too long. So it may miss a key among very many.
    """
    buckets = keys % (size := 4 * len(keys) + 1)
    latest = np.zeros(size, np.int32)
    latest[buckets] = np.arange(len(keys))
    others = latest[buckets]
    are_repeats = keys == keys[others]
    is_mixed = np.zeros(len(keys), bool)
    is_mixed[others[are_repeats & (outcomes != outcomes[others])]] = True
    return are_repeats & is_mixed[others]


def are_moves_random(
    observations: np.ndarray, actions: np.ndarray, next_observations: np.ndarray
) -> bool:
    """Return whether similar steps mostly have dissimilar next observations. All are (steps, ...).

    This is for observations that never repeat, so each step is compared with its nearest neighbour.
    """
    distances = _squared_distances(observations)
    if actions.dtype.kind == "f":
        distances += _squared_distances(actions)
    else:
        distances[_squared_distances(actions) > 0] = np.inf
    distances[distances < 1e-9] = np.inf  # The step itself, and its replays.
    after = np.square(next_observations - next_observations[distances.argmin(axis=1)]).sum(axis=1)
    return bool(np.median(after / distances.min(axis=1)) > _MIN_DISTANCE_RATIO**2)


def _squared_distances(rows: np.ndarray) -> np.ndarray:
    """Use a matrix product, since SciPy's `cdist` is far slower on wide observations."""
    rows = rows.reshape(len(rows), -1).astype(np.float64)
    squares = np.square(rows).sum(axis=1)
    return squares[:, None] + squares - 2 * rows @ rows.T
