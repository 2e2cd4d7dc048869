"""Three grid environments: the reference grid, and two with sparse rewards and branching tasks."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from ..core.errors import WayfoldError
from .task_grid import Sensor, TaskGrid, unchanging_tasks

REFERENCE_TARGETS = ((1, 1), (3, 3), (1, 3), (3, 1), (2, 2))
MAX_STATES = 1_000_000


class ReferenceGrid(TaskGrid):
    """The grid of the paper's section 5.1, on which the agent visits targets in turn.

    Task i is to reach `targets[i]`, and task `successors[i]` follows it.
    `size` is one side, or the width and the height. By default the targets form a cycle.
    Reward: `dense` gives exp(-distance) to the target that was current before the move, and
        `sparse` gives 1 on reaching it.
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
        rewards = np.exp(-distance) if reward == "dense" else 1.0 * (distance == 0)
        sensor = Sensor(jitter, distractors) if floats or jitter or distractors else None
        super().__init__(successor=successor, rewards=rewards, slip=slip, sensor=sensor)


def reference_distance(observations: Sequence[Any]) -> float:
    """Return the distance from the last observation to the target that was current before it.

    `observations` are those of one episode on the default `ReferenceGrid`, from the reset on.
    """
    task = 0
    for cell in np.asarray(observations)[1:-1].tolist():
        task = (task + (tuple(cell) == REFERENCE_TARGETS[task])) % len(REFERENCE_TARGETS)
    return math.dist(observations[-1], REFERENCE_TARGETS[task])


class Workshop(TaskGrid):
    """On a 6x6 floor, an idle worker takes on one of two jobs by entering its first station.

    Reward: 1 for the short job's round of 4 steps, and 5 for the long job's round of 16,
        which is more per step, so a short-sighted learner picks the wrong one.
    """

    def __init__(self) -> None:
        jobs = {1.0: [(0, 0), (0, 2)], 5.0: [(4, 0), (5, 3), (3, 5), (2, 2)]}
        successor = unchanging_tasks(5, 6, 6)
        rewards = np.zeros(successor.shape)
        stages = iter(range(1, len(successor)))
        for job_reward, (*stations, last) in jobs.items():
            task = 0
            for station in stations:
                successor[task, *station] = task = next(stages)
            successor[task, *last], rewards[task, *last] = 0, job_reward
        super().__init__(successor=successor, rewards=rewards)


class Courier(TaskGrid):
    """On a slippery 7x7 grid, fetch three parcels in any order and bring them to the depot.

    The task is the set of parcels carried, as bits. Stepping into the pond loses them all.
    Reward: 1 for each full delivery, after which new parcels wait.
    """

    def __init__(self, *, slip: float = 0.1) -> None:
        parcels, depot, pond = [(1, 5), (5, 6), (6, 2)], (1, 1), (3, 3)
        successor = unchanging_tasks(2 ** len(parcels), 7, 7)
        rewards = np.zeros(successor.shape)
        for bit, parcel in enumerate(parcels):
            successor[:, *parcel] |= 1 << bit
        successor[:, *pond] = 0
        successor[-1, *depot], rewards[-1, *depot] = 0, 1
        super().__init__(successor=successor, rewards=rewards, slip=slip)
