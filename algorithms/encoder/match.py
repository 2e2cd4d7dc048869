"""`match`, the default trainer: give each task a fixed code, then learn single steps between codes.

Every batch numbers its groups differently. So each round first *matches* the groups of the new
batches to codes, using the cell's own predictions. Training is then supervised, with no gradient
through time: from one code and an input, the cell must output the next code.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from scipy.spatial.distance import pdist
from torch import Tensor
from torch.nn.functional import cross_entropy

from ...core.errors import WayfoldError
from ..automata.task_machine import START
from ..batches import UNJUDGED, SimilarityBatch
from ..spaces import row_keys
from .codes import extend_codes
from .gated_cell import GatedCellMemory
from .inputs import EncoderInputs
from .trainer import Trainer

BATCH_SIZE = 256
MAX_UPDATES = 1_500
"""The limit for one call of `_train`, which stops sooner once every transition is learned."""
UPDATES_PER_CHECK = 50
CHECKED_TRANSITIONS = 8_192
_LOGIT_MARGIN = 10.0
"""The lead in log odds of a code that is hit exactly, over the nearest other code."""
_PENALTY_WEIGHT, _SATURATION_WEIGHT = 0.1, 0.1
_STAYING_MARGIN = 4.0
"""In log odds. Where the edge of a target must be guessed, a late switch is made up for at the next
step, while an early one leaves the encoder wrong for a whole cycle of tasks."""
_SPARSITY_WEIGHT, _SMALL_NORM = 0.01, 0.1
"""Of a penalty that drops the real columns which no switch needs, as they could only fit noise."""
_LEARNED_LOSS = 0.05
"""The cross-entropy below which a transition counts as learned."""
_MIN_MATCH_PROBABILITY = 0.02
"""A group whose mean probability is below this for every free code is taken for a new task."""

MatchedBatches = list[tuple[SimilarityBatch, np.ndarray]]
"""Batches, each with the index of the code of each of its groups."""


class MatchTrainer(Trainer):
    """Keeps the tasks' codes from round to round, and fits the cell to the steps between them."""

    _codes = np.zeros((0, 0), dtype=np.float32)
    """(1 + tasks, dimension). Row START is the zero state, before the first observation."""
    _logit_scale = 1.0
    _batches: tuple[SimilarityBatch, ...] = ()
    _matches: tuple[np.ndarray, ...] = ()
    """The last round's batches, and for each the code of each of its groups."""

    def fit(self, batches: list[SimilarityBatch]) -> GatedCellMemory:
        earlier = dict(zip(map(id, self._batches), self._matches, strict=True))
        matches = {i: earlier[id(batch)] for i, batch in enumerate(batches) if id(batch) in earlier}
        self._batches = tuple(batches)
        if all((batch.groups[batch.starts] == UNJUDGED).all() for batch in batches):
            batches = [_with_opening_group(batch) for batch in batches]
        if not earlier:
            self._set_codes(np.zeros((1, self.options.dimension), dtype=np.float32))

        # Most groups first. With nothing new, the last batch stands in, so that training goes on.
        new = [i for i in range(len(batches)) if i not in matches] or [len(batches) - 1]
        new.sort(key=lambda i: -batches[i].group_count)
        for index in new:
            known = len(self._codes)
            matches[index] = self._match(batches[index])
            # The next batch can only be matched to a task whose switches have been learned.
            if len(self._codes) > known or index == new[-1]:
                self._train([(batches[i], codes) for i, codes in matches.items()])

        # What later batches taught may show that an early match was wrong.
        self._matches = tuple(self._match(batch) for batch in batches)
        changed = any(not np.array_equal(self._matches[i], codes) for i, codes in matches.items())
        if self._drop_unused_codes() or changed:
            self._train(list(zip(batches, self._matches, strict=True)))
        return self._block()

    def _block(self) -> GatedCellMemory:
        return GatedCellMemory(self.cell.weights(), self._codes[START + 1 :], snaps=True)

    def _match(self, batch: SimilarityBatch) -> np.ndarray:
        """Return the code of each group, (groups,), and make a new code for each new task."""
        rows, known = self.inputs.batch_rows(batch), len(self._codes)
        if known == 1:
            codes = known + np.arange(batch.group_count)
        else:
            predicted = np.full(len(rows), START)
            if (batch.groups == UNJUDGED).any():
                block = self._block()
                predicted += 1 + block.classify(block.run(self.inputs.encode, rows, batch.lengths))
            codes = match_groups(batch, partial(self._probabilities, rows), known, predicted)
        self._set_codes(extend_codes(self._codes, codes.max(initial=0) + 1, self.rng))
        return codes

    def _drop_unused_codes(self) -> bool:
        """Remove the codes that no group matches, and return whether there were any."""
        known, used = len(self._codes), np.union1d([START], np.concatenate(self._matches))
        self._matches = tuple(np.searchsorted(used, codes) for codes in self._matches)
        self._set_codes(self._codes[used])
        return len(used) < known

    def _set_codes(self, codes: np.ndarray) -> None:
        closest = pdist(codes[START + 1 :], "sqeuclidean").min(initial=1e3)
        self._codes, self._logit_scale = codes, _LOGIT_MARGIN / closest

    def _train(self, matched: MatchedBatches) -> None:
        """Fit the cell to the batches' distinct transitions, until all of them are learned."""
        steps = CodeTransitions.of(matched, self.inputs)
        switch_probabilities = steps.switch_probabilities()
        # If the steps are real numbers that seldom repeat, the cell must generalise between them.
        binned = torch.as_tensor(self.inputs.observation.binned_columns())
        must_generalise = len(binned) > 0 and steps.are_mostly_distinct
        margin = _STAYING_MARGIN if must_generalise else 0.0
        for first_update in range(0, MAX_UPDATES, UPDATES_PER_CHECK):
            checked = self.rng.permutation(len(steps))[:CHECKED_TRANSITIONS]
            with torch.no_grad():
                cross_entropies, _ = self._losses(steps, checked, margin)
            losses = cross_entropies.numpy(force=True).astype(np.float64)
            if losses.max() < _LEARNED_LOSS:
                return
            # Half of a minibatch is uniform, a quarter is switches and a quarter the worst fitted.
            quarter, losses = (UPDATES_PER_CHECK, BATCH_SIZE // 4), losses.clip(0, 2)
            uniform = self.rng.integers(len(steps), size=(UPDATES_PER_CHECK, BATCH_SIZE // 2))
            switches = self.rng.choice(len(steps), quarter, p=switch_probabilities)
            hardest = self.rng.choice(checked, quarter, p=losses / losses.sum())
            for update, chosen in enumerate(np.hstack([uniform, switches, hardest]), first_update):
                cross_entropies, penalties = self._losses(steps, chosen, margin)
                loss = (cross_entropies + _PENALTY_WEIGHT * penalties).mean()
                if must_generalise:
                    loss = loss + self._sparsity_penalty(binned)
                self.gradient_step(loss, update / MAX_UPDATES)

    def _sparsity_penalty(self, binned: Tensor) -> Tensor:
        """Return a group lasso on the first weights, whose logarithm spares the large ones."""
        squares = self.cell.features.weight[:, : binned.shape[1]].square().sum(dim=0)
        return _SPARSITY_WEIGHT * ((binned @ squares + 1e-8).sqrt() / _SMALL_NORM).log1p().sum()

    def _losses(
        self, steps: "CodeTransitions", chosen: np.ndarray, margin: float
    ) -> tuple[Tensor, Tensor]:
        """Return the cross-entropy over codes, and a penalty, for each chosen transition.

        The penalty is the squared distance to the right code, plus the cell's saturation: a switch
        that saturates in the wrong direction gets no gradient, and would never be corrected.
        Staying in the same code starts `margin` behind.
        """
        distances, saturation = self._distances(steps.previous[chosen], steps.rows[chosen])
        right = torch.as_tensor(steps.following[chosen] - 1)
        stays = torch.as_tensor(steps.previous[chosen, None] == np.arange(1, len(self._codes)))
        logits = -self._logit_scale * distances - margin * stays
        cross_entropies = cross_entropy(logits, right, reduction="none")
        errors = distances.gather(1, right[:, None])[:, 0]
        return cross_entropies, errors + _SATURATION_WEIGHT * saturation

    def _distances(self, previous: np.ndarray, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        """Step the cell. Return squared distances to the codes, (n, tasks), and its saturation."""
        before = torch.as_tensor(self._codes[previous])
        states, saturation = self.cell.forward_with_saturation(self.features(rows), before)
        codes = torch.as_tensor(self._codes[START + 1 :])
        squared_norms = states.square().sum(1, keepdim=True) + codes.square().sum(1)
        return squared_norms - 2 * states @ codes.T, saturation

    @torch.no_grad()
    def _probabilities(self, rows: np.ndarray, codes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Return the next code's probabilities, (n, 1 + tasks), after `codes` at these `steps`."""
        logits = -self._logit_scale * self._distances(codes, rows[steps])[0]
        return np.pad(logits.softmax(dim=1).numpy(force=True), ((0, 0), (1, 0)))


def match_groups(
    batch: SimilarityBatch,
    predict: Callable[[np.ndarray, np.ndarray], np.ndarray],
    code_count: int,
    predicted: np.ndarray,
) -> np.ndarray:
    """Return each group's code, (groups,). New tasks get the codes from `code_count` on.

    `predict` maps previous codes, (n,), and steps, (n,), to the next code's probabilities. Each
    switch out of a matched group votes for the code of the group that it enters. Matching spreads
    from START, and takes the best supported pair first. A switch out of unjudged steps starts from
    `predicted`, the encoder's own code at each step. That worsens with each gap, so it counts less.
    """
    groups, group_count, entering = batch.groups, batch.group_count, batch.switches
    before_reset = group_count  # A group number that is not in use.
    previous = batch.previous(groups, before_reset)
    votes, total_weights = np.zeros((group_count, code_count)), np.zeros(group_count)

    def vote(steps: np.ndarray, codes: np.ndarray, weights: np.ndarray) -> None:
        np.add.at(total_weights, groups[steps], weights)
        np.add.at(votes, groups[steps], predict(codes, steps) * weights[:, None])

    def vote_from(group: int, code: int) -> None:
        steps = np.flatnonzero(entering & (previous == group))
        if code < code_count:
            vote(steps, np.full(len(steps), code), np.ones(len(steps)))

    after_gap = entering & (previous == UNJUDGED)
    gaps = np.cumsum(after_gap)
    gaps -= np.repeat(gaps[batch.starts], batch.lengths)
    guesses = batch.previous(predicted, START)[after_gap]
    vote(np.flatnonzero(after_gap), guesses, 0.1 / gaps[after_gap] ** 2)
    vote_from(before_reset, START)

    codes = np.full(group_count, -1)
    free = np.arange(code_count) != START
    while (unmatched := codes < 0).any():
        is_plausible = votes > _MIN_MATCH_PROBABILITY * total_weights[:, None]
        support = votes * is_plausible * free * unmatched[:, None]
        if not support.any():
            codes[unmatched] = code_count + np.arange(unmatched.sum())
            break
        group, code = np.unravel_index(support.argmax(), support.shape)
        codes[group], free[code] = code, False
        vote_from(int(group), int(code))
    return codes


@dataclass(frozen=True)
class CodeTransitions:
    """The training set: from code `previous[i]`, input `rows[i]` mostly led to `following[i]`."""

    previous: np.ndarray
    rows: np.ndarray
    following: np.ndarray
    are_mostly_distinct: bool
    """Whether the distinct transitions number over half of the batches' steps."""

    @classmethod
    def of(cls, matched: MatchedBatches, inputs: EncoderInputs) -> "CodeTransitions":
        """Collect each distinct pair of a code and an input, with its commonest next code."""
        tables = []
        for batch, codes in matched:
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
        are_distinct = 2 * len(table) > sum(len(batch.groups) for batch, _ in matched)
        return cls(table[:, 0].astype(int), table[:, 1:-1], table[:, -1].astype(int), are_distinct)

    def __len__(self) -> int:
        return len(self.rows)

    def switch_probabilities(self) -> np.ndarray:
        """Return sampling probabilities under which each kind of switch is equally likely."""
        kinds = self.previous * (self.following.max() + 1) + self.following
        _, kind, counts = np.unique(kinds, return_inverse=True, return_counts=True)
        weights = np.where(self.previous != self.following, 1 / counts[kind], 1e-12)
        return weights / weights.sum()


def _with_opening_group(batch: SimilarityBatch) -> SimilarityBatch:
    """Give a group to the steps before an episode's first judged one, to link the rest to START."""
    judged = np.cumsum(batch.groups != UNJUDGED)
    opening = judged == np.repeat(judged[batch.starts], batch.lengths)
    return replace(batch, groups=np.where(opening, batch.group_count, batch.groups))
