"""Places that lie together as one destination, and tracks that are heading alike."""

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

from .atlas import Atlas
from .ensemble import Belief
from .steps import distances

SITE_RADIUS = 0.05  # of the whole site


def likeliest(belief: Belief, atlas: Atlas, cells: bool, count: int) -> tuple[NDArray, NDArray]:
    """(steps, count, 3) local spots and (steps, count) their chances, the likeliest first."""
    site_of = np.arange(len(atlas.places)) if cells else _sites(atlas)
    members = np.eye(site_of.max() + 1)[site_of]
    weights = members * (atlas.trips + 1e-3)[:, None]
    sites = weights.T @ atlas.places / weights.sum(axis=0)[:, None]
    chances = np.column_stack([belief.chances[:, :-1] @ members, belief.chances[:, -1]])
    # The track's own spot is a destination apart, unless it is at one of the others.
    apart = distances(belief.spots[:, None], sites)
    at_one = np.flatnonzero(apart.min(axis=1) <= SITE_RADIUS)
    chances[at_one, apart[at_one].argmin(axis=1)] += chances[at_one, -1]
    chances[at_one, -1] = 0
    ranked = np.argsort(-chances, axis=1, kind="stable")[:, : min(count, len(sites))]
    own = (ranked == len(sites))[..., None]
    spots = np.where(own, belief.spots[:, None], sites[ranked.clip(max=len(sites) - 1)])
    return spots, np.take_along_axis(chances, ranked, axis=1)


def closest_steps(embedding: NDArray, others: NDArray, tracks: NDArray) -> tuple[NDArray, NDArray]:
    """Each other track's step that is nearest to `embedding`, and how near. The nearest first."""
    apart = cdist(embedding[None], others)[0]
    order = np.argsort(apart, kind="stable")
    steps = order[np.sort(np.unique(tracks[order], return_index=True)[1])]
    return steps, apart[steps]


def _sites(atlas: Atlas) -> NDArray:
    """For each place, the number of the busiest one near it."""
    site_of, count = np.full(len(atlas.places), -1), 0
    for place in np.argsort(-atlas.trips, kind="stable"):
        if site_of[place] < 0:
            near = distances(atlas.places, atlas.places[place]) <= SITE_RADIUS
            site_of[near & (site_of < 0)], count = count, count + 1
    return site_of
