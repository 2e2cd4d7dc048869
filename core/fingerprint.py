"""A hash of the user's code behind an environment or an expert, to tell when it has changed.

A module counts by its syntax tree, so comments and layout do not matter, and brings in the user's
modules that it imports. A script or a notebook also holds the call that is being repeated, so there
only the functions, classes and values that are in use count.
"""

import dis
import hashlib
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from .user_modules import is_installed, module_hashes

_PLAIN = type(None), int, float, complex, str, bytes, range, np.generic, PurePath
_MAX_DEPTH = 50
"""A long chain of linked objects must not exhaust the stack."""

_first_seen: dict[int, tuple[object, list[Any]]] = {}
"""What each mutable value held when this process first met it, by its id.

Later changes to it are state, such as a cache or a count of calls, and not a change of code.
"""


def fingerprint(value: object, modules: Iterable[str] = ()) -> str:
    """A hash of a function or object and of the named `modules`, which may be installed ones.

    It is a slow hash, as for a password, so that guesses at private code are costly to check.
    """
    describer = _Describer()
    described = describer.describe(value)
    packages = {name.partition(".")[0] for name in modules}
    sources = module_hashes({*modules, *describer.modules}, packages)
    text = repr([described, sorted(sources.items())]).encode()
    return hashlib.scrypt(text, salt=b"wayfold", n=2**14, r=8, p=1, dklen=16).hex()


class _Describer:
    """Describes a value identically in every process, and notes the modules that it comes from."""

    def __init__(self) -> None:
        self.modules: set[str] = set()
        self._visited: dict[int, object] = {}
        self._depth = 0

    def describe(self, value: Any) -> Any:
        if isinstance(value, _PLAIN):
            return repr(value)
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            return value.__name__
        if isinstance(value, tuple):
            return [*map(self.describe, value)]
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, self.describe(value.co_consts)
        if isinstance(value, frozenset):
            return sorted(map(repr, map(self.describe, value)))
        if id(value) in self._visited or self._depth == _MAX_DEPTH:
            return None
        self._visited[id(value)] = value
        self._depth += 1
        described = [*map(self.describe, self._parts(value))]
        self._depth -= 1
        return described

    def _parts(self, value: Any) -> Iterable[Any]:
        match value:
            case FunctionType():
                return self._function_parts(value)
            case type() if self._is_from_script(value.__module__):
                return [value.__bases__, *_first_contents(value)]
            case type():
                return [_name_of(value)]
            case partial():
                return [value.func, value.args, *sorted(value.keywords.items())]
            case MethodType():
                return [value.__func__, value.__self__]
            case staticmethod() | classmethod():
                return [value.__func__]
            case property():
                return [value.fget]
        return [type(value), *_first_contents(value)]

    def _function_parts(self, function: FunctionType) -> Iterator[Any]:
        steps = [*_instructions(function.__code__)]
        # What the function itself assigns is its state.
        state = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_DEREF")}
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with suppress(ValueError):  # The variable has no value yet.
                yield None if name in state else cell.cell_contents
        yield function.__defaults__, *(function.__kwdefaults__ or {}).items()
        if not self._is_from_script(function.__globals__.get("__name__", "")):
            yield _name_of(function)
            return
        yield function.__code__
        self.modules.update(step.argval for step in steps if step.opname == "IMPORT_NAME")
        used = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"} - state
        yield from (function.__globals__.get(name) for name in sorted(used))

    def _is_from_script(self, module: str) -> bool:
        self.modules.add(module)
        return module == "__main__" or module not in sys.modules


def _name_of(value: type | FunctionType) -> str:
    """wayfold's own names are left out, so that an upgrade does not pass for the user's change."""
    return "" if f"{value.__module__}".startswith("wayfold.") else value.__qualname__


def _first_contents(value: Any) -> list[Any]:
    if id(value) not in _first_seen:
        _first_seen[id(value)] = value, _contents(value)
    return _first_seen[id(value)][1]


def _contents(value: Any) -> list[Any]:
    if isinstance(value, type):
        added = "__", "_abc_"  # Python and pickling add members with such names.
        members = vars(value).items()
        return [
            (name, member)
            for name, member in members
            if callable(member) or not name.startswith(added)
        ]
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return [value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    if isinstance(value, dict):
        return [*value.items()]
    if isinstance(value, list | set):
        return [frozenset(value)] if isinstance(value, set) else [*value]
    # A library's object, such as a logger or a generator, holds state that differs between runs.
    package = type(value).__module__.partition(".")[0]
    path = getattr(sys.modules.get(package), "__file__", None)
    is_library = package in sys.stdlib_module_names or (path and is_installed(Path(path)))
    if is_library and package not in ("__main__", "wayfold", "gymnasium"):
        return [getattr(value, "__wrapped__", None)]
    return [*getattr(value, "__dict__", {}).items()]


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        yield from _instructions(inner) if isinstance(inner, CodeType) else ()
