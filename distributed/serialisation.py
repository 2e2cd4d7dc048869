"""Sending the user's own objects to a Ray worker, and bringing their errors back.

An object travels with the source text of the user's modules that it needs, for nodes that have no
copy of them.
"""

import io
import os
import socket
import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_loader
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, Generic, NamedTuple, TypeVar

import ray
from gymnasium.envs.registration import EnvSpec, WrapperSpec
from ray import cloudpickle
from ray.exceptions import RayTaskError

from ..core.errors import WayfoldError, blaming
from ..core.user_modules import imported_names, is_installed
from .versions import check_same, own_version


class ModuleSource(NamedTuple):
    path: str
    text: bytes
    is_package: bool


def sources_of(names: Iterable[str]) -> dict[str, ModuleSource]:
    """The sources of the user's own modules among `names`, and of those that they import.

    Only what this process has imported counts, so an expert's private module never does.
    """
    found: dict[str, ModuleSource] = {}
    waiting = [*names]
    while waiting:
        if (name := waiting.pop()) not in found and (source := _own_source(name)):
            found[name], parent = source, name.rpartition(".")[0]
            waiting += [parent, *imported_names(source.text, name if source.is_package else parent)]
    return found


def make_importable(sources: dict[str, ModuleSource]) -> None:
    """Let this process import these modules, unless the node has its own copy."""
    _IMPORTER.sources.update(sources)
    if sources and _IMPORTER not in sys.meta_path:
        sys.meta_path.append(_IMPORTER)


class _SourceImporter(MetaPathFinder, SourceLoader):  # type: ignore[misc]
    def __init__(self) -> None:
        self.sources: dict[str, ModuleSource] = {}

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        return spec_from_loader(name, self) if name in self.sources else None

    def get_filename(self, name: str) -> str:
        return self.sources[name].path

    def get_data(self, path: str) -> bytes:
        return next(source.text for source in self.sources.values() if source.path == path)


_IMPORTER = _SourceImporter()


def _own_source(name: str) -> ModuleSource | None:
    module = sys.modules.get(name)
    if module is None or name.partition(".")[0] in ("wayfold", "__main__"):
        return None
    folders = [*getattr(module, "__path__", [])]
    # A folder without an `__init__.py` is a package too.
    path = Path(getattr(module, "__file__", None) or Path(*folders[:1], "__init__.py"))
    is_own = path.is_absolute() and not is_installed(path)
    if not (is_own and path.suffix == ".py" and (folders or path.exists())):
        return None
    return ModuleSource(str(path), path.read_bytes() if path.exists() else b"", bool(folders))


Contents = TypeVar("Contents")


class PickledWithModules(Generic[Contents]):
    """A pickled object with the sender's import path and own modules.

    A Ray that was started earlier, from another folder or on another machine does not have those.
    """

    def __init__(self, contents: Contents) -> None:
        self._folders = [str(Path(folder).resolve()) for folder in sys.path]
        self._node, self._version = _this_node(), own_version()
        remedy = "Define it in a module and pass it by name, as module:name."
        with blaming("Sending an environment or expert to Ray", remedy), io.BytesIO() as file:
            (pickler := _ModuleNotingPickler(file)).dump(contents)
            self._pickled, self._sources = file.getvalue(), sources_of(pickler.modules)

    def open(
        self, blaming: Callable[[str, str], AbstractContextManager[None]] = blaming
    ) -> Contents:
        if self._node == _this_node():
            sys.path += [folder for folder in self._folders if folder not in sys.path]
        else:
            check_same(self._version, own_version(), socket.gethostname())
        # Where this node's Ray was started. A job's workers may start elsewhere.
        home = os.path.realpath(f"/proc/{os.environ.get('RAY_RAYLET_PID', 'self')}/cwd")
        sys.path += [home] * (home not in sys.path)
        make_importable(self._sources)
        remedy = "Install its imports on each node, or put them in the job's working directory."
        with blaming("Loading it on a Ray worker", remedy):
            return cloudpickle.loads(self._pickled)


class _ModuleNotingPickler(cloudpickle.CloudPickler):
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
