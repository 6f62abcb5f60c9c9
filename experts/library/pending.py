"""The events that can still be labelled. The service's life cycle decides what each label and expiry means."""

import math
from collections import OrderedDict
from collections.abc import Iterator
from itertools import groupby
from typing import cast

import numpy as np

from reweigh.experts.learning.steps import Receipts, Steps
from reweigh.experts.lifecycle import JoinState, Label, Lifecycle, PendingEvent, to_steps
from reweigh.experts.tally import Tally
from reweigh.experts.task import Task

LAYOUT_BYTES = 2
"""An event's receipt starts with the number of its layout."""


class PendingEvents:
    def __init__(self, task: Task, ttl: float, silence: str, keep: int) -> None:
        self.events: OrderedDict[str, PendingEvent] = OrderedDict()
        """By id, in the order in which they came."""
        self.layouts: list[bytes] = []
        self._task, self._ttl, self._keep = task, ttl, keep
        self._lifecycle = Lifecycle(ttl, silence, Tally())

    @property
    def untaken_steps(self) -> int:
        return len(self._lifecycle.journal)

    def near(self, key: str, now: float) -> PendingEvent | None:
        """The event of this id, if it is within ttl of this time."""
        event = self.events.get(key)
        return event and self._lifecycle.event_near(JoinState([event]), now)

    def add(self, key: str, now: float, layout: bytes, receipt: bytes, blocked: bool) -> None:
        """Hold a new event, in place of any earlier one of its id."""
        if key in self.events:
            self._end(key)
        if layout not in self.layouts:
            self.layouts.append(layout)
        state = JoinState()
        self._lifecycle.event(state, now, self.layouts.index(layout).to_bytes(LAYOUT_BYTES) + receipt)
        self.events[key] = state.events[0]
        if blocked:
            self._lifecycle.block(state.events[0])
        while len(self.events) > self._keep:
            self.events.popitem(last=False)

    def label(self, event: PendingEvent, label: Label) -> None:
        self._lifecycle.label(JoinState([event]), label)

    def expire(self, now: float) -> None:
        """End the events whose ttl has passed, in the order in which they came."""
        while self._ttl < math.inf and self.events:
            key = next(iter(self.events))
            if self.events[key].stamp + self._ttl >= now:
                break
            self._end(key)

    def receipt_of(self, event: PendingEvent) -> tuple[bytes, bytes]:
        """Return its layout and its row."""
        stored = cast(bytes, event.receipt)
        return self.layouts[int.from_bytes(stored[:LAYOUT_BYTES])], stored[LAYOUT_BYTES:]

    def take_steps(self) -> Iterator[tuple[Steps, Receipts]]:
        """Yield, in order, what has happened since the last call."""
        journal, self._lifecycle.journal = self._lifecycle.journal, []
        for number, entries in groupby(journal, lambda entry: cast(bytes, entry[-1])[:LAYOUT_BYTES]):
            steps, stored = to_steps(list(entries), self._task)
            rows = np.frombuffer(b"".join(cast(list[bytes], stored)), np.uint8).reshape(len(stored), -1)
            yield steps, Receipts(self.layouts[int.from_bytes(number)], rows[:, LAYOUT_BYTES:].copy())

    def _end(self, key: str) -> None:
        self._lifecycle.expire(JoinState([self.events.pop(key)]), math.inf)
