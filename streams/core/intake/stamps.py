"""Records' Kafka timestamps, which are the service's clock, and what is done about those that cannot be true."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reweigh.experts.learning.steps import Floats
from reweigh.streams.core.codecs.fields import InputRecord

EARLIEST_S = 1e8
"""March 1973. Below it are -1 for "none", other negative numbers, and seconds written in place of milliseconds."""
CLOCK_SKEW_S = 5.0
"""How far a producer's clock may run ahead of the brokers' without being counted as wrong."""


class Stamps(NamedTuple):
    seconds: Floats
    """One for each record. None is later than now."""
    possible: Floats
    """The ones that are the records' own. Only these say how far their partition has been read."""


def read_stamps(records: Sequence[InputRecord], now: float) -> Stamps:
    """A record with an impossible timestamp is taken to have come now."""
    written = np.fromiter([record.timestamp for record in records], np.int64, len(records)) / 1000
    possible = (written >= EARLIEST_S) & (written <= now + CLOCK_SKEW_S)
    seconds = np.where(possible, np.minimum(written, now), now)
    return Stamps(seconds, seconds[possible])
