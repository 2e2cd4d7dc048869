"""The interface through which a long computation saves its progress, to resume after a crash."""

from collections.abc import Callable
from typing import Any, TypeVar

Value = TypeVar("Value")


class Checkpointer:
    """This base class saves nothing. A run's own is `storage.checkpoints.Checkpoints`."""

    def save(self, name: str, value: object) -> None:
        """Save arrays, generators and plain values, in lists, dicts, dataclasses, named tuples."""

    def load(self, name: str) -> Any:
        """The value that was last saved under this name, or None."""
        return None

    def load_or_compute(self, name: str, compute: Callable[[], Value]) -> Value:
        if (value := self.load(name)) is None:
            self.save(name, value := compute())
        return value


NO_CHECKPOINTER = Checkpointer()
