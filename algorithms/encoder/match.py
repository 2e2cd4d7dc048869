"""The default trainer: give each task a lasting code, then learn single steps between codes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from scipy.spatial.distance import pdist
from torch import Tensor
from torch.nn.functional import cross_entropy

from ...core.errors import WayfoldError
from ..batches import UNJUDGED, SimilarityBatch
from ..spaces import row_keys
from .codes import extend_codes
from .gated_cell import GatedCellMemory
from .inputs import EncoderInputs
from .trainer import Trainer

# Giving a batch's shuffled groups the lasting codes that other batches' groups have.

START = 0
"""The code before the first observation, which may itself set the task."""
_PLAUSIBLE = 0.02
"""The mean probability below which a group is taken for a task not seen before."""

Predict = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""Previous codes (n,) and row numbers (n,) -> the next code's probabilities, (n, codes)."""


def link(
    batch: SimilarityBatch, predict: Predict, code_count: int, running: np.ndarray
) -> np.ndarray:
    """Each group's code: (groups,). A new task gets the next code from `code_count` on.

    Follows the switches outward from the start, and settles the best supported group first.
    A switch out of unjudged steps starts from `running`, the encoder's own code at each row.
    Such a guess gets worse with each gap, so it counts for less.
    """
    groups, group_count = batch.groups, batch.group_count
    previous = batch.previous(groups, group_count)
    entering = batch.switches
    votes = np.zeros((group_count, code_count))
    weights = np.zeros(group_count)

    def vote(rows: np.ndarray, codes: np.ndarray, weight: np.ndarray) -> None:
        np.add.at(weights, groups[rows], weight)
        np.add.at(votes, groups[rows], predict(codes, rows) * weight[:, None])

    def follow(group: int, code: int) -> None:
        rows = np.flatnonzero(entering & (previous == group))
        if code < code_count:
            vote(rows, np.full(len(rows), code), np.ones(len(rows)))

    after_gap = entering & (previous == UNJUDGED)
    gaps = np.cumsum(after_gap)
    gaps -= np.repeat(gaps[batch.starts], batch.lengths)
    vote(
        np.flatnonzero(after_gap),
        batch.previous(running, START)[after_gap],
        0.1 / gaps[after_gap] ** 2,
    )
    follow(group_count, START)

    codes = np.full(group_count, -1)
    free = np.arange(code_count) != START
    while (unsettled := codes < 0).any():
        support = votes * (votes > _PLAUSIBLE * weights[:, None]) * free * unsettled[:, None]
        if not support.any():
            codes[unsettled] = code_count + np.arange(unsettled.sum())
            break
        group, code = np.unravel_index(support.argmax(), support.shape)
        codes[group], free[code] = code, False
        follow(int(group), int(code))
    return codes


# The distinct single steps of linked batches: what the `match` trainer learns.


@dataclass(frozen=True)
class Transitions:
    """From code `previous[i]`, `rows[i]` most often led to code `following[i]`."""

    previous: np.ndarray
    rows: np.ndarray
    following: np.ndarray

    @classmethod
    def of(
        cls, linked: list[tuple[SimilarityBatch, np.ndarray]], inputs: EncoderInputs
    ) -> "Transitions":
        """Each batch comes with its groups' codes."""
        tables = []
        for batch, codes in linked:
            following = np.append(codes, UNJUDGED)[batch.groups]
            previous = batch.previous(following, START)
            table = np.column_stack([previous, inputs.batch_rows(batch), following])
            tables.append(table[(previous != UNJUDGED) & (following != UNJUDGED)].astype("f4"))
        table = np.concatenate(tables)
        if not len(table):
            raise WayfoldError(
                "No two steps in a row were judged, and the match trainer learns from such pairs. "
                "Judge more steps, or use `trainer='triplet'`."
            )
        _, first, counts = np.unique(row_keys(table), return_index=True, return_counts=True)
        commonest_first = table[first[np.argsort(-counts, kind="stable")]]
        _, first = np.unique(row_keys(commonest_first[:, :-1]), return_index=True)
        table = commonest_first[first]
        return cls(table[:, 0].astype(int), table[:, 1:-1], table[:, -1].astype(int))

    def __len__(self) -> int:
        return len(self.rows)


BATCH_SIZE = 256
MAX_UPDATES = 1_500
"""For each fit. One stops sooner once every transition is learned."""
UPDATES_PER_CHECK = 50
CHECKED_TRANSITIONS = 8_192
_SHARPNESS = 10.0
"""The lead in log odds of a code that is hit exactly, over the nearest other."""
_STRAIN = 0.1
_LEARNED = 0.05
"""The cross-entropy below which a transition counts as learned."""


