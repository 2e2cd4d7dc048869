"""Journey types: one type for a whole track, by where it goes and where it stops.

A track's *profile* says which cells it enters, which it stops in, and which moves it makes. It has
unit length, so the dot product of two is their cosine similarity. A type is the mean of its
tracks' profiles, and a track has the nearest type.

The types come from Ward's hierarchical clustering, and are refined by K-means. Their number is the
one with the best silhouette (Rousseeuw, 1987). A mixture model would not do: its likelihood keeps
rising as a type is divided by details such as the till, so its number grows with the data. No step
depends on the fit's seed.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.cluster.hierarchy import fcluster, ward

from ..privacy.gate import Gate
from .sequences import Sequences

ENTERS, STOPS, MOVES = range(3)  # the kinds of entry in a profile

MAX_TYPES = 12
MIN_SHARE, MIN_TRACKS = 0.02, 3  # that a type needs
WARD_TRACKS = 1500  # With more, evenly spaced ones choose the number of types.
K_MEANS_STEPS = 30
DISTANCE_FLOOR = 0.2
"""Added to the silhouette's cosine distances. Without it, any exact route would be a type."""
LEAD_OVER_CHANCE = 1.25
"""Several types need a silhouette this many times that of the same visits in a random order."""
RESAMPLES = 6


class JourneyTypes(NamedTuple):
    """J types, the commonest first, over the T entries of a profile that enough people support.

    With S cells, an entry's key is (kind * (S + 1) + cell) * (S + 1) + the next cell of a move.
    Cell S is the outside, from which the first move comes and to which the last goes.
    """

    keys: NDArray[np.int64]  # (T,) ascending
    means: NDArray[np.float64]  # (J, T)


class Journeys(NamedTuple):
    """The types of a fit, and those of its own tracks."""

    types: JourneyTypes
    labels: NDArray[np.int64]  # (tracks,)
    stability: NDArray[np.float64]  # (J,) the Jaccard index with its match in half of the tracks


def find_journeys(sequences: Sequences, is_stop: NDArray[np.bool_], gate: Gate) -> Journeys:
    """Find the types of the tracks. They hold no entry that `gate` does not allow for that type.

    `is_stop` (N,) says which visits are stops. A cell below 0 is one that may not be named.
    """
    entries = _entry_keys(sequences, is_stop)
    keys = np.unique(entries[_allowed(entries, gate)])
    profiles, tracks = _profiles(entries, sequences.tracks, keys), sequences.tracks
    sample = np.unique(np.linspace(0, tracks[-1], WARD_TRACKS).round().astype(int))
    means, silhouette = _best_partition(profiles[sample])

    rng = np.random.default_rng(0)
    if len(means) > 1:
        is_sampled = np.isin(tracks, sample)
        chance = _shuffled_silhouette(sequences.select(is_sampled), is_stop[is_sampled], rng)
        means = means if silhouette > LEAD_OVER_CHANCE * chance else means[:1]
    labels, means = _k_means(profiles, means)
    labels, means = _gated(profiles, labels, entries, keys, tracks, gate)
    order = np.argsort(-np.bincount(labels), kind="stable")
    labels, is_used = np.argsort(order)[labels], means.any(axis=0)
    stability = _stability(profiles[sample], labels[sample], len(means), rng)
    return Journeys(JourneyTypes(keys[is_used], means[order][:, is_used]), labels, stability)


def label_journeys(types: JourneyTypes, sequences: Sequences, is_stop: NDArray) -> NDArray:
    """Return the (tracks,) type of each track, from 0."""
    entries = _entry_keys(sequences, is_stop)
    return _nearest(_profiles(entries, sequences.tracks, types.keys), types.means)


def _entry_keys(sequences: Sequences, is_stop: NDArray) -> NDArray[np.int64]:
    """Return (4, N) keys, or -1: each visit's cell, its stop, its move, and any move into it."""
    cells, outcomes = sequences.cells.astype(np.int64), sequences.outcomes
    width, outside = sequences.n_cells + 1, sequences.n_cells
    keys = [
        (ENTERS * width + cells) * width,
        np.where(is_stop, (STOPS * width + cells) * width, -1),
        np.where(outcomes >= 0, (MOVES * width + cells) * width + outcomes, -1),
        np.where(sequences.steps == 0, (MOVES * width + outside) * width + cells, -1),
    ]
    return np.where(cells >= 0, keys, -1)


def _allowed(items: NDArray, gate: Gate) -> NDArray[np.bool_]:
    """Return whether each of some (rows, N) items may be shown. -1 stands for none."""
    return np.array([gate.allowed_rows(row) for row in items]) & (items >= 0)


def _profiles(entries: NDArray, tracks: NDArray, keys: NDArray) -> sparse.csr_array:
    """Return the (tracks, T) profiles. Entries that `keys` lacks count only toward their length."""
    row, visit = np.nonzero(entries >= 0)
    distinct, column = np.unique(entries[row, visit], return_inverse=True)
    shape = tracks[-1] + 1, len(distinct)
    present = sparse.csr_array((np.ones(len(visit), bool), (tracks[visit], column)), shape)
    lengths = np.sqrt(present.sum(axis=1).clip(min=1))
    _, own, known = np.intersect1d(distinct, keys, assume_unique=True, return_indices=True)
    to_keys = sparse.csr_array((np.ones(len(own)), (own, known)), (len(distinct), len(keys)))
    return sparse.csr_array(sparse.diags_array(1 / lengths) @ present @ to_keys)


