"""What an expert's held-out batch says about an encoder, in figures and in plain words."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from scipy.ndimage import binary_opening

from ..automata.agreement import LEAST_SKILL, LEAST_STEADY, Agreement, agreement
from ..automata.clustering import may_hold_mistakes
from ..automata.consistency import history_conflicts, skips_in_runs, step_conflicts
from ..batches import UNJUDGED, NamedBatches, SimilarityBatch
from .encoder import Encoder

# Which experts an encoder's blocks already serve.

LEAST_PREDICTED = 0.999
"""Of a batch that cannot hold mistakes."""


def batches_to_learn(history: NamedBatches, kept: Encoder | None) -> NamedBatches:
    """The batches of the experts that tell tasks apart which `kept` does not."""
    telling = {name for name, batch in history if _tells_more(batch, kept)}
    return [(name, batch) for name, batch in history if name in telling]


def assign_remaining_experts(encoder: Encoder, history: NamedBatches) -> Encoder:
    """An expert that trained no block is named on the one that predicts it, if any does."""
    blocks = encoder.blocks[:]
    for name, batch in dict(history).items():
        if batch.group_count > 1 and encoder.block_of(name) is None:
            found = block_agreements(encoder, batch)
            at = int(np.argmax([one.purity + one.balanced for one in found]))
            if found[at].is_settled:
                blocks[at] = replace(blocks[at], experts=(*blocks[at].experts, name))
    return Encoder(encoder.inputs, blocks)


def _tells_more(batch: SimilarityBatch, kept: Encoder | None) -> bool:
    if kept is None or batch.group_count < 2:
        return kept is None and (batch.group_count > 1 or skips_in_runs(batch))
    found = batch_agreement(kept, batch)
    if found.is_settled and found.purity < LEAST_PREDICTED:
        return not may_hold_mistakes(batch, with_actions=kept.uses_actions)
    return not found.is_settled


LEAST_ACCURACY = 0.95
LEAST_BALANCED = 0.9
LEAST_AMONG_MISTAKES = 0.6
MORE_BATCHES = "ask its expert for another wayfold judge, with more `steps=`"

Verdict = Literal[
    "agrees", "merges tasks", "makes mistakes", "discounted", "unexplained", "untested"
]


@dataclass(frozen=True)
class ExpertEvaluation:
    name: str
    steps: int
    """Those that the expert judged."""
    groups: int
    history_conflicts: int
    step_conflicts: int
    verdict: Verdict = "untested"
    """That holds if the batch has under two groups, and then the figures below are None."""
    accuracy: float | None = None
    """For an expert that merges tasks or makes mistakes, several tasks may match one group."""
    balanced: float | None = None
    skill: float | None = None

    @classmethod
    def of(
        cls, name: str, encoder: Encoder, batch: SimilarityBatch, *, learned: bool = True
    ) -> "ExpertEvaluation":
        """Only an expert that the encoder was `learned` from can have been discounted."""
        untested = cls(
            name,
            int((batch.groups != UNJUDGED).sum()),
            batch.group_count,
            history_conflicts(batch, with_actions=encoder.uses_actions),
            step_conflicts(batch, with_actions=encoder.uses_actions),
        )
        if batch.group_count < 2:
            return untested
        block = encoder.block_of(name)
        own = encoder if block is None else encoder.single_block(block)
        found = batch_agreement(own, batch)
        may_err = may_hold_mistakes(batch, with_actions=encoder.uses_actions)
        if may_err and found.steady < LEAST_STEADY:
            found = replace(found, steady=batch_agreement(own, _without_strays(batch)).steady)
        verdict = _verdict(found, may_err=may_err, is_left_out=learned and block is None)
        accuracy = found.purity if verdict in ("merges tasks", "makes mistakes") else found.accuracy
        return replace(
            untested, verdict=verdict, accuracy=accuracy, balanced=found.balanced, skill=found.skill
        )

    @property
    def separated(self) -> bool:
        return self.verdict in ("agrees", "merges tasks", "makes mistakes")


def _without_strays(batch: SimilarityBatch) -> SimilarityBatch:
    """A partial expert's slips in tasks that it skips would pass for one long wrong stretch."""
    judged = batch.groups != UNJUDGED
    in_runs = binary_opening(judged, [True, True, True])
    is_by_runs = in_runs.sum() > judged.sum() / 2
    return replace(batch, groups=np.where(in_runs, batch.groups, UNJUDGED)) if is_by_runs else batch


def _verdict(found: Agreement, *, may_err: bool, is_left_out: bool) -> Verdict:
    if found.accuracy >= LEAST_ACCURACY and found.balanced >= LEAST_BALANCED:
        return "agrees"
    if is_left_out and found.skill < LEAST_SKILL:
        return "discounted"
    if found.steady < LEAST_STEADY:
        return "unexplained"
    if found.purity >= LEAST_ACCURACY and found.skill >= LEAST_BALANCED:
        return "merges tasks"
    return "makes mistakes" if may_err and found.purity >= LEAST_AMONG_MISTAKES else "unexplained"


def evaluation_warnings(
    findings: Sequence[ExpertEvaluation], trainer: str, stored: Container[str] = ()
) -> list[str]:
    """No setting makes the batches of the `stored` experts larger."""
    found = []
    for finding in findings:
        is_stored = finding.name in stored
        if finding.verdict == "untested":
            found.append(
                f"The held-out batch from {finding.name} has a single group or none, so it does "
                "not test the encoder. Check its judge, or "
                + (f"{MORE_BATCHES}." if is_stored else "raise learner.held_out_steps.")
            )
        elif finding.verdict == "discounted":
            found.append(
                f"{finding.name} was discounted: no task machine predicts its held-out batch "
                f"(skill {finding.skill:.0%}, where chance gives 0). Its judge may be random, or "
                "depend on something that is not observed."
            )
        elif finding.verdict == "unexplained":
            found.append(
                f"The encoder failed to separate the tasks of {finding.name}: it agrees on "
                f"{finding.accuracy:.1%} of held-out steps, and on {finding.balanced:.1%} with "
                f"every group weighing alike. {_remedy(finding, trainer, is_stored=is_stored)}"
            )
    return found


def _remedy(finding: ExpertEvaluation, trainer: str, *, is_stored: bool) -> str:
    if finding.history_conflicts:
        return (
            f"Equal histories got different groups in {finding.history_conflicts:,} of "
            f"{finding.steps:,} steps. The task depends on something unseen, or the judge is "
            "random. Add that to the observation, or, if it is the action, set "
            "learner.previous_action = true."
        )
    if finding.step_conflicts:
        return (
            "The next task does not follow from the task and the observation alone. Have the "
            "judge label everything that must be remembered, or try `trainer='triplet'`."
        )
    if trainer != "match":
        return "Try `trainer='match'`."
    if is_stored:
        return f"Try a larger learner.width, or {MORE_BATCHES}."
    return "Try a larger learner.batch_steps or learner.width."


def block_agreements(encoder: Encoder, batch: SimilarityBatch) -> list[Agreement]:
    return [
        agreement(encoder.single_block(at).batch_tasks(batch), batch.groups)
        for at in range(len(encoder.blocks))
    ]


def batch_agreement(encoder: Encoder, batch: SimilarityBatch) -> Agreement:
    """That of the block which suits the batch best."""
    return max(block_agreements(encoder, batch), key=lambda one: one.purity + one.balanced)
