"""Finds the places where people stay, for tracks that come with no zones.

One pass over the tracks detects their stays, which are then clustered by density. A place at which
enough people stay is *public*, and is named `place 1`, `place 2` and so on. Any other, such as a
home, is *private*. It has a name that says nothing of where it is, and no stored spec has its
outline. So tracks that are summarised later find their private places afresh, under other names.
"""

from hashlib import blake2b

import numpy as np
import shapely
from numpy.typing import NDArray
from scipy.spatial import KDTree

from ..algorithms.privacy.gate import Gate
from ..core.errors import WayfoldError
from ..core.progress import log
from .geometry.cells import PRIVATE, FoundPlaces, Zone
from .ingest.fixes import FixStore
from .pipeline import VisitPipeline
from .stages.segmentation import MEAN_X, PAUSES
from .visit_spec import VisitSpec

MAX_PLACES = 1_000_000
CLUSTER_RADIUS, BIN_SIDE = 0.8, 0.125  # in radii. A cluster and a bin's diagonal are under one.


def with_found_places(spec: VisitSpec, store: FixStore, min_tracks: int) -> VisitSpec:
    """Return the spec with a place for every stay. A saved spec only gains private places."""
    known = spec.places
    assert isinstance(known, FoundPlaces)
    points, people = _unplaced_stays(spec, store)
    if not len(points):
        return spec
    centres, place_of = _cluster(points, people, known.radius)
    secret = blake2b(points.tobytes()).digest()  # Only the owner of the tracks can compute it.
    names = [f"{PRIVATE}{_token(secret, place)}" for place in range(len(centres))]
    if not known.identity:
        gate = Gate.of(people, min_tracks)
        support = gate.count(place_of, len(centres))
        public = np.argsort(-support, kind="stable")[: np.count_nonzero(gate.is_enough(support))]
        for rank, place in enumerate(public, start=1):
            names[place] = f"place {rank}"
        _log_places(len(public), len(centres), gate)
    circles = shapely.buffer(shapely.points(centres), known.radius, quad_segs=4)
    outlines = shapely.to_wkt(circles, rounding_precision=3)
    zones = [Zone(name=name, outline=wkt) for name, wkt in zip(names, outlines, strict=True)]
    places = known.with_zones([*known.zones, *zones], known.identity or _token(secret, -1))
    return spec.model_copy(update={"places": places})


def _unplaced_stays(spec: VisitSpec, store: FixStore) -> tuple[NDArray, NDArray]:
    """Return the (stays, 2) centres of the stays at none of the spec's places, and their people."""
    pipeline = VisitPipeline(store, spec)
    batches = [(it.measures[:, MEAN_X:PAUSES], it.code, it.first) for it in pipeline]
    offsets, codes, is_first = map(np.concatenate, zip(*batches, strict=True))
    points = offsets + spec.places.corners_and_sizes(codes)[:, :2]
    return points[codes < 0], pipeline.people()[np.cumsum(is_first) - 1][codes < 0]


def _cluster(points: NDArray, people: NDArray, radius: float) -> tuple[NDArray, NDArray]:
    """Return (places, 2) centres that leave no point beyond `radius`, and each point's nearest."""
    centres, is_left = np.zeros((0, 2)), np.ones(len(points), bool)
    while is_left.any():
        clusters = _densest_first(points[is_left], radius)
        # Each person counts once, so that a neighbour's home does not pull a centre toward it.
        pairs, pair_of = np.unique([clusters, people[is_left]], axis=1, return_inverse=True)
        centres = np.vstack(
            [centres, _group_means(_group_means(points[is_left], pair_of), pairs[0])]
        )
        if len(centres) > MAX_PLACES:
            raise WayfoldError(f"There are over {MAX_PLACES:,} places. Raise `place_radius=`.")
        distances, nearest = KDTree(centres).query(points)
        is_left = distances > 0.99 * radius
    used, place_of = np.unique(nearest, return_inverse=True)
    return centres[used], place_of


def _densest_first(points: NDArray, radius: float) -> NDArray:
    """Label the points: the densest spot takes all that are near it, then the next, and so on."""
    keys, bin_of = np.unique(np.floor(points / (BIN_SIDE * radius)), axis=0, return_inverse=True)
    bins, counts = _group_means(points, bin_of), np.bincount(bin_of)
    near = KDTree(bins).query_ball_point(bins, CLUSTER_RADIUS * radius)
    labels = np.full(len(keys), -1)
    # Its own count decides between the bins of one cluster, so that the middle one leads.
    for leader in np.lexsort((-counts, [-counts[others].sum() for others in near])):
        if labels[leader] < 0:
            others = np.array(near[leader])
            labels[others[labels[others] < 0]] = leader
    return np.unique(labels, return_inverse=True)[1][bin_of]


def _group_means(points: NDArray, groups: NDArray) -> NDArray:
    sums = np.column_stack([np.bincount(groups, axis) for axis in points.T])
    return sums / np.bincount(groups)[:, None]


def _token(secret: bytes, number: int) -> str:
    return blake2b(str(number).encode(), key=secret, digest_size=6).hexdigest()


def _log_places(n_public: int, n_places: int, gate: Gate) -> None:
    if gate.hides:
        log.info(
            f"People stay at {n_places:,} places. The saved grid says where {n_public:,} of them "
            f"are, since fewer than {gate.min_people} people stay at each of the others."
        )
    else:
        log.warning(
            f"People stay at {n_places:,} places. Nothing is hidden, so the saved grid says where "
            "each is, homes included. Keep the visits to yourself."
        )
