"""The trained destination model, in NumPy alone: an ensemble of blocks.

A *block* is a gated cell that embeds the trip so far, and a head that turns the embedding into
probabilities: one for each of the M candidates, and a last one for the track's present position.
The ensemble averages them. Its forecast is the likeliest cell or, for raw tracks, the geometric
median, which is the point with the least expected error.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist
from scipy.special import softmax

from ..encoder.gated_cell import GatedCellMemory
from ..kernels import fast
from ..phmm.sequences import Scaling
from .features import N_RELATIONS, SiteMap, StepFeatures, candidate_relations, step_features
from .steps import Steps, distances

CELL_CHUNK = 20_000  # steps whose inputs are held at once. A longer track is a chunk of its own.
HEAD_CHUNK = 1_000  # steps that go through the heads at once
WEISZFELD_ITERATIONS = 30
MERGE_RADIUS = 0.05  # of the site: `likeliest` takes candidates this near as one destination

ArrayOrTensor: TypeAlias = Any


class BlockWeights(NamedTuple):
    """One block's parameters, by their torch names, which are also their names in the file."""

    cell: Mapping[str, NDArray]
    head: Mapping[str, NDArray]

    def embed(self, inputs: NDArray, lengths: NDArray) -> NDArray:
        """Return (N, dimension) the cell's states along tracks of these `lengths`."""
        no_tasks = np.zeros((1, len(self.cell["proposal.bias"])))
        cell = GatedCellMemory(self.cell, no_tasks, snaps=False)
        return cell.run(lambda rows: rows, inputs, lengths)


class EnsembleOutput(NamedTuple):
    """The model's output at N consecutive steps."""

    positions: NDArray  # (N, 3) local
    embeddings: NDArray  # (N, blocks * dimension)
    probabilities: NDArray  # (N, M + 1). The last is for the step's own position.


