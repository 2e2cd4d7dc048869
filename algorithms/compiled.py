"""The numba decorators that every kernel shares. Compiled code is cached between runs."""

from numba import njit

kernel = njit(cache=True, error_model="numpy")

# For hot loops, which may not allocate: counting references to each array of a tuple at every
# call would cost more than the arithmetic.
bare = njit(cache=True, error_model="numpy", _nrt=False)
inlined = njit(cache=True, error_model="numpy", _nrt=False, forceinline=True)
vectorised = njit(cache=True, error_model="numpy", _nrt=False, fastmath=True)
