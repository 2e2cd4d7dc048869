"""An expert's private reward function, with its answers checked."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from ...errors import WayfoldError, blame_expert, public_type

MAX_CALLS = 100_000


class Claim(NamedTuple):
    """An episode so far, whose actions from number `first` on are still to be paid for."""

    observations: list[Any]
    actions: list[Any]
    first: int


@dataclass(frozen=True)
class Reward:
    function: Callable[..., float]
    takes_actions: bool
    max_calls: int
    """For working out the tasks. Paying a policy is not counted."""

    def __call__(self, observations: Sequence[Any], actions: Sequence[Any]) -> float:
        """For the last of the observations. There is one action fewer."""
        given = [list(observations), list(actions)] if self.takes_actions else [list(observations)]
        try:
            paid = self.function(*given)
        except (Exception, SystemExit) as error:
            remedy = (
                "It must accept any sequence of observations, also one that no episode could "
                "hold. Mend it, or use Expert.from_task."
            )
            raise blame_expert("Its reward function", error, remedy) from error
        paid = paid[()] if isinstance(paid, np.ndarray) else paid
        # The value is private, so the message names only its kind.
        if not isinstance(paid, Real | np.bool_) or not math.isfinite(paid):
            kind = "NaN or infinity" if isinstance(paid, Real) else f"a {public_type(paid)}"
            raise WayfoldError(
                f"Its reward function returned {kind}. Return one finite number, for the last "
                "of the observations."
            )
        return float(paid)

    def pay(self, claim: Claim) -> np.ndarray:
        ends = range(claim.first + 1, len(claim.observations))
        return np.array([self(claim.observations[: end + 1], claim.actions[:end]) for end in ends])


def asks_for_actions(function: Callable[..., float]) -> bool:
    """Whether a second argument is required, or is called `actions`."""
    try:
        _, second, *_ = inspect.signature(function).parameters.values()
    except ValueError:
        return False
    by_position = second.kind in (second.POSITIONAL_ONLY, second.POSITIONAL_OR_KEYWORD)
    return by_position and (second.default is second.empty or second.name == "actions")
