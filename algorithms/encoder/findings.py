"""What an expert's held-out batch says about an encoder, in figures and in plain words."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..experts.batch import UNJUDGED, SimilarityBatch
from ..experts.consistency import history_conflicts, step_conflicts
from .agreement import batch_agreement
from .encoder import Encoder

LEAST_ACCURACY = 0.95
LEAST_BALANCED = 0.9


@dataclass(frozen=True)
class Finding:
    name: str
    steps: int
    """Those that the expert judged."""
    groups: int
    accuracy: float | None
    balanced: float | None
    """Both are None if the batch has under two groups, and so tests nothing."""
    history_conflicts: int
    step_conflicts: int

    @classmethod
    def of(cls, name: str, encoder: Encoder, batch: SimilarityBatch) -> "Finding":
        found = batch_agreement(encoder, batch) if batch.group_count > 1 else None
        return cls(
            name,
            int((batch.groups != UNJUDGED).sum()),
            batch.group_count,
            found.accuracy if found else None,
            found.balanced if found else None,
            history_conflicts(batch, with_actions=encoder.uses_actions),
            step_conflicts(batch, with_actions=encoder.uses_actions),
        )

    @property
    def separated(self) -> bool:
        return (self.accuracy or 0) >= LEAST_ACCURACY and (self.balanced or 0) >= LEAST_BALANCED


def warnings(findings: Sequence[Finding], trainer: str) -> list[str]:
    found = []
    for finding in findings:
        if finding.accuracy is None:
            found.append(
                f"The held-out batch from {finding.name} has a single group or none, so it does "
                "not test the encoder. Check its judge, or raise learner.held_out_steps."
            )
        elif not finding.separated:
            found.append(
                f"The encoder failed to separate the tasks of {finding.name}: it agrees on "
                f"{finding.accuracy:.1%} of held-out steps, and on {finding.balanced:.1%} with "
                f"every group weighing alike. {_remedy(finding, findings, trainer)}".rstrip()
            )
        if finding.history_conflicts:
            found.append(
                f"Equal histories got different groups from {finding.name}, in "
                f"{finding.history_conflicts:,} of {finding.steps:,} steps. The task depends on "
                "something unseen, or the judge is random. Add that to the observation, or, if "
                "it is the action, set learner.previous_action = true."
            )
    return found


def _remedy(finding: Finding, findings: Sequence[Finding], trainer: str) -> str:
    if finding.history_conflicts:
        return ""
    if finding.step_conflicts:
        return (
            "The next task does not follow from the task and the observation alone. Have the "
            "judge label everything that must be remembered, or try --trainer triplet."
        )
    if len({other.groups for other in findings}) > 1:
        return "The experts show different numbers of groups. Check that they judge the same tasks."
    if trainer != "match":
        return "Try --trainer match."
    return "Try a larger learner.batch_steps or learner.width."
