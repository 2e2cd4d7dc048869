"""Choosing among the audited cell sizes and features."""

from collections.abc import Sequence
from dataclasses import dataclass

from .attacks import Errors

LEAST_SHARE = 0.6  # of the attacker's error from the cells alone
LEAST_LEAD = 0.05  # in next-cell accuracy, over the cells alone


@dataclass(frozen=True)
class Option:
    cell: float | None
    """The side in metres, or None for zones."""
    features: str
    errors: Errors
    error_share: float
    top1: float
    lead: float

    @property
    def leaks(self) -> bool:
        return self.error_share < LEAST_SHARE


def recommend(options: Sequence[Option], asked: float | None) -> Option:
    """Features must earn their place without leaking. The size that was asked for comes first."""
    worthwhile = [it for it in options if not it.leaks and it.lead >= LEAST_LEAD]
    # Exact features are never advised: an attack that fails on them here may succeed elsewhere.
    rounded = [it for it in worthwhile if it.features != "paper"]
    bare = [it for it in options if it.features == "none"]
    return max(rounded or bare, key=lambda it: (it.cell == asked, it.errors.regressor_mean))
