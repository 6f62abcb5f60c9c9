"""Telling the user why a first start is slow."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from numba.core import event

COMPILING = "compiling the learner, which is done once for each kind of config after an install"


class _FirstCompilation(event.Listener):
    def __init__(self, tell: Callable[[str], object]) -> None:
        self._tell, self._told = tell, False

    def on_start(self, _: object) -> None:
        if not self._told:
            self._told = True
            self._tell(COMPILING)

    def on_end(self, _: object) -> None:
        """numba requires this method."""


def when_compiling(tell: Callable[[str], object]) -> AbstractContextManager[object]:
    """Within the block, call `tell` once if numba has to compile anything, as opposed to loading it from its cache."""
    return event.install_listener("numba:compile", _FirstCompilation(tell))
