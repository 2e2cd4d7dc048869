"""Where a long computation leaves its progress, so that it can go on after a crash."""

from collections.abc import Callable
from typing import Any, TypeVar

Value = TypeVar("Value")


class Checkpointer:
    """This one forgets everything. A job's is `storage.checkpoints.Checkpoints`."""

    def keep(self, name: str, value: object) -> None:
        """Arrays, generators and plain values, in lists, dicts, dataclasses and named tuples."""

    def recall(self, name: str) -> Any:
        """What was last kept under this name, or None."""
        return None

    def once(self, name: str, compute: Callable[[], Value]) -> Value:
        if (value := self.recall(name)) is None:
            self.keep(name, value := compute())
        return value


NO_CHECKPOINTER = Checkpointer()
