"""Finding the user's own modules, what they import, and hashes of their source."""

import ast
import hashlib
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path

_INSTALLED = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
_FRAMEWORKS = {"wayfold", "gymnasium", *sys.stdlib_module_names}


def search_current_folder() -> None:
    """Let users name modules that lie beside them, as `python -m` would."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def is_installed(path: Path) -> bool:
    return any(map(path.is_relative_to, _INSTALLED))


def imported_names(text: bytes, package: str) -> list[str]:
    """Every name that this source may import, also inside functions. Not all are modules."""
    return _parsed(text, package)[1]


@cache
def _parsed(text: bytes, package: str) -> tuple[str, list[str]]:
    """The hash of a module's syntax tree, and the names that it imports."""

    def names(node: ast.AST) -> Iterator[str]:
        match node:
            case ast.Import():
                yield from (alias.name for alias in node.names)
            case ast.ImportFrom() if node.level <= len(package and package.split(".")):
                yield (base := resolve_name("." * node.level + (node.module or ""), package))
                yield from (f"{base}.{alias.name}" for alias in node.names)
            case ast.Call(func=function, args=[ast.Constant(value=str(name)), *_]):
                if ast.unparse(function).endswith(("import_module", "__import__")):
                    yield name

    try:
        tree = ast.parse(text)
    except (SyntaxError, ValueError):  # It is compiled, or broken and not imported so far.
        return hashlib.sha256(text).hexdigest(), []
    imports = [name for node in ast.walk(tree) for name in names(node)]
    return hashlib.sha256(ast.dump(tree).encode()).hexdigest(), imports


def module_hashes(names: Iterable[str], packages: set[str]) -> dict[str, str]:
    """A hash for each of these modules and their imports. Installed ones must be in `packages`."""
    hashes: dict[str, str] = {}
    waiting, seen = [*names], {"", "__main__"}
    while waiting:
        if (name := waiting.pop()) in seen or (top := name.partition(".")[0]) in _FRAMEWORKS:
            continue
        seen.add(name)
        waiting.append(name.rpartition(".")[0])
        spec = _spec(name)
        if not (spec and spec.origin and hasattr(spec.loader, "get_data")):
            continue
        if top in packages or not is_installed(Path(spec.origin)):
            text = spec.loader.get_data(spec.origin)  # type: ignore[union-attr]
            hashes[name], imports = _parsed(text, spec.parent or "")
            waiting += imports
    return hashes


def _spec(name: str) -> ModuleSpec | None:
    """Where a module is, whether or not it has been imported. Nothing is imported to find out."""
    if name in sys.modules:
        return getattr(sys.modules[name], "__spec__", None)
    if not (parent := name.rpartition(".")[0]):
        return find_spec(name) if name.isidentifier() else None
    folders = (spec := _spec(parent)) and spec.submodule_search_locations
    # By its last part alone, since a folder without `__init__.py` would look for its parent.
    if not (folders and (found := PathFinder.find_spec(name.rpartition(".")[2], folders))):
        return None
    spec = ModuleSpec(name, found.loader, origin=found.origin)
    spec.submodule_search_locations = found.submodule_search_locations
    return spec
