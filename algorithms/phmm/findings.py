"""All that a fit measured, for its result and its report."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .diagnostics import Convergence
from .forecasts import Scores
from .patterns import Patterns


@dataclass(frozen=True)
class Findings:
    patterns: Patterns
    scores: dict[str, Scores]  # by model, the PHMM first. Empty if nothing was held out.
    scored: int  # visits
    traces: NDArray[np.float64]  # (chains, sweeps, quantities)
    warm_up: int  # sweeps
    diagnostics: dict[str, Convergence]