def _best_partition(profiles: sparse.csr_array) -> tuple[NDArray, float]:
    """Return the means of the types with the best silhouette, and that silhouette."""
    n_tracks = profiles.shape[0]
    best = _means(profiles, np.zeros(n_tracks, int)), 0.0
    if n_tracks < 2 * MIN_TRACKS:
        return best
    tree = _ward_tree(profiles)
    for n_types in range(2, min(MAX_TYPES, n_tracks // MIN_TRACKS) + 1):
        labels, means = _cut(profiles, tree, n_types)
        if len(means) > 1 and (silhouette := _silhouette(profiles, labels, means)) > best[1]:
            best = means, silhouette
    return best


def _ward_tree(profiles: sparse.csr_array) -> NDArray:
    products = (profiles @ profiles.T).toarray()
    squares = products.diagonal()[:, None] + products.diagonal() - 2 * products
    return ward(np.sqrt(squares[np.triu_indices(len(squares), 1)].clip(min=0).round(9)))


def _cut(profiles: sparse.csr_array, tree: NDArray, n_types: int) -> tuple[NDArray, NDArray]:
    return _k_means(profiles, _means(profiles, fcluster(tree, n_types, "maxclust") - 1))


def _k_means(profiles: sparse.csr_array, means: NDArray) -> tuple[NDArray, NDArray]:
    """Refine the `means`, and drop any with too few tracks. Return the labels and the means."""
    labels: NDArray = np.zeros(0)
    fewest = max(MIN_TRACKS, MIN_SHARE * profiles.shape[0])
    for _ in range(K_MEANS_STEPS):
        previous, labels = labels, _nearest(profiles, means)
        sizes = np.bincount(labels, minlength=len(means))
        if sizes.min() < fewest:
            labels = _nearest(profiles, means[sizes >= min(fewest, sizes.max())])
        means = _means(profiles, labels)
        if np.array_equal(labels, previous):
            break
    return labels, means


def _means(profiles: sparse.csr_array, labels: NDArray) -> NDArray:
    members = np.eye(labels.max() + 1)[labels]
    return (profiles.T @ (members / members.sum(axis=0).clip(min=1))).T


def _nearest(profiles: sparse.csr_array, means: NDArray) -> NDArray[np.int64]:
    return (profiles @ means.T - (means**2).sum(axis=1) / 2).argmax(axis=1)


def _silhouette(profiles: sparse.csr_array, labels: NDArray, means: NDArray) -> float:
    """Return the mean silhouette. A mean cosine distance to a type needs only that type's mean."""
    similarity, rows = profiles @ means.T, np.arange(len(labels))
    sizes, itself = np.bincount(labels)[labels], (profiles**2).sum(axis=1)
    within = 1 - (similarity[rows, labels] * sizes - itself) / (sizes - 1).clip(min=1)
    similarity[rows, labels] = -np.inf
    between = 1 - similarity.max(axis=1)
    return float(np.mean((between - within) / (np.maximum(between, within) + DISTANCE_FLOOR)))


def _shuffled_silhouette(sequences: Sequences, is_stop: NDArray, rng: np.random.Generator) -> float:
    """Return the best silhouette of tracks of the same lengths, made of the visits at random."""
    order = rng.permutation(len(sequences))
    cells, goes_on = sequences.cells[order], np.roll(sequences.steps > 0, -1)
    outcomes = np.where(goes_on, np.roll(cells, -1), sequences.n_cells)
    entries = _entry_keys(replace(sequences, cells=cells, outcomes=outcomes), is_stop[order])
    keys = np.unique(entries[entries >= 0])
    return _best_partition(_profiles(entries, sequences.tracks, keys))[1]


def _gated(
    profiles: sparse.csr_array,
    labels: NDArray,
    entries: NDArray,
    keys: NDArray,
    tracks: NDArray,
    gate: Gate,
) -> tuple[NDArray, NDArray]:
    """Remove the types, and the entries of each type, that too few people support.

    Returns the labels that the remaining means give, which new tracks would get too.
    """
    columns = np.where(np.isin(entries, keys), np.searchsorted(keys, entries), -1)
    while True:
        means = _means(profiles, labels)
        items = np.where(columns >= 0, labels[tracks] * len(keys) + columns, -1)
        is_kept = np.bincount(items[_allowed(items, gate)], minlength=means.size) > 0
        means = means * is_kept.reshape(means.shape)
        labels = _nearest(profiles, means)
        is_shown = gate.allowed_items(labels[tracks], len(means))
        if is_shown.all() or len(means) == 1:
            return labels, means
        # The smallest goes first, since its tracks may bring another type enough people.
        sizes = np.where(is_shown, np.inf, np.bincount(labels, minlength=len(means)))
        labels = _nearest(profiles, np.delete(means, sizes.argmin(), axis=0))


def _stability(
    profiles: sparse.csr_array, labels: NDArray, n_types: int, rng: np.random.Generator
) -> NDArray:
    """Return how well each type is found again in random halves of the tracks (Hennig, 2007)."""
    if n_types == 1:
        return np.ones(1)
    members, jaccard = np.eye(n_types)[labels], []
    for _ in range(RESAMPLES):
        half = profiles[rng.permutation(len(labels))[: len(labels) // 2]]
        means = _cut(half, _ward_tree(half), n_types)[1]
        found = np.eye(len(means))[_nearest(profiles, means)]
        both = members.T @ found
        either = members.sum(axis=0)[:, None] + found.sum(axis=0) - both
        jaccard.append((both / either.clip(min=1)).max(axis=1))
    return np.mean(jaccard, axis=0)
