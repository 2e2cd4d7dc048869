"""The numba decorators that every kernel shares. Compiled code is cached between runs."""

from numba import njit

# NumPy's error model has no exception paths, which lets numba drop reference counting in loops.
kernel = njit(cache=True, error_model="numpy")
inlined = njit(cache=True, error_model="numpy", inline="always")
