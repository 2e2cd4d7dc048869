"""Evaluating a destination model: its held-out error, and groups of trips that embed alike."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from sklearn.cluster import KMeans

from .batches import ApproachBatch, BatchSpec
from .model import Ensemble, geometric_medians
from .steps import Trips, distances, nearest

PROGRESS_BINS = 5  # the error is also given for each fifth of a trip
MAX_GROUPS = 9
MAX_GROUPED_TRIPS = 5_000


class DestinationEvaluation(NamedTuple):
    """A trained model, and what its report shows."""

    model: Ensemble
    trips: Trips  # that it learnt from
    errors: dict[str, Any] | None  # as `held_out_errors` returns them
    groups: "TripGroups"
    experts: int
    batch_spec: BatchSpec
    sample_batch: ApproachBatch


def held_out_errors(model: Ensemble, trips: Trips, is_test: NDArray) -> dict[str, Any] | None:
    """Score the model and two baselines on the steps of the (N,) mask `is_test`, if there are any.

    The baselines are the "usual" destination from each position, and staying "here". An error is
    in metres or, for cells, 1 for a wrong cell. Steps within a stay are not scored.
    """
    training = trips.select(~is_test & ~trips.arrived)
    needed = np.isin(trips.steps.tracks, trips.steps.tracks[is_test])
    trips, is_test = trips.select(needed), is_test[needed]
    if not (scored := is_test & ~trips.arrived).any():
        return None
    forecasts = {
        "model": model.predict(trips.steps),
        "usual": _usual_destinations(trips.steps.positions, training, model),
        "here": trips.steps.positions,
    }
    bins = (trips.progress[scored] * PROGRESS_BINS).astype(int).clip(max=PROGRESS_BINS - 1)
    site, weights, scores = model.site, trips.weights[scored], {}
    for name, forecast in forecasts.items():
        errors = distances(site.to_local(forecast), site.to_local(trips.destinations))[scored]
        errors = 1.0 * (errors > 1e-6) if model.by_cell else errors * site.extent[0]
        scores[name] = {
            "mean": float(np.average(errors, weights=weights)),
            "median": float(np.quantile(errors, 0.5, weights=weights, method="inverted_cdf")),
            "by_share_seen": [
                float(np.average(errors[mask], weights=weights[mask])) if mask.any() else None
                for mask in bins == np.arange(PROGRESS_BINS)[:, None]
            ],
        }
    return scores


def _usual_destinations(positions: NDArray, training: Trips, model: Ensemble) -> NDArray:
    """Return (N, 3) where tracks usually go from the nearest landmark, whichever way they came."""
    site = model.site
    origins = nearest(site.to_local(training.steps.positions), site.landmarks)
    ends = nearest(site.to_local(training.destinations), site.candidates)
    shape = len(site.landmarks), len(site.candidates) + 1
    counts = csr_array((training.weights, (origins, ends)), shape).toarray()
    counts += 1e-3 * counts.mean(axis=0)
    if model.by_cell:
        usual = site.candidates[counts.argmax(axis=1)]
    else:
        usual = geometric_medians(site.candidates, site.landmarks, counts)
    return site.to_metres(usual[nearest(site.to_local(positions), site.landmarks)])


class TripGroups(NamedTuple):
    """A clustering of trips by their embedding at halfway."""

    halfway: NDArray[np.int64]  # (grouped trips,) the step of each at halfway
    labels: NDArray[np.int64]  # (grouped trips,) the largest group is 0

    @property
    def sizes(self) -> NDArray[np.int64]:
        """(groups,) the number of trips in each."""
        return np.bincount(self.labels)

    def paths(self, trips: Trips, group: int, max_count: int) -> list[tuple[NDArray, NDArray]]:
        """Return some trips of a group: the positions up to halfway, and those from there on."""
        members, positions = self.halfway[self.labels == group], trips.steps.positions
        edges = np.append(0, np.flatnonzero(trips.ends) + 1)
        paths = []
        for step in members[:: -(-len(members) // max_count)]:
            trip = np.searchsorted(edges, step, side="right")
            rest = slice(step, edges[trip])
            onward = np.vstack([positions[rest][~trips.arrived[rest]], trips.destinations[step]])
            paths.append((positions[edges[trip - 1] : step + 1], onward))
        return paths


def group_trips(model: Ensemble, trips: Trips, seed: int) -> TripGroups:
    """Cluster the first trips by K-means on their embedding at halfway."""
    ends = np.flatnonzero(trips.ends)[:MAX_GROUPED_TRIPS]
    trips, starts = trips.select(slice(ends[-1] + 1)), np.append(0, ends[:-1] + 1)
    halfway = starts + np.add.reduceat(trips.progress <= 0.5, starts).clip(min=1) - 1
    halfway = halfway[~trips.arrived[halfway]]
    embeddings = model.embed(trips.steps)[halfway].astype(float)
    count = max(1, min(MAX_GROUPS, len(np.unique(embeddings, axis=0)) // 3))
    labels = KMeans(count, n_init=3, random_state=seed % 2**32).fit_predict(embeddings)
    return TripGroups(halfway, np.argsort(np.argsort(-np.bincount(labels), kind="stable"))[labels])