class MatchTrainer(Trainer):
    _codes = np.zeros((0, 0), dtype=np.float32)
    """Row START is the zero state, and each other row is a task."""
    _sharpness = 1.0
    _batches: tuple[SimilarityBatch, ...] = ()
    _links: tuple[np.ndarray, ...] = ()
    """The codes of each batch's groups, for the batches of the last round."""

    def fit(self, batches: list[SimilarityBatch]) -> GatedCellMemory:
        earlier = dict(zip(map(id, self._batches), self._links, strict=True))
        links = {at: earlier[id(batch)] for at, batch in enumerate(batches) if id(batch) in earlier}
        self._batches = tuple(batches)
        if all((batch.groups[batch.starts] == UNJUDGED).all() for batch in batches):
            batches = [_with_opening_group(batch) for batch in batches]
        if not earlier:
            self._set_codes(np.zeros((1, self.settings.dimension), dtype=np.float32))
        new = sorted(
            {*range(len(batches))} - {*links}, key=lambda at: (-batches[at].group_count, at)
        )
        # With nothing new, the last batch stands in, so that training goes on.
        for at in (new := new or [len(batches) - 1]):
            known = len(self._codes)
            links[at] = self._link(batches[at])
            # The next batch can only be linked to a task whose switches have been learned.
            if len(self._codes) > known or at == new[-1]:
                self._train([(batches[at], codes) for at, codes in links.items()])
        # What later batches taught may show that an early link was wrong.
        self._links = tuple(self._link(batch) for batch in batches)
        is_changed = any(not np.array_equal(self._links[at], codes) for at, codes in links.items())
        if self._drop_unused_codes() or is_changed:
            self._train(list(zip(batches, self._links, strict=True)))
        return self._block()

    def _block(self) -> GatedCellMemory:
        return GatedCellMemory(self.cell.weights(), self._codes[START + 1 :], snaps=True)

    def _link(self, batch: SimilarityBatch) -> np.ndarray:
        rows, known = self.inputs.batch_rows(batch), len(self._codes)
        if known == 1:
            codes = known + np.arange(batch.group_count)
        else:
            running = np.full(len(rows), START)
            if (batch.groups == UNJUDGED).any():
                block = self._block()
                running += 1 + block.classify(block.run(self.inputs.encode, rows, batch.lengths))
            codes = link(batch, partial(self._probabilities, rows), known, running)
        self._set_codes(extend_codes(self._codes, codes.max(initial=0) + 1, self.rng))
        return codes

    def _drop_unused_codes(self) -> bool:
        known, used = len(self._codes), np.union1d([START], np.concatenate(self._links))
        self._links = tuple(np.searchsorted(used, codes) for codes in self._links)
        self._set_codes(self._codes[used])
        return len(used) < known

    def _set_codes(self, codes: np.ndarray) -> None:
        self._codes = codes
        self._sharpness = _SHARPNESS / pdist(codes[START + 1 :], "sqeuclidean").min(initial=1e3)

    def _train(self, linked: list[tuple[SimilarityBatch, np.ndarray]]) -> None:
        steps = Transitions.of(linked, self.inputs)
        switches = _switch_weights(steps)
        for start in range(0, MAX_UPDATES, UPDATES_PER_CHECK):
            checked = self.rng.permutation(len(steps))[:CHECKED_TRANSITIONS]
            with torch.no_grad():
                losses = self._losses(steps, checked)[0].numpy(force=True).astype(np.float64)
            if losses.max() < _LEARNED:
                return
            # Half uniformly, a quarter from the switches and a quarter from the worst fitted.
            quarter = UPDATES_PER_CHECK, BATCH_SIZE // 4
            draws = np.hstack(
                [
                    self.rng.integers(len(steps), size=(UPDATES_PER_CHECK, BATCH_SIZE // 2)),
                    self.rng.choice(len(steps), quarter, p=switches),
                    self.rng.choice(
                        checked, quarter, p=losses.clip(0, 2) / losses.clip(0, 2).sum()
                    ),
                ]
            )
            for update, chosen in enumerate(draws, start):
                entropies, misses = self._losses(steps, chosen)
                self.descend((entropies + 0.1 * misses).mean(), update / MAX_UPDATES)

    def _losses(self, steps: Transitions, chosen: np.ndarray) -> tuple[Tensor, Tensor]:
        """The cross-entropy over codes, and the squared distance to the right one.

        The strain adds to that distance, since a switch that saturates the wrong way never mends.
        """
        distances, strain = self._distances(steps.previous[chosen], steps.rows[chosen])
        right = torch.as_tensor(steps.following[chosen] - 1)
        entropies = cross_entropy(-self._sharpness * distances, right, reduction="none")
        return entropies, distances.gather(1, right[:, None])[:, 0] + _STRAIN * strain

    def _distances(self, previous: np.ndarray, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """Squared, from the cell's output to each task's code, (rows, tasks), and its strain."""
        before = torch.as_tensor(self._codes[previous])
        states, strain = self.cell.strained(self.features(rows), before)
        codes = torch.as_tensor(self._codes[START + 1 :])
        lengths = states.square().sum(1, keepdim=True) + codes.square().sum(1)
        return lengths - 2 * states @ codes.T, strain

    @torch.no_grad()
    def _probabilities(self, rows: np.ndarray, previous: np.ndarray, at: np.ndarray) -> np.ndarray:
        shares = (-self._sharpness * self._distances(previous, rows[at])[0]).softmax(dim=1)
        return np.pad(shares.numpy(force=True), ((0, 0), (1, 0)))


def _switch_weights(steps: Transitions) -> np.ndarray:
    """Probabilities that favour each kind of switch alike, however rare."""
    kinds = steps.previous * (steps.following.max() + 1) + steps.following
    _, kind, counts = np.unique(kinds, return_inverse=True, return_counts=True)
    weights = np.where(steps.previous != steps.following, 1 / counts[kind], 1e-12)
    return weights / weights.sum()


def _with_opening_group(batch: SimilarityBatch) -> SimilarityBatch:
    """Steps before an episode's first judged one get a group, which joins the rest to START."""
    judged = np.cumsum(batch.groups != UNJUDGED)
    opening = judged == np.repeat(judged[batch.starts], batch.lengths)
    return replace(batch, groups=np.where(opening, batch.group_count, batch.groups))
