"""How the learner's loops are compiled.

Compiled code here cannot allocate: its caller passes every array. That spares it reference counting, which would cost
more than the arithmetic. The cache notices edits to a kernel's own file only, not to the routines that it calls.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from numba import njit

Function = TypeVar("Function", bound=Callable[..., object])
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


def kernel(function: Function) -> Function:
    """Compile on first call, and cache beside the source or, if that is read-only, in the user's cache folder."""
    return _cached(njit(function, nogil=True, **_OPTIONS))


def routine(function: Function) -> Function:
    """Like `kernel`, and quicker to compile, for a function that only compiled code may call."""
    return _cached(njit(function, no_cpython_wrapper=True, **_OPTIONS))


def _cached(compiled: Any) -> Any:
    with suppress(RuntimeError):  # No folder can be written, so every start compiles.
        compiled.enable_caching()
    return compiled
