"""Held-out error against the share of the trip seen, and groups of trips that embed alike."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array
from sklearn.cluster import KMeans

from ..phmm.sequences import FEW_TRACKS
from ..privacy.gate import Gate
from .batches import ApproachBatch, BatchRules
from .landmarks import Supported, nearest
from .model import Ensemble, medians
from .steps import Trips, distances

# Which steps are held out for the report, and which tell each block when to stop.

HELD_OUT = -1
WITHHELD = -2  # the fold of steps that too few people support, which nothing learns from
FEWEST_FOLDS = 4


def deal_folds(trips: Trips, share: float, blocks: int, rng: np.random.Generator) -> NDArray:
    """A fold for each step, by whole tracks. With few tracks, their last trips are held out."""
    tracks, count = trips.steps.tracks, max(blocks, FEWEST_FOLDS)
    if tracks[-1] + 1 >= FEW_TRACKS:
        ranks = rng.permutation(tracks[-1] + 1)
        return np.where(ranks < round(share * len(ranks)), HELD_OUT, ranks % count)[tracks]
    ends, trip = trips.ends, trips.numbers
    earlier = trip - trip[trips.steps.begins][tracks]
    late = earlier >= np.ceil((1 - share) * np.bincount(tracks, ends))[tracks]
    return np.where(late, HELD_OUT, rng.permutation(trip[-1] + 1)[trip] % count)


PARTS = 5  # of a trip
GROUPS = 9
MOST_GROUPED = 5_000  # trips


@dataclass(frozen=True)
class DestinationEvaluation:
    model: Ensemble
    trips: Trips  # that it learnt from
    supported: Supported  # of those
    gate: Gate  # for those
    rules: BatchRules
    experts: int
    batch: ApproachBatch  # a sample
    errors: dict[str, Any] | None
    halfway: NDArray[np.int64]  # a step of each grouped trip
    groups: NDArray[np.int64]

    def paths(self, group: int, most: int) -> list[tuple[NDArray, NDArray]]:
        """Trips of a group: the spots up to halfway, and from there to the destination."""
        trips, members = self.trips, self.halfway[self.groups == group]
        edges = np.append(0, np.flatnonzero(trips.ends) + 1)
        found = []
        for at in members[:: -(-len(members) // most)]:
            trip = np.searchsorted(edges, at, side="right")
            rest = slice(at, edges[trip])
            onward = np.vstack([trips.steps.spots[rest][~trips.arrived[rest]], trips.goals[at]])
            found.append((trips.steps.spots[edges[trip - 1] : at + 1], onward))
        return found


def held_out_errors(model: Ensemble, trips: Trips, held: NDArray) -> dict[str, Any] | None:
    """Metres or, for cells, the share that is wrong. Fixes within a stay are not counted."""
    needed = np.isin(trips.steps.tracks, trips.steps.tracks[held])
    known, trips, held = trips.select(~held & ~trips.arrived), trips.select(needed), held[needed]
    if not (scored := held & ~trips.arrived).any():
        return None
    atlas = model.atlas
    guesses = {
        "model": model.destinations(trips.steps),
        "usual": _usual_from(trips.steps.spots, known, model),
        "here": trips.steps.spots,
    }
    part = (trips.progress[scored] * PARTS).astype(int).clip(max=PARTS - 1)
    weights, found = trips.weights[scored], {}
    for name, guess in guesses.items():
        errors = distances(atlas.local(guess), atlas.local(trips.goals))[scored]
        errors = 1.0 * (errors > 1e-6) if model.cells else errors * atlas.extent[0]
        found[name] = {
            "mean": float(np.average(errors, weights=weights)),
            "median": float(np.quantile(errors, 0.5, weights=weights, method="inverted_cdf")),
            "by_share_seen": [
                float(np.average(errors[at], weights=weights[at])) if at.any() else None
                for at in part == np.arange(PARTS)[:, None]
            ],
        }
    return found


def group_trips(model: Ensemble, trips: Trips, seed: int) -> tuple[NDArray, NDArray]:
    """Each trip's step at halfway, and its group by the embedding there. The largest group is 0."""
    ends = np.flatnonzero(trips.ends)[:MOST_GROUPED]
    trips, starts = trips.select(slice(ends[-1] + 1)), np.append(0, ends[:-1] + 1)
    halfway = starts + np.add.reduceat(trips.progress <= 0.5, starts).clip(min=1) - 1
    halfway = halfway[~trips.arrived[halfway]]
    embeddings = model.embed(trips.steps)[halfway].astype(float)
    count = max(1, min(GROUPS, len(np.unique(embeddings, axis=0)) // 3))
    groups = KMeans(count, n_init=3, random_state=seed % 2**32).fit_predict(embeddings)
    return halfway, np.argsort(np.argsort(-np.bincount(groups), kind="stable"))[groups]


def _usual_from(spots: NDArray, known: Trips, model: Ensemble) -> NDArray:
    """Where tracks usually go from the nearest landmark, whichever way they came."""
    atlas = model.atlas
    pairs = (
        nearest(atlas.local(known.steps.spots), atlas.landmarks),
        nearest(atlas.local(known.goals), atlas.places),
    )
    shape = len(atlas.landmarks), len(atlas.places) + 1
    counts = csr_array((known.weights, pairs), shape).toarray()
    counts += 1e-3 * counts.mean(axis=0)
    if model.cells:
        usual = atlas.places[counts.argmax(axis=1)]
    else:
        usual = medians(atlas.places, atlas.landmarks, counts)
    return atlas.metres(usual[nearest(atlas.local(spots), atlas.landmarks)])
