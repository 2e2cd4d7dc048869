"""The numba decorators that every compiled function shares.

A *kernel* is compiled when Python first calls it, and is then cached on disk. A *helper* is
compiled only as a part of the kernels that call it. numba would optimise each helper and make
machine code for it, and then do both again in the kernel, so the classes here leave out the first
time. They extend parts of numba that are not public, which is why its version has a ceiling.
"""

from collections.abc import Callable
from typing import Any

from numba import types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.registry import CPUDispatcher

from .kernel_cache import KernelCache

# Each is set, since numba would otherwise take it from whichever function was the first to call.
_DEFAULTS = {"_nrt": True, "fastmath": False, "forceinline": False, "error_model": "numpy"}
# No C code calls these functions, and the entry point for that takes long to compile.
_DEFAULTS |= {"nopython": True, "no_cfunc_wrapper": True}


class Kernel(CPUDispatcher):
    """A function that Python calls compiled. To another kernel it is a helper."""

    def __init__(self, function: Any, options: dict[str, Any]) -> None:
        super().__init__(function, {}, options | {"nogil": True})
        self._cache, self._helper = KernelCache(function), _Helper(function, options)

    @property
    def _numba_type_(self) -> Any:
        return self._helper._numba_type_

    def compile(self, signature: Any) -> Any:
        with self._cache.lock():  # If another process is compiling this kernel, wait for its code.
            return super().compile(signature)

    def awaits_compiling(self) -> bool:
        """Whether the cache lacks this kernel, and could take it from any process."""
        return self._cache.is_empty_and_writable()


class _Helper(CPUDispatcher):
    """A function that is compiled into the kernels that call it. Python calls it uncompiled."""

    def __init__(self, function: Any, options: dict[str, Any]) -> None:
        super().__init__(function, {}, options | {"no_cpython_wrapper": True}, _HelperCompiler)

    def __call__(self, *arguments: Any) -> Any:
        return self.py_func(*arguments)

    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        """Pass integers as int64. numba would compile again for each width and each constant."""
        widened = [
            types.int64 if isinstance(kind, types.Integer) and kind != types.uint64 else kind
            for kind in arguments
        ]
        return super().get_call_template(widened, keywords)


class _HelperCompiler(Compiler):
    """numba's compiler, up to the LLVM code that it links into a kernel."""

    def __init__(self, typing: Any, target: Any, _library: None, *others: Any) -> None:
        super().__init__(typing, target, _HelperLibrary(target.codegen(), "helper"), *others)
        # numba files the code under its entry point, which has to be some distinct built-in method.
        self.state.targetctx = self.state.targetctx.subtarget(get_executable=lambda *_: [].append)


class _HelperLibrary(JITCodeLibrary):
    """LLVM code that is neither optimised as a whole nor turned into machine code."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def _decorator(kind: type[Kernel | _Helper], **options: bool) -> Callable[[Any], Any]:
    def decorate(function: Any) -> Any:
        function.numba_options = options  # for the hash that names a kernel's cache files
        return kind(function, _DEFAULTS | options)

    return decorate


kernel = _decorator(Kernel)
# Free to reorder its sums, and so to vectorise them.
fast = _decorator(Kernel, fastmath=True)
# For hot loops, which may not allocate: counting references to each array of a tuple at every
# call would cost more than the arithmetic.
bare = _decorator(Kernel, _nrt=False)

inlined = _decorator(_Helper, _nrt=False, forceinline=True)
vectorised = _decorator(_Helper, _nrt=False, fastmath=True)
