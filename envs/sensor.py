"""How an agent sees its position: exactly, or through noise and among meaningless readings."""

from dataclasses import dataclass

import numpy as np
from gymnasium import spaces

from ..errors import WayfoldError


@dataclass(frozen=True)
class Sensor:
    """Gives a float32 Box: x and y, then the distractors."""

    jitter: float = 0.0
    """The standard deviation of the normal noise on each coordinate."""
    distractors: int = 0
    """How many standard normal readings follow the position."""

    def __post_init__(self) -> None:
        if self.jitter < 0 or self.distractors < 0:
            raise WayfoldError("`jitter` and `distractors` cannot be negative.")

    def space(self, right: float, top: float) -> spaces.Box:
        low, high = np.full((2, 2 + self.distractors), [[-np.inf], [np.inf]], dtype=np.float32)
        if not self.jitter:
            low[:2], high[:2] = 0, (right, top)
        return spaces.Box(low, high)

    def read(self, position: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        seen = position + rng.normal(0, self.jitter, 2) if self.jitter else position
        return np.concatenate([seen, rng.normal(size=self.distractors)], dtype=np.float32)
