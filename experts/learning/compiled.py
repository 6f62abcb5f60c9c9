"""How the learner's loops are compiled."""

from collections.abc import Callable
from typing import TypeVar

from numba import njit

Function = TypeVar("Function", bound=Callable[..., object])


def kernel(function: Function) -> Function:
    """Compile on first call, and cache beside the source or, if that is read-only, in the user's cache folder.

    A kernel cannot allocate: its caller passes every array. That spares it reference counting, which would cost more
    than the arithmetic. The cache notices edits to a kernel's own file only, not to kernels that it calls.
    """
    compiled = njit(function, error_model="numpy", nogil=True, no_cfunc_wrapper=True, _nrt=False)
    try:
        compiled.enable_caching()
    except RuntimeError:  # No folder can be written, so every start compiles.
        return compiled
    return compiled
