"""A first start, which has to compile the learner: telling the user why it is slow, and making it less so."""

import gc
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from subprocess import DEVNULL, Popen

from numba.core import event

COMPILING = "compiling the learner, which is done once for each kind of config after an install"


class _FirstCompilation(event.Listener):
    def __init__(self, act: Callable[[], object]) -> None:
        self._act, self._acted = act, False

    def on_start(self, _: object) -> None:
        if not self._acted:
            self._acted = True
            self._act()

    def on_end(self, _: object) -> None:
        """numba requires this method."""


@contextmanager
def when_compiling(tell: Callable[[str], object], rule: str | None = None, silence: str = "unknown") -> Iterator[None]:
    """Within the block, call `tell` once if numba has to compile anything, as opposed to loading it from its cache.

    numba compiles on one core. `auto` contains `blend`, so for that `rule` a second process meanwhile compiles
    `blend` into the cache.
    """
    with ExitStack() as undo:

        def begin() -> None:
            tell(COMPILING)
            undo.callback(gc.set_threshold, *gc.get_threshold())
            gc.set_threshold(200_000)  # or collections take a tenth of the time
            if rule == "auto" and (os.cpu_count() or 1) > 1:
                command = [sys.executable, "-P", "-m", "reweigh.streams.precompile", "blend", silence]
                helper = undo.enter_context(Popen(command, stdout=DEVNULL, stderr=DEVNULL))
                undo.callback(helper.kill)

        with event.install_listener("numba:compile", _FirstCompilation(begin)):
            yield
