"""The numba decorators that every kernel shares.

Compiled code is cached between runs. numba notices a change to a kernel's own file only, so after
editing a function that a kernel in another file calls, delete the `*.nbi` files.
"""

from typing import Any

from numba import njit
from numba.extending import register_jitable

kernel = njit(cache=True, error_model="numpy")
# Free to reorder its sums, and so to vectorise them.
fast = njit(cache=True, error_model="numpy", fastmath=True)

# For hot loops, which may not allocate: counting references to each array of a tuple at every
# call would cost more than the arithmetic.
_BARE: dict[str, Any] = {"error_model": "numpy", "_nrt": False}
bare = njit(cache=True, **_BARE)

# Compiled into the kernels that call them.
inlined = register_jitable(forceinline=True, **_BARE)
vectorised = register_jitable(fastmath=True, **_BARE)
