"""Figures for the whole ensemble, which the learner publishes beside the weights."""

from msgspec import Struct

from reweigh.experts.learning.measures.diagnostics import Diagnostics
from reweigh.experts.tally import Tally


class Status(Struct):
    learner: Diagnostics
    tally: Tally
    """Summed over the ledger's partitions."""
    offset: int
    """How far `outcomes` has been learned."""
    published_at: float
    """Epoch seconds. The learner publishes every few seconds, even when idle."""
    kept_versions: list[int]
    """What `reweigh control rollback` can go back to."""
    kept_at: list[int] = []
    """When each of them was saved, in epoch seconds."""
