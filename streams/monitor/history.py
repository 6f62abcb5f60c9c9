"""What the live page remembers: a bounded number of readings of the vitals, kept in memory."""

import time
from collections import deque
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from reweigh.streams.core.learner.status import Status
from reweigh.streams.monitor.vitals import DAY, Vitals

READ_EVERY_S = 1.0
MOST_READINGS = 160
RECENT_READINGS = 15
LONGEST_S = DAY


@dataclass(frozen=True)
class Reading:
    """The vitals at one moment. It shares nothing that changes, so another thread may draw it."""

    time: float
    problem: str | None
    status: Status | None
    weights_age: float
    lag: int
    rejects: int
    lost_records: int
    latencies: NDArray[np.int64]
    label_delays: NDArray[np.int64]

    @classmethod
    def of(cls, vitals: Vitals) -> Self:
        return cls(
            time=time.time(),
            problem=vitals.why_not_ready(),
            status=vitals.status,
            weights_age=vitals.weights_age(),
            lag=sum(vitals.lag.values()),
            rejects=vitals.rejects.total(),
            lost_records=vitals.lost_records,
            latencies=vitals.latency.counts.copy(),
            label_delays=vitals.label_delay.counts.copy(),
        )


class History:
    """Covers the time since the start, ever more coarsely, until that is a day; from then on, the last day."""

    def __init__(self) -> None:
        self.recent: deque[Reading] = deque(maxlen=RECENT_READINGS)
        self._kept: list[Reading] = []
        self._stride = 1
        self._added = 0

    def add(self, reading: Reading) -> None:
        self.recent.append(reading)
        if self._added % self._stride == 0:
            self._kept.append(reading)
        self._added += 1
        if reading.time - self._kept[0].time > LONGEST_S and len(self._kept) > 1:
            del self._kept[0]
        if len(self._kept) > MOST_READINGS:
            self._kept = self._kept[::2]
            self._stride *= 2

    def readings(self) -> list[Reading]:
        """Oldest first, and ending with the latest."""
        return [*self._kept, *(reading for reading in list(self.recent)[-1:] if reading is not self._kept[-1])]
