"""How the learner's loops are compiled.

Compiled code here cannot allocate: its caller passes every array. That spares it reference counting, which would cost
more than the arithmetic.
"""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from numba import njit
from xxhash import xxh3_64_hexdigest

Function = TypeVar("Function", bound=Callable[..., object])
_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
_SOURCES = xxh3_64_hexdigest(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.rglob("*.py")))))
"""numba notices changes to a kernel's own file only, not to the routines and types that it uses, and an upgrade leaves
its cache in place. So each cached name holds this digest of all the learner's source."""


def kernel(function: Function) -> Function:
    """Compile on first call, and cache beside the source or, if that is read-only, in the user's cache folder."""
    function.__qualname__ += f"_{_SOURCES}"
    compiled = njit(function, nogil=True, **_OPTIONS)
    with suppress(RuntimeError):  # No folder can be written, so every start compiles.
        compiled.enable_caching()
    return compiled


def routine(function: Function) -> Function:
    """For a function that only compiled code may call. It becomes part of its callers, which spares copying the
    tuples of arrays that it takes."""
    return njit(function, no_cpython_wrapper=True, forceinline=True, **_OPTIONS)
