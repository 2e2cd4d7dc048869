"""The user's own modules as source text, for nodes that have no copy of them."""

import sys
from collections.abc import Iterable
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_loader
from pathlib import Path
from typing import Any, NamedTuple

from ..envs.fingerprint import imported_names, is_installed


class Source(NamedTuple):
    path: str
    text: bytes
    is_package: bool


def sources_of(names: Iterable[str]) -> dict[str, Source]:
    """Those of these modules that are the user's own, with the user's own that they import.

    Only what this process has imported counts, so an expert's private module never does.
    """
    found: dict[str, Source] = {}
    waiting = [*names]
    while waiting:
        if (name := waiting.pop()) not in found and (source := _own_source(name)):
            found[name], parent = source, name.rpartition(".")[0]
            waiting += [parent, *imported_names(source.text, name if source.is_package else parent)]
    return found


def offer(sources: dict[str, Source]) -> None:
    """Make them importable in this process, after whatever the node has itself."""
    _OFFERED.sources.update(sources)
    if sources and _OFFERED not in sys.meta_path:
        sys.meta_path.append(_OFFERED)


class _Offered(MetaPathFinder, SourceLoader):  # type: ignore[misc]  # typeshed's bases disagree
    def __init__(self) -> None:
        self.sources: dict[str, Source] = {}

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        return spec_from_loader(name, self) if name in self.sources else None

    def get_filename(self, name: str) -> str:
        return self.sources[name].path

    def get_data(self, path: str) -> bytes:
        return next(source.text for source in self.sources.values() if source.path == path)


_OFFERED = _Offered()


def _own_source(name: str) -> Source | None:
    module = sys.modules.get(name)
    if module is None or name.partition(".")[0] in ("wayfold", "__main__"):
        return None
    folders = [*getattr(module, "__path__", [])]
    # A folder without an `__init__.py` is a package too.
    path = Path(getattr(module, "__file__", None) or Path(*folders[:1], "__init__.py"))
    is_own = path.is_absolute() and not is_installed(path)
    if not (is_own and path.suffix == ".py" and (folders or path.exists())):
        return None
    return Source(str(path), path.read_bytes() if path.exists() else b"", bool(folders))
