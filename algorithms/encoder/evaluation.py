"""Testing an encoder against experts' batches: scores, a verdict for each expert, and advice."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.ndimage import binary_opening

from ..automata import consistency
from ..automata.agreement import MIN_SKILL, MIN_WORST_GROUP_PURITY, Agreement, agreement
from ..batches import UNJUDGED, NamedBatches, SimilarityBatch
from .encoder import Encoder

MIN_ACCURACY = 0.95
MIN_BALANCED = 0.9
MIN_PURITY_WITH_MISTAKES = 0.6
MIN_PURITY_TO_REUSE = 0.999
"""A reused encoder must reach this on a batch that cannot hold mistakes."""
_ASK_FOR_MORE = "ask its expert for another wayfold judge, with more `steps=`"

Verdict = Literal[
    "agrees",
    "merges tasks",
    "makes mistakes",
    "gives a belief",
    "discounted",
    "unexplained",
    "untested",
]


def batch_agreement(encoder: Encoder, batch: SimilarityBatch) -> Agreement:
    """Return the agreement of the block that suits the batch best."""
    return _best_block(encoder, batch)[1]


def batches_to_learn(batches: NamedBatches, reused: Encoder | None) -> NamedBatches:
    """Return all batches of the experts that distinguish tasks which `reused` does not."""
    experts = {name for name, batch in batches if _shows_new_tasks(batch, reused)}
    return [(name, batch) for name, batch in batches if name in experts]


def assign_remaining_experts(encoder: Encoder, batches: NamedBatches) -> Encoder:
    """Add each expert that trained no block to the block that explains it, if one does."""
    blocks = encoder.blocks[:]
    for name, batch in dict(batches).items():
        if batch.group_count > 1 and encoder.block_of(name) is None:
            index, scores = _best_block(encoder, batch)
            if scores.is_explained:
                blocks[index] = replace(blocks[index], experts=(*blocks[index].experts, name))
    return Encoder(encoder.inputs, blocks)


@dataclass(frozen=True)
class ExpertEvaluation:
    """What one expert's held-out batch says about an encoder. The fields are result keys."""

    name: str
    steps: int
    """The number of steps that the expert judged."""
    groups: int
    history_conflicts: int
    step_conflicts: int
    verdict: Verdict = "untested"
    """It is "untested" if the batch has under two groups, and then the scores below are None."""
    accuracy: float | None = None
    """For an expert that merges tasks or makes mistakes, this is the purity."""
    balanced: float | None = None
    skill: float | None = None

    @classmethod
    def of(
        cls, name: str, encoder: Encoder, batch: SimilarityBatch, *, learned: bool = True
    ) -> "ExpertEvaluation":
        """Test `encoder`. Only an expert that it was `learned` from can have been discounted."""
        steps, uses_actions = int((batch.groups != UNJUDGED).sum()), encoder.uses_actions
        history_conflicts = consistency.history_conflicts(batch, with_actions=uses_actions)
        step_conflicts = consistency.step_conflicts(batch, with_actions=uses_actions)
        untested = cls(name, steps, batch.group_count, history_conflicts, step_conflicts)
        if batch.group_count < 2:
            return untested
        block = encoder.block_of(name)
        tested = encoder if block is None else encoder.single_block(block)
        scores = batch_agreement(tested, batch)
        may_err = consistency.may_hold_mistakes(batch, with_actions=uses_actions)
        if may_err and scores.worst_group_purity < MIN_WORST_GROUP_PURITY:
            cleaned = batch_agreement(tested, _without_isolated_steps(batch))
            scores = replace(scores, worst_group_purity=cleaned.worst_group_purity)
        verdict = _verdict(scores, may_err=may_err, is_left_out=learned and block is None)
        is_belief = history_conflicts and not all(each.is_task_machine for each in tested.blocks)
        verdict = "gives a belief" if verdict == "unexplained" and is_belief else verdict
        is_imperfect = verdict in ("merges tasks", "makes mistakes")
        accuracy = scores.purity if is_imperfect else scores.accuracy
        tested_scores = replace(untested, balanced=scores.balanced, skill=scores.skill)
        return replace(tested_scores, verdict=verdict, accuracy=accuracy)

    @property
    def headline(self) -> float:
        """The accuracy with every task weighing alike, unless the groups are not the true tasks."""
        is_exact = self.verdict in ("agrees", "unexplained")
        return (self.balanced if is_exact else self.accuracy) or 0

    @property
    def separated(self) -> bool:
        """Whether the encoder distinguishes every task that this expert does."""
        return self.verdict in ("agrees", "merges tasks", "makes mistakes")