@dataclass(frozen=True, eq=False)
class Ensemble:
    """The blocks, and how they read steps. Before training, there are no blocks."""

    site: SiteMap
    scaling: Scaling
    """Of the steps' motion features."""
    by_cell: bool
    """Whether a destination is one of the candidates, as opposed to any point."""
    blocks: tuple[BlockWeights, ...] = ()

    def with_blocks(self, blocks: Sequence[BlockWeights]) -> "Ensemble":
        return replace(self, blocks=tuple(blocks))

    def predict(self, steps: Steps) -> NDArray:
        """Return (N, 3) each step's forecast destination, in metres."""
        forecasts = [self._point_forecast(output) for output in self._outputs(steps)]
        return self.site.to_metres(np.concatenate(forecasts))

    def embed(self, steps: Steps) -> NDArray:
        """Return (N, blocks * dimension) each step's embedding."""
        return np.concatenate([output.embeddings for output in self._outputs(steps)])

    def likeliest(self, steps: Steps, count: int) -> tuple[NDArray, NDArray]:
        """Return (N, count, 3) destinations in metres, and (N, count) their probabilities.

        The likeliest comes first. If the site has fewer than `count`, all are returned.
        """
        site = self.site
        merged = np.arange(len(site.candidates)) if self.by_cell else _merge_candidates(site)
        membership = np.eye(merged.max() + 1)[merged]
        weights = membership * (site.trip_counts + 1e-3)[:, None]
        centres = weights.T @ site.candidates / weights.sum(axis=0)[:, None]
        parts = [_rank(output, membership, centres, count) for output in self._outputs(steps)]
        positions, probabilities = map(np.concatenate, zip(*parts, strict=True))
        return site.to_metres(positions), probabilities

    def losses(self, features: StepFeatures, lengths: NDArray, destinations: NDArray) -> NDArray:
        """Return (N,) the error in metres or, for cells, the log loss. `destinations` are local."""
        chunks = self._forward(features, lengths)
        output = EnsembleOutput(*map(np.concatenate, zip(*chunks, strict=True)))
        if not self.by_cell:
            return distances(self._point_forecast(output), destinations) * self.site.extent[0]
        is_right = distances(destinations[:, None], self.site.candidates) < 1e-5
        return -np.log(np.sum(output.probabilities[:, :-1] * is_right, axis=1) + 1e-4)

    def _outputs(self, steps: Steps) -> Iterator[EnsembleOutput]:
        starts = np.flatnonzero(steps.begins)
        cuts = starts[np.unique(starts // CELL_CHUNK, return_index=True)[1]]
        for start, end in zip(cuts, [*cuts[1:], None], strict=True):
            chunk = steps.select(slice(start, end))
            yield from self._forward(step_features(chunk, self.site, self.scaling), chunk.lengths)

    def _forward(self, features: StepFeatures, lengths: NDArray) -> Iterator[EnsembleOutput]:
        all_states = [block.embed(features.inputs, lengths) for block in self.blocks]
        for start in range(0, len(features.inputs), HEAD_CHUNK):
            rows = slice(start, start + HEAD_CHUNK)
            states, geometry = [state[rows] for state in all_states], features.geometry[rows]
            relations = candidate_relations(geometry, self.site.candidates)
            # In double precision, so that the other tracks in a file change nothing that shows.
            pairs = zip(self.blocks, states, strict=True)
            logits = np.array([head_logits(b.head, s.astype(float), relations) for b, s in pairs])
            if self.by_cell:
                logits[..., -1] = -np.inf
            probabilities = softmax(logits, axis=2).mean(axis=0)
            yield EnsembleOutput(geometry[:, :3], np.hstack(states), probabilities)

    def _point_forecast(self, output: EnsembleOutput) -> NDArray:
        candidates = self.site.candidates
        if self.by_cell:
            return candidates[output.probabilities.argmax(axis=1)]
        return geometric_medians(candidates, output.positions.astype(float), output.probabilities)


def head_shapes(dimension: int, width: int, n_candidates: int) -> dict[str, tuple[int, int]]:
    """Return the inputs and outputs of each layer of a head, by its name in the file.

    "options" gives each candidate's own logit, and "pull" the weights of its relations.
    """
    outputs = {"options": (width, n_candidates + 1), "pull": (width, N_RELATIONS)}
    return {"hidden": (dimension, width), **outputs}


def head_logits(
    head: Mapping[str, ArrayOrTensor], states: ArrayOrTensor, relations: ArrayOrTensor
) -> ArrayOrTensor:
    """Return (N, M + 1) logits. Training calls it with tensors, and prediction with arrays."""

    def linear(layer: str, inputs: ArrayOrTensor) -> ArrayOrTensor:
        return inputs @ head[f"{layer}.weight"].T + head[f"{layer}.bias"]

    hidden = linear("hidden", states).clip(min=0)
    logits = linear("options", hidden)
    logits[:, :-1] += (linear("pull", hidden)[:, None] @ relations)[:, 0]
    return logits


@fast
def geometric_medians(candidates: NDArray, positions: NDArray, probabilities: NDArray) -> NDArray:
    """Return (N, 3) each row's geometric median on its likeliest level, by Weiszfeld's method.

    The (N, M + 1) weights are for the (M, 3) `candidates`, then for the row of (N, 3) `positions`.
    """
    medians = np.empty((len(positions), 3))
    points = np.ascontiguousarray(np.vstack((candidates, positions[:1])).T)
    xs, ys, levels = points[0], points[1], points[2]
    for i in range(len(positions)):
        points[:, -1] = positions[i]
        level = np.bincount(levels.astype(np.int64) + 1, probabilities[i]).argmax() - 1
        weights = probabilities[i] * (levels == level)
        x, y = np.sum(weights * xs) / weights.sum(), np.sum(weights * ys) / weights.sum()
        for _ in range(WEISZFELD_ITERATIONS):
            total = sum_x = sum_y = 0.0
            for j in range(len(xs)):
                weight = weights[j] / np.sqrt((xs[j] - x) ** 2 + (ys[j] - y) ** 2 + 1e-8)
                total, sum_x, sum_y = total + weight, sum_x + weight * xs[j], sum_y + weight * ys[j]
            x, y = sum_x / total, sum_y / total
        medians[i] = x, y, float(level)
    return medians


def closest_steps(embedding: NDArray, others: NDArray, tracks: NDArray) -> tuple[NDArray, NDArray]:
    """Return each track's step that embeds nearest to `embedding`, and its distance, ascending.

    `others` has (N, dimensions) embeddings, and `tracks` (N,) the track of each.
    """
    distance = cdist(embedding[None], others)[0]
    order = np.argsort(distance, kind="stable")
    steps = order[np.sort(np.unique(tracks[order], return_index=True)[1])]
    return steps, distance[steps]


def _merge_candidates(site: SiteMap) -> NDArray:
    """Return (M,) a label for each candidate: the busiest ones take in their neighbours first."""
    labels, count = np.full(len(site.candidates), -1), 0
    for candidate in np.argsort(-site.trip_counts, kind="stable"):
        if labels[candidate] < 0:
            is_near = distances(site.candidates, site.candidates[candidate]) <= MERGE_RADIUS
            labels[is_near & (labels < 0)], count = count, count + 1
    return labels


def _rank(
    output: EnsembleOutput, membership: NDArray, centres: NDArray, count: int
) -> tuple[NDArray, NDArray]:
    """Rank the (D, 3) `centres` of merged candidates, given their (M, D) one-hot `membership`."""
    merged = output.probabilities[:, :-1] @ membership
    probabilities = np.column_stack([merged, output.probabilities[:, -1]])
    # The track's own position is a further destination, unless it is at one of the others.
    distance = distances(output.positions[:, None], centres)
    rows = np.flatnonzero(distance.min(axis=1) <= MERGE_RADIUS)
    probabilities[rows, distance[rows].argmin(axis=1)] += probabilities[rows, -1]
    probabilities[rows, -1] = 0
    ranked = np.argsort(-probabilities, axis=1, kind="stable")[:, : min(count, len(centres))]
    is_here, elsewhere = (ranked == len(centres))[..., None], ranked.clip(max=len(centres) - 1)
    positions = np.where(is_here, output.positions[:, None], centres[elsewhere])
    return positions, np.take_along_axis(probabilities, ranked, axis=1)
