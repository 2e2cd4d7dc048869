"""Whether the chains agree, judged on quantities that do not depend on the states' numbers."""

from typing import NamedTuple

import numpy as np
from arviz_stats.base import array_stats
from numpy.typing import NDArray

from .sampler import TRACED

AGREEING = 1.1  # R-hat
FEWEST_SWEEPS = 8


class Convergence(NamedTuple):
    """None where the quantity never moves, or there are too few sweeps to tell."""

    r_hat: float | None
    ess: float | None


def diagnose(traces: NDArray) -> dict[str, Convergence]:
    """From (chains, sweeps after warm-up, quantities)."""
    return {name: _convergence(traces[..., at]) for at, name in enumerate(TRACED)}


def disagreeing(diagnostics: dict[str, Convergence]) -> list[str]:
    return [name for name, found in diagnostics.items() if (found.r_hat or 1) > AGREEING]


def _convergence(values: NDArray) -> Convergence:
    if values.shape[1] < FEWEST_SWEEPS or np.ptp(values) == 0:
        return Convergence(None, None)
    if len(values) == 1:  # its halves can still disagree
        half = values.shape[1] // 2
        values = values[0, -2 * half :].reshape(2, half)
    with np.errstate(all="ignore"):
        r_hat, ess = array_stats.rhat(values), array_stats.ess(values)
        if np.isnan(r_hat):  # the tails' version is undefined for a quantity with two values
            r_hat = array_stats.rhat(values, method="z_scale")
    # Chains stuck at different values have an infinite R-hat, which JSON cannot hold.
    return Convergence(float(np.fmin(r_hat, 99)), float(ess) if np.isfinite(ess) else None)