def evaluation_warnings(
    evaluations: Sequence[ExpertEvaluation],
    trainer: str,
    stored: Container[str] = (),
    observers: Container[str] = (),
) -> list[str]:
    """Return a warning, with its remedy, for each expert whose test did not pass.

    `stored` names the experts that are folders of batches, which no option makes larger.
    `observers` names those that find their tasks in observed rewards, and so have no judge.
    """
    warnings = []
    for expert in evaluations:
        is_stored, has_judge = expert.name in stored, expert.name not in observers
        if expert.verdict == "untested":
            warnings.append(
                f"The held-out batch from {expert.name} has a single group or none, so it does "
                "not test the encoder. "
                + ("Check its judge, or " if has_judge else "To test it, ")
                + (f"{_ASK_FOR_MORE}." if is_stored else "raise learner.held_out_steps.")
            )
        elif expert.verdict == "discounted":
            warnings.append(
                f"{expert.name} was discounted: no task machine predicts its held-out batch "
                f"(skill {expert.skill:.0%}, where chance gives 0). Its judge may be random, or "
                "depend on something that is not observed."
            )
        elif expert.verdict == "unexplained":
            remedy = _remedy(expert, trainer, is_stored=is_stored, has_judge=has_judge)
            warnings.append(
                f"The encoder failed to separate the tasks of {expert.name}: it agrees on "
                f"{expert.accuracy:.1%} of held-out steps, and on {expert.balanced:.1%} with "
                f"every group weighing alike. {remedy}"
            )
    return warnings


def _best_block(encoder: Encoder, batch: SimilarityBatch) -> tuple[int, Agreement]:
    """Return the index and the agreement of the block that suits the batch best."""
    blocks = map(encoder.single_block, range(len(encoder.blocks)))
    scores = [agreement(block.batch_tasks(batch), batch.groups) for block in blocks]
    return max(enumerate(scores), key=lambda pair: pair[1].purity + pair[1].balanced)


def _shows_new_tasks(batch: SimilarityBatch, reused: Encoder | None) -> bool:
    if reused is None:
        return batch.group_count > 1 or consistency.skips_in_runs(batch)
    if batch.group_count < 2:
        return False
    scores = batch_agreement(reused, batch)
    if scores.is_explained and scores.purity < MIN_PURITY_TO_REUSE:
        return not consistency.may_hold_mistakes(batch, with_actions=reused.uses_actions)
    return not scores.is_explained


def _without_isolated_steps(batch: SimilarityBatch) -> SimilarityBatch:
    """Mark judged runs of under three steps as unjudged, if most judged steps are in longer ones.

    An expert that skips some tasks may label a few of their steps by mistake. With the unjudged
    steps left out, those would look like one long run of errors.
    """
    judged = batch.groups != UNJUDGED
    in_runs = binary_opening(judged, [True, True, True])
    cleaned = replace(batch, groups=np.where(in_runs, batch.groups, UNJUDGED))
    return cleaned if in_runs.sum() > judged.sum() / 2 else batch


def _verdict(scores: Agreement, *, may_err: bool, is_left_out: bool) -> Verdict:
    if scores.accuracy >= MIN_ACCURACY and scores.balanced >= MIN_BALANCED:
        return "agrees"
    if is_left_out and scores.skill < MIN_SKILL:
        return "discounted"
    if scores.worst_group_purity < MIN_WORST_GROUP_PURITY:
        return "unexplained"
    if scores.purity >= MIN_ACCURACY and scores.skill >= MIN_BALANCED:
        return "merges tasks"
    if may_err and scores.purity >= MIN_PURITY_WITH_MISTAKES:
        return "makes mistakes"
    return "unexplained"


def _remedy(expert: ExpertEvaluation, trainer: str, *, is_stored: bool, has_judge: bool) -> str:
    if not has_judge and (expert.history_conflicts or expert.step_conflicts):
        return (
            "These tasks were found from the rewards, and the encoder could not follow them from "
            "the observations. Add what the reward depends on to the observation, or name an "
            "expert that knows the tasks."
        )
    if expert.history_conflicts:
        return (
            f"Equal histories got different groups in {expert.history_conflicts:,} of "
            f"{expert.steps:,} steps. The task depends on something unseen, or the judge is "
            "random. Add that to the observation, or, if it is the action, set "
            "learner.previous_action = true."
        )
    if expert.step_conflicts:
        return (
            "The next task does not follow from the task and the observation alone. Have the "
            "judge label everything that must be remembered, or try `trainer='triplet'`."
        )
    if trainer != "match":
        return "Try `trainer='match'`."
    if is_stored:
        return f"Try a larger learner.width, or {_ASK_FOR_MORE}."
    return "Try a larger learner.batch_steps or learner.width."
