"""The grid of the paper's section 5.1."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from ..errors import WayfoldError
from .sensor import Sensor
from .task_grid import TaskGrid, unchanging_tasks

REFERENCE_TARGETS = ((1, 1), (3, 3), (1, 3), (3, 1), (2, 2))
MAX_STATES = 1_000_000


class Grid(TaskGrid):
    """Visit targets in turn. Task i is to reach `targets[i]`, and `successors[i]` follows it.

    `size` is one side, or the width and the height. By default the targets form a cycle.
    Reward: `dense` pays exp(-distance) to the target that was current before the move, and
        `sparse` pays 1 on reaching it.
    With `floats`, `jitter` or `distractors`, the observation is a `Sensor`'s Box.
    Everything else is as in `TaskGrid`.
    """

    def __init__(
        self,
        *,
        size: int | Sequence[int] = 5,
        targets: Sequence[Sequence[int]] = REFERENCE_TARGETS,
        successors: Sequence[int] | Mapping[int, int] | None = None,
        reward: Literal["dense", "sparse"] = "dense",
        slip: float = 0.0,
        floats: bool = False,
        jitter: float = 0.0,
        distractors: int = 0,
    ) -> None:
        width, height = np.broadcast_to(size, 2).tolist()
        tasks = range(len(targets))
        following = [successors[task] for task in tasks] if successors else [*tasks[1:], 0]
        if not 0 < len(targets) * width * height <= MAX_STATES:
            raise WayfoldError(f"Targets times cells must be between 1 and {MAX_STATES:,}.")
        if outside := [(x, y) for x, y in targets if not (0 <= x < width and 0 <= y < height)]:
            raise WayfoldError(
                f"The target {outside[0]} is outside the {width}x{height} grid. "
                "Pass `targets` that fit, counting cells from 0."
            )
        if len(successors or tasks) != len(tasks) or not set(following) <= set(tasks):
            raise WayfoldError(f"`successors` needs a task from 0 to {tasks[-1]} for each target.")
        if reward not in ("dense", "sparse"):
            raise WayfoldError(f"`reward` is 'dense' or 'sparse', not {reward!r}.")

        successor = unchanging_tasks(len(targets), width, height)
        successor[tasks, *np.transpose(targets)] = following
        x, y = np.indices((width, height))
        distance = np.array([np.hypot(x - to_x, y - to_y) for to_x, to_y in targets])
        pay = np.exp(-distance) if reward == "dense" else 1.0 * (distance == 0)
        sensor = Sensor(jitter, distractors) if floats or jitter or distractors else None
        super().__init__(successor=successor, pay=pay, slip=slip, sensor=sensor)


def reference_distance(observations: Sequence[Any]) -> float:
    """On the reference grid, from the last observation to the target that was current before it."""
    task = 0
    for cell in np.asarray(observations)[1:-1].tolist():
        task = (task + (tuple(cell) == REFERENCE_TARGETS[task])) % len(REFERENCE_TARGETS)
    return math.dist(observations[-1], REFERENCE_TARGETS[task])
