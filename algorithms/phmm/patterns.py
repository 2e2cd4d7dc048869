"""Movement patterns: one consensus of all the draws' hidden states.

Each draw numbers its states in its own way, and may split or join some. So the draws vote. A state
votes for each group by the share of its visits that are in it, and a visit joins the group with
the most votes. That is repeated, beginning with the draw that is most like the others.

With the user's own features, each group is a pattern. The features of `summarise` are few and
rounded, and most of their states differ only in the compass direction or the time of day. Such
states are joined. What a direction adds to the route is the *way out*: whether the track goes
straight on, turns, goes back or ends. A pattern is then a group together with a way out.

Shapes use G groups and Q patterns.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..cells import Cell, parse_cell
from ..privacy.gate import Gate
from .emissions import statistics
from .filtering import new_forward_state, smooth_votes
from .habits import DWELL
from .posterior import Posterior
from .returning import DAYPART, WEEKEND
from .sampler import IN_USE_SHARE
from .sequences import Sequences

GOES_ON, TURNS, GOES_BACK, ENDS = range(4)
"""The ways out of a visit. Without a grid there is no turn."""
N_WAYS = 4

MANNER_FEATURES = {DWELL, "pauses"}
SETTING_FEATURES = {"heading_x", "heading_y", "right", "left", "up", "down", "mean_x", "mean_y"}
SETTING_FEATURES |= {DAYPART, WEEKEND}
"""With `MANNER_FEATURES`, all that `summarise` makes. These do not tell patterns apart."""

SAMPLE_VISITS = 50_000  # on which the groups are found
VOTING_ROUNDS = 3
SAME_MANNER = 0.75  # standard deviations. Groups whose means are closer are joined.
MIN_PATTERN_SHARE = 0.01  # A rarer way out of a group counts with its commonest.
CHUNK_VISITS = 20_000
MAX_SMOOTHED = 1000  # visits of one track that are smoothed together


class PatternRule(NamedTuple):
    """How states become patterns. It is stored with the model, so that new visits get them too."""

    votes: NDArray[np.float32]  # (M, K, G) the share of each state's visits in each group
    pattern: NDArray[np.int64]  # (G, N_WAYS) the pattern of each group and way out


@dataclass(frozen=True)
class Patterns:
    """The patterns of a fit, the commonest first."""

    rule: PatternRule
    visits: NDArray[np.float64]  # (S, Q) in each cell
    shares: NDArray[np.float64]  # (Q,) of all visits
    means: NDArray[np.float64]  # (Q, D) in the features' own units
    ways: NDArray[np.float64]  # (Q, N_WAYS) the share of its visits with each way out
    stability: NDArray[np.float64]  # (Q,) the mean `agreement` of its visits
    labels: NDArray[np.int64]  # (N,) each visit's pattern
    agreement: NDArray[np.float64]  # (N,) the share of the votes for that pattern


def find_patterns(
    paths: NDArray,
    n_states: int,
    sequences: Sequences,
    features: Sequence[str],
    ways: NDArray,
    gate: Gate,
) -> Patterns:
    """Find the patterns in `paths`, the (M, N) states of the draws. `gate` allows each of them.

    `sequences` has the unscaled `features`, and `ways` (N,) holds each visit's way out.
    """
    sample = np.unique(np.linspace(0, len(ways) - 1, SAMPLE_VISITS).astype(int))
    sampled, has_own_features = paths[:, sample], not is_from_summarise(features)
    groups = _central_path(sampled)
    for _ in range(VOTING_ROUNDS):
        groups = _count_votes(_without_small(_votes(sampled, groups, n_states), groups), sampled)[0]
    if not has_own_features:
        columns = [name in MANNER_FEATURES for name in features]
        groups = _join_alike(groups, sequences.features[sample][:, columns])
    votes = _without_small(_votes(sampled, groups, n_states), groups)
    votes *= np.array([gate.allowed_items(path, n_states) for path in paths])[..., None]
    while True:
        groups, agreement = _count_votes(votes, paths)
        is_shown = gate.allowed_items(groups, votes.shape[2])
        if is_shown.all() or votes.shape[2] == 1:
            break
        sizes = np.where(is_shown, np.inf, np.bincount(groups, minlength=len(is_shown)))
        votes = np.delete(votes, sizes.argmin(), axis=2)

    rule = PatternRule(votes, _number_patterns(groups, ways * (not has_own_features), gate))
    labels = rule.pattern[groups, ways]
    sizes = np.bincount(labels)
    sums = [np.bincount(labels, column) for column in sequences.features.T]
    return Patterns(
        rule=rule,
        visits=_cross_table(sequences.cells, labels, sequences.n_cells).astype(float),
        shares=sizes / len(labels),
        means=np.reshape(sums, (len(sums), len(sizes))).T / sizes[:, None],
        ways=_cross_table(ways, labels, N_WAYS).T / sizes[:, None],
        stability=np.bincount(labels, agreement) / sizes,
        labels=labels,
        agreement=agreement,
    )


def label_patterns(
    rule: PatternRule, model: Posterior, sequences: Sequences, blur: NDArray, ways: NDArray
) -> tuple[NDArray, NDArray]:
    """Return each visit's pattern and its probability, given the visit's whole track."""
    forward, parts = new_forward_state(model), []
    edges = np.append(np.flatnonzero(sequences.steps % MAX_SMOOTHED == 0), len(sequences))
    for start, end in pairwise(edges):
        rows = slice(start, end)
        visits = sequences.steps[rows], sequences.cells[rows], sequences.outcomes[rows]
        stats = statistics(sequences.features[rows], blur)
        parts.append(_winners(smooth_votes(model, forward, *visits, stats, rule.votes)))
    groups, probabilities = map(np.concatenate, zip(*parts, strict=True))
    return rule.pattern[groups, ways], probabilities


def is_from_summarise(features: Sequence[str]) -> bool:
    """Return whether there are features, and all are of the kinds that `summarise` makes."""
    return bool(features) and set(features) <= MANNER_FEATURES | SETTING_FEATURES


def ways_out(cells: NDArray, steps: NDArray, names: Sequence[Cell]) -> NDArray[np.int64]:
    """Return each visit's way out. `cells` (N,) are indices into `names`."""
    before, after, ways = np.roll(cells, 1), np.roll(cells, -1), np.full(len(cells), GOES_ON)
    if all(parsed := [parse_cell(name) for name in names]):
        positions = np.array([cell[:2] for cell in parsed if cell])
        way_in, way_out = positions[cells] - positions[before], positions[after] - positions[cells]
        lengths = np.hypot(*way_in.T) * np.hypot(*way_out.T)
        ways[(way_in * way_out).sum(axis=1) < 0.5 * lengths] = TURNS  # by more than 60 degrees
    ways[(after == before) & (after != cells)] = GOES_BACK
    ways[steps == 0] = GOES_ON
    ways[np.roll(steps == 0, -1)] = ENDS
    return ways


