"""The models' adapters and the learning. Knows nothing of Kafka, Faust or files of events."""

from typing import TYPE_CHECKING

from reweigh.experts.errors import StateError, UsageError

if TYPE_CHECKING:
    from reweigh.experts.library.ensemble import Ensemble

__all__ = ["Ensemble", "StateError", "UsageError"]


def __getattr__(name: str) -> object:
    """Import `Ensemble` on first use: it brings numpy and numba, which the command line must start without."""
    if name != "Ensemble":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from reweigh.experts.library.ensemble import Ensemble

    return Ensemble
