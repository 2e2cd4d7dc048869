"""The sparse reference grid as a camera would show it, so that no frame repeats."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from .grid import REFERENCE_TARGETS, ReferenceGrid

SIDE, DISTRACTOR_SIDE = 48, 7
FLOOR, TARGET, AGENT, DISTRACTOR = (40, 40, 48), (60, 110, 70), (230, 60, 50), (70, 120, 240)


class PixelGrid(gym.Env[np.ndarray, int]):
    """`ReferenceGrid` with a sparse reward, whose observation is a 48x48 RGB image.

    Every pixel has normal noise with a standard deviation of `noise`, out of 255. A square drifts
    across the floor and means nothing. The other arguments are those of `ReferenceGrid`.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012

    def __init__(self, *, noise: float = 12, render_mode: str | None = None, **grid: Any) -> None:
        self._grid, self._noise = ReferenceGrid(**{"reward": "sparse", **grid}), noise
        self.observation_space = spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)
        self.action_space, self.render_mode = self._grid.action_space, render_mode
        self.optimal_return = self._grid.optimal_return
        self._cell_side = SIDE // int(np.max(grid.get("size", 5)))
        self._floor = np.full((SIDE, SIDE, 3), FLOOR, np.float32)
        for target in grid.get("targets", REFERENCE_TARGETS):
            self._paint_cell(self._floor, target, TARGET, margin=0)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        cell, info = self._grid.reset(seed=int(self.np_random.integers(2**31)))
        self._distractor = self.np_random.uniform(0, SIDE - DISTRACTOR_SIDE, 2)
        return self._draw(cell), info

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        cell, *rest = self._grid.step(action)
        moved = self._distractor + self.np_random.normal(0, 4, 2)
        self._distractor = moved.clip(0, SIDE - DISTRACTOR_SIDE)
        return self._draw(cell), *rest  # type: ignore[return-value]

    def render(self) -> Any:
        return self._frame

    def _draw(self, cell: np.ndarray) -> np.ndarray:
        image, (top, left) = self._floor.copy(), self._distractor.astype(int)
        image[top : top + DISTRACTOR_SIDE, left : left + DISTRACTOR_SIDE] = DISTRACTOR
        self._paint_cell(image, cell, AGENT, margin=1)
        image += self._noise * self.np_random.standard_normal(image.shape, np.float32)
        self._frame = image.clip(0, 255).astype(np.uint8)
        return self._frame

    def _paint_cell(self, image: np.ndarray, cell: Any, colour: Any, margin: int) -> None:
        left, bottom = np.multiply(cell, self._cell_side) + margin
        side = self._cell_side - 2 * margin
        image[::-1][bottom : bottom + side, left : left + side] = colour
