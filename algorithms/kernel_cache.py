"""The cache on disk of the kernels' compiled code.

numba compiles helpers and constants into a kernel, but its own cache watches only the kernel's
file. Here the name of a cache file is a hash of everything that was compiled into the kernel. So
a change to any of that compiles the kernel again, and no other edit does.
"""

import dis
import hashlib
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import EnumType
from functools import cache, cached_property
from pathlib import Path
from pickle import UnpicklingError
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache, IndexDataCacheFile, NullCache
from numba.extending import is_jitted

# The versions of Python, numba and NumPy stand for the code in these packages.
_LIBRARIES = {"numba", "numpy", *sys.stdlib_module_names}


class KernelCache(NullCache):
    """Does no work until the kernel is first called. A cache that fails only costs time."""

    def __init__(self, function: FunctionType) -> None:
        self._function = function
        self._name = f"{function.__module__}.{function.__name__}-{sys.implementation.cache_tag}"

    def load_overload(self, signature: Any, context: Any) -> Any:
        with suppress(OSError, EOFError, UnpicklingError):
            return self._cache_for(signature).load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):
            files = self._cache_for(signature)
            files.flush()  # The index may be what was unreadable.
            files.save_overload(signature, compiled)
            for file in Path(files.cache_path).glob(f"{self._name}-*.nb[ic]"):
                if not file.name.startswith(self._current_name):
                    file.unlink()

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Keep other processes from loading or saving this kernel during the block."""
        with ExitStack() as stack:
            with suppress(OSError, ImportError):
                import fcntl  # Windows has none, and can still load a run.

                path = Path(self._new_cache().cache_path, f"{self._name}.lock")
                fcntl.flock(stack.enter_context(path.open("a")), fcntl.LOCK_EX)
            yield

    def is_empty_and_writable(self) -> bool:
        try:
            return not any(Path(self._new_cache().cache_path).glob(f"{self._current_name}-*.nbc"))
        except OSError:
            return False

    @cached_property
    def _current_name(self) -> str:
        return f"{self._name}-{_hash((numba.__version__, np.__version__, self._function))}"

    def _new_cache(self) -> Any:
        try:
            return FunctionCache(self._function)
        except RuntimeError as error:
            # The temporary folder is no substitute: other users could leave code there to be run.
            raise PermissionError("None of numba's cache folders is writable.") from error

    def _cache_for(self, signature: Any) -> Any:
        files = self._new_cache()
        name = f"{self._current_name}-{_hash(tuple(signature))}"
        files._cache_file = IndexDataCacheFile(files.cache_path, name, source_stamp=None)
        return files


def _hash(value: object) -> str:
    return hashlib.sha256(repr(_describe(value, {})).encode()).hexdigest()[:16]


def _describe(value: Any, seen: dict[Any, int]) -> object:
    """What numba would compile in for `value`, in a form whose repr is the same in any process."""
    value = value.py_func if is_jitted(value) else value
    if callable(value) and hasattr(value, "__name__") and not _is_own(value):
        return getattr(value, "__module__", None), value.__name__
    parts: tuple[object, ...]
    match value:
        case FunctionType():
            if value in seen:
                return seen[value]
            seen[value] = len(seen)
            options = getattr(value, "numba_options", None)
            # A cached kernel imports the modules of its helpers, so moving one is a change too.
            parts = value.__module__, options, value.__code__, value.__defaults__
            parts += _values_read(value)
        case CodeType():
            names = value.co_names, value.co_varnames, value.co_argcount
            parts = value.co_code, value.co_exceptiontable, names, value.co_consts
        case EnumType():
            parts = tuple(value)
        case type():
            keys = "__module__", "_fields", "_field_defaults"
            parts = value.__name__, *map(vars(value).get, keys)
        case ModuleType():
            parts = (value.__name__,)
        case numba.types.BaseTuple() if members := getattr(value, "types", ()):
            # numba would take a named tuple whose fields have changed places for the same type.
            parts = str(value), getattr(value, "fields", None), *members
        case tuple():
            parts = type(value), *value
        case frozenset():
            parts = tuple(sorted(value, key=repr))
        case np.ndarray():
            parts = value.dtype, value.shape, value.tobytes()
        case _:
            return repr(value)
    return [_describe(part, seen) for part in parts]


def _is_own(value: object) -> bool:
    is_python = isinstance(value, FunctionType | type)
    return is_python and value.__module__.partition(".")[0] not in _LIBRARIES


@cache
def _values_read(function: FunctionType) -> tuple[object, ...]:
    """The globals, attributes of modules and enclosing variables that a function reads."""

    def read_by(code: CodeType) -> Iterator[object]:
        value = None
        for step in dis.get_instructions(code):
            if step.opname == "LOAD_GLOBAL":
                yield (value := function.__globals__.get(step.argval))
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and isinstance(value, ModuleType):
                yield (value := getattr(value, step.argval, None))
            elif isinstance(step.argval, CodeType):
                yield from read_by(step.argval)
            elif step.opname != "EXTENDED_ARG":
                value = None

    return *read_by(function.__code__), *(cell.cell_contents for cell in function.__closure__ or ())
