"""The models' adapters and the learning. Knows nothing of Kafka, Faust or files of events."""

import importlib
from typing import TYPE_CHECKING

from reweigh.experts.errors import StateError, UsageError

if TYPE_CHECKING:
    from reweigh.experts.library.ensemble import Ensemble
    from reweigh.experts.library.expert import Expert

__all__ = ["Ensemble", "Expert", "StateError", "UsageError"]


def __getattr__(name: str) -> object:
    """Import the library on first use: it brings numpy and numba, which the command line must start without."""
    if name not in ("Ensemble", "Expert"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.library.{name.lower()}"), name)
