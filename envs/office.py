"""Office World (Toro Icarte, Klassen, Valenzano and McIlraith, ICML 2018)."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..core.errors import WayfoldError
from .task_grid import Sensor, TaskGrid, open_floor, unchanging_tasks

WIDTH, HEIGHT, START = 12, 9, (2, 1)
OBJECTS = {
    (1, 1): "A",
    (1, 7): "B",
    (10, 7): "C",
    (10, 1): "D",
    (7, 4): "mail",
    (3, 6): "coffee",
    (8, 2): "coffee",
    (4, 4): "office",
    **dict.fromkeys([(4, 1), (7, 1), (4, 7), (7, 7), (1, 4), (10, 4)], "plant"),
}
TASKS: Mapping[int, Sequence[Mapping[str, int]]] = {
    1: [{"coffee": 1}, {"office": 2}],
    2: [{"mail": 1}, {"office": 2}],
    3: [{"coffee": 1, "mail": 2}, {"mail": 3}, {"coffee": 3}, {"office": 4}],
    4: [{"A": 1}, {"B": 2}, {"C": 3}, {"D": 4}],
}
"""For each task and stage, the stage that each object leads to. One past the last is the end."""


class Office(TaskGrid):
    """Twelve rooms of 3x3 cells, joined by doors. Every episode starts at (2, 1).

    `task` is 1 (coffee, then the office), 2 (mail, then the office), 3 (both in either order, then
    the office) or 4 (A, B, C and D in order). With 0 there is none, and the experts bring theirs.
    Actions: 0 up, 1 right, 2 down, 3 left.
    Reward: 1 for finishing the task.
    Ending: on a plant, or on finishing.
    Everything else is as in `TaskGrid`, and `jitter` and `distractors` as in `Sensor`.
    """

    def __init__(
        self, *, task: int = 0, slip: float = 0.0, jitter: float = 0.0, distractors: int = 0
    ) -> None:
        if task not in (0, *TASKS):
            raise WayfoldError(f"Office World's `task` is 0 to 4, not {task!r}.")
        stages = TASKS.get(task, [])
        finish = len(stages)
        successor = unchanging_tasks(finish + 1, WIDTH, HEIGHT)
        rewards, is_plant = np.zeros(successor.shape), np.zeros(successor.shape, dtype=bool)
        for cell, name in OBJECTS.items():
            is_plant[:, *cell] = name == "plant"
            for stage, transitions in enumerate(stages):
                successor[stage, *cell] = transitions.get(name, stage)
                rewards[stage, *cell] = transitions.get(name) == finish
        super().__init__(
            successor=successor,
            rewards=rewards,
            slip=slip,
            terminal=is_plant | (rewards > 0),
            floor=_rooms(),
            start=START,
            sensor=Sensor(jitter, distractors) if jitter or distractors else None,
        )
        if not task:
            self.example_experts = [f"wayfold.envs.experts:office{number}" for number in TASKS]


def office_reward(task: int, observations: Sequence[Any]) -> float:
    """Return 1 if the last observation finishes the task. Plants are left to the environment."""
    stages, stage = TASKS[task], 0
    for x, y in np.asarray(observations)[1:].tolist():
        if stage == len(stages):
            return 0.0
        stage = stages[stage].get(OBJECTS.get((x, y), ""), stage)
    return float(stage == len(stages))


def _rooms() -> np.ndarray:
    """Return a table like `open_floor`'s for four moves, with walls and doors between rooms."""
    floor = open_floor(WIDTH, HEIGHT)[:4]
    x, y = np.indices((WIDTH, HEIGHT))
    to_x, to_y = floor[..., 0], floor[..., 1]
    upper = np.minimum(y, to_y) == 5
    door = np.where(to_y == y, np.isin(y, (1, 7)), np.isin(x, (1, 10)) | upper & np.isin(x, (4, 7)))
    passable = door | (x // 3 == to_x // 3) & (y // 3 == to_y // 3)
    return np.where(passable[..., None], floor, np.stack([x, y], axis=-1))
