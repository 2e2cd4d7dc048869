"""What each arm of the paper's figure 2 lets a policy see."""

from typing import Any, Literal, SupportsFloat

import gymnasium as gym
import numpy as np

from ..algorithms.encoder.codes import with_more_codes
from ..algorithms.encoder.encoder import Encoder
from ..algorithms.experts.expert import MAX_TASKS
from ..errors import WayfoldError
from .source import EnvSource
from .wrapper import TaskAwareObservation

ArmName = Literal["state", "embedding", "true_task", "recurrent"]
ARM_LABELS: dict[ArmName, str] = {
    "state": "State only",
    "embedding": "State and embedding",
    "true_task": "State and true task",
    "recurrent": "Recurrent, with past rewards",
}


class TrueTasks:
    """Numbers and codes for the values of `info["task"]`, in the order that they turn up.

    The codes have the embedding's size and form, so the two arms differ only in what they know.
    """

    def __init__(self, dimension: int) -> None:
        self.codes = np.zeros((1, dimension), dtype=np.float32)
        self._numbers: dict[Any, int] = {}
        self._rng = np.random.default_rng(0)

    def number(self, info: dict[str, Any]) -> int:
        if "task" not in info or len(self._numbers) > MAX_TASKS:
            raise WayfoldError(
                f'info["task"] must be there at every step, with at most {MAX_TASKS:,} values. '
                "Mend the environment, or leave it out to skip the true-task arm."
            )
        task = info["task"]
        key = (
            task
            if isinstance(task, int | float | np.generic | str | tuple | frozenset)
            else repr(task)
        )
        number = self._numbers.setdefault(key, len(self._numbers) + 1)
        self.codes = with_more_codes(self.codes, number + 1, self._rng)
        return number


class Arm(gym.Wrapper[np.ndarray, Any, np.ndarray, Any]):
    """The binned observation, then the arm's own extra in the embedding's place.

    `task` guides exploration and replay, so it tells no more than the arm sees. A `scored` arm
    only counts switches with it, and there it is the encoder's task.
    """

    def __init__(
        self,
        source: EnvSource,
        encoder: Encoder,
        name: ArmName,
        true_tasks: TrueTasks,
        scored: bool,
    ) -> None:
        self._aware = TaskAwareObservation(source.make(), encoder, binned=True)
        super().__init__(self._aware)
        self._name, self._true_tasks, self._scored = name, true_tasks, scored
        self._dimension = encoder.dimension
        self.task = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        row, info = self.env.reset(seed=seed, options=options)
        return self._show(row, 0.0, info), info

    def step(self, action: Any) -> tuple[np.ndarray, SupportsFloat, bool, bool, dict[str, Any]]:
        row, reward, terminated, truncated, info = self.env.step(action)
        return self._show(row, float(reward), info), reward, terminated, truncated, info

    def _show(self, row: np.ndarray, reward: float, info: dict[str, Any]) -> np.ndarray:
        extra = row[-self._dimension :]
        if self._name == "true_task":
            self.task = self._true_tasks.number(info)
            extra[:] = self._true_tasks.codes[self.task]
        elif self._name == "recurrent":
            extra[:] = np.sign(reward) * np.log1p(abs(reward))
        elif self._name == "state":
            extra[:] = 0
        if self._name == "embedding" or self._scored:
            self.task = self._aware.task
        return row


def reports_true_task(source: EnvSource) -> bool:
    with source.make() as env:
        return "task" in env.reset(seed=0)[1]