def _central_path(paths: NDArray) -> NDArray[np.int64]:
    """Return the draw that disagrees least with the others on which visits are together.

    That is Binder's loss, as in Dahl (2006).
    """
    together = np.array([[(_cross_table(a, b) ** 2).sum() for b in paths] for a in paths])
    return paths[(together.diagonal() - 2 * together.mean(axis=1)).argmin()].astype(np.int64)


def _votes(paths: NDArray, groups: NDArray, n_states: int) -> NDArray[np.float32]:
    counts = np.array([_cross_table(path, groups, n_states) for path in paths])
    return (counts / counts.sum(axis=2, keepdims=True).clip(min=1)).astype(np.float32)


def _without_small(votes: NDArray, groups: NDArray) -> NDArray:
    return np.ascontiguousarray(votes[..., np.bincount(groups) >= _least_size(groups)])


def _least_size(groups: NDArray) -> float:
    return min(IN_USE_SHARE * len(groups), np.bincount(groups).max())


def _count_votes(votes: NDArray, paths: NDArray) -> tuple[NDArray, NDArray]:
    """Return the (N,) group with the most votes at each visit, and its share of them."""
    parts = []
    for chunk in np.split(paths, range(CHUNK_VISITS, paths.shape[1], CHUNK_VISITS), axis=1):
        total = np.zeros((chunk.shape[1], votes.shape[2]))
        for of_draw, path in zip(votes, chunk, strict=True):
            total += of_draw[path]
        parts.append(_winners(total))
    groups, shares = map(np.concatenate, zip(*parts, strict=True))
    return groups, shares


def _winners(votes: NDArray) -> tuple[NDArray, NDArray]:
    votes = votes + 1e-12  # If no state votes, all groups are equally likely.
    return votes.argmax(axis=1), votes.max(axis=1) / votes.sum(axis=1)


def _join_alike(groups: NDArray, features: NDArray) -> NDArray[np.int64]:
    """Join the two groups whose mean features are closest, until no two are close."""
    groups, scaled = groups.copy(), features / features.std(axis=0).clip(min=1e-9)
    while True:
        groups = np.unique(groups, return_inverse=True)[1]
        sizes = np.bincount(groups)
        sums = [np.bincount(groups, column) for column in scaled.T]
        means = np.reshape(sums, (len(sums), len(sizes))).T / sizes[:, None]
        distances = np.linalg.norm(means[:, None] - means, axis=2)
        np.fill_diagonal(distances, np.inf)
        if distances.min() > SAME_MANNER:
            return groups
        kept, joined = np.unravel_index(distances.argmin(), distances.shape)
        groups[groups == joined] = kept


def _number_patterns(groups: NDArray, ways: NDArray, gate: Gate) -> NDArray[np.int64]:
    """Return the (G, N_WAYS) pattern of each group and way out, the commonest first."""
    pairs, size = groups * N_WAYS + ways, (groups.max() + 1) * N_WAYS
    counts = np.bincount(pairs, minlength=size)
    is_own = (counts >= MIN_PATTERN_SHARE * len(pairs)) & gate.allowed_items(pairs, size)
    commonest = (counts + len(pairs) * is_own).reshape(-1, N_WAYS).argmax(axis=1)
    leader = np.arange(size) // N_WAYS * N_WAYS + commonest.repeat(N_WAYS)
    leader[is_own] = np.flatnonzero(is_own)
    order = np.argsort(-np.bincount(leader, counts, size), kind="stable")
    return np.argsort(order)[leader].reshape(-1, N_WAYS)


def _cross_table(rows: NDArray, columns: NDArray, n_rows: int = 0) -> NDArray[np.int64]:
    """Count each pair of a row's and a column's number."""
    height, width = max(n_rows, int(rows.max()) + 1), int(columns.max()) + 1
    pairs = rows.astype(np.int64) * width + columns
    return np.bincount(pairs, minlength=height * width).reshape(height, width)
