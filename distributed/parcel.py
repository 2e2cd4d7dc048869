"""Sending the user's own objects to a worker, and their mistakes back."""

import io
import os
import socket
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, Generic, TypeVar

import ray
from gymnasium.envs.registration import EnvSpec, WrapperSpec
from ray import cloudpickle
from ray.exceptions import RayTaskError

from ..errors import WayfoldError, blaming
from .modules import offer, sources_of
from .versions import check_same, own_version

Contents = TypeVar("Contents")


class Parcel(Generic[Contents]):
    """Brings the sender's import path and own modules along. A Ray that was started earlier, from
    another folder or on another machine does not have them."""

    def __init__(self, contents: Contents) -> None:
        self._folders = [str(Path(folder).resolve()) for folder in sys.path]
        self._node, self._version = _this_node(), own_version()
        remedy = "Define it in a module and pass it by name, as module:name."
        with blaming("Sending an environment or expert to Ray", remedy), io.BytesIO() as file:
            (packer := _Packer(file)).dump(contents)
            self._pickled, self._sources = file.getvalue(), sources_of(packer.modules)

    def open(
        self, blaming: Callable[[str, str], AbstractContextManager[None]] = blaming
    ) -> Contents:
        if self._node == _this_node():
            sys.path += [folder for folder in self._folders if folder not in sys.path]
        else:
            check_same(self._version, own_version(), socket.gethostname())
        # Where this node's Ray was started. With a --working-dir, workers start elsewhere.
        home = os.path.realpath(f"/proc/{os.environ.get('RAY_RAYLET_PID', 'self')}/cwd")
        sys.path += [home] * (home not in sys.path)
        offer(self._sources)
        remedy = "Install what it imports on every node, and send its files with --working-dir."
        with blaming("Loading it on a Ray worker", remedy):
            return cloudpickle.loads(self._pickled)


class _Packer(cloudpickle.CloudPickler):
    """Notes the modules that unpickling, or making an environment, will import."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType):
            self.modules.add(value.__module__ or "")
        elif isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(value, EnvSpec | WrapperSpec) and isinstance(value.entry_point, str):
            self.modules.add(value.entry_point.partition(":")[0])
        return super().reducer_override(value)


def fetch(reference: Any) -> Any:
    """`ray.get`, with a WayfoldError raised as itself and not inside a remote traceback."""
    try:
        return ray.get(reference)
    except RayTaskError as error:
        if isinstance(error.cause, WayfoldError):
            raise type(error.cause)(str(error.cause)) from None
        raise


def _this_node() -> str:
    return ray.get_runtime_context().get_node_id()
