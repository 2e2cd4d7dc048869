"""Sending the user's own objects to a worker, and their mistakes back."""

import sys
from pathlib import Path
from typing import Any, Generic, TypeVar

import ray
from ray import cloudpickle
from ray.exceptions import RayTaskError

from ..errors import WayfoldError, blaming

Contents = TypeVar("Contents")


class Parcel(Generic[Contents]):
    """Opens only once the sender's import path is in place. A Ray that was started earlier, or
    from another folder, does not have it."""

    def __init__(self, contents: Contents) -> None:
        self._folders = [str(Path(folder).resolve()) for folder in sys.path]
        remedy = "Define it in a module and pass it by name, as module:name."
        with blaming("Sending an environment or expert to Ray", remedy):
            self._pickled = cloudpickle.dumps(contents)

    def open(self) -> Contents:
        sys.path += [folder for folder in self._folders if folder not in sys.path]
        with blaming("Loading it on a Ray worker", "Install its module on every node."):
            return cloudpickle.loads(self._pickled)


def fetch(reference: Any) -> Any:
    """`ray.get`, with a WayfoldError raised as itself and not inside a remote traceback."""
    try:
        return ray.get(reference)
    except RayTaskError as error:
        if isinstance(error.cause, WayfoldError):
            raise WayfoldError(str(error.cause)) from None
        raise
