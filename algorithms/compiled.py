"""The numba decorators that every kernel shares.

Compiled code is cached between runs. numba notices a change to a kernel's own file only, so after
editing a function that a kernel in another file calls, delete the `*.nbi` files.
"""

from numba import njit
from numba.extending import register_jitable

kernel = njit(cache=True, error_model="numpy")

# For hot loops, which may not allocate: counting references to each array of a tuple at every
# call would cost more than the arithmetic.
bare = njit(cache=True, error_model="numpy", _nrt=False)

# Compiled into the kernels that call them.
inlined = register_jitable(error_model="numpy", _nrt=False, forceinline=True)
vectorised = register_jitable(error_model="numpy", _nrt=False, fastmath=True)
