"""Receipts as they are stored with events. Each starts with the number of its layout, which is kept once, in a note."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
from numpy.typing import NDArray

from reweigh.experts.learning.steps import Receipts, Steps
from reweigh.experts.lifecycle import Entry, to_steps
from reweigh.experts.task import Task
from reweigh.streams.core.ledger.keyed_state import Metadata

NOTE = "layouts"
LAYOUT_BYTES = 2

Stored = NDArray[np.uint8]
"""A row of bytes for each receipt."""
Lesson = tuple[Steps, Stored]
"""Steps for the learner, each with its event's receipt. All have one layout."""


class Layouts:
    def __init__(self, notes: Metadata) -> None:
        self._notes = notes
        self._known: list[bytes] = notes.get(NOTE, list[bytes], [])

    def to_stored(self, receipts: Receipts) -> Stored:
        if receipts.layout not in self._known:
            self._known.append(receipts.layout)
            self._notes.set(NOTE, self._known)
        stored = np.empty((len(receipts.rows), LAYOUT_BYTES + receipts.rows.shape[1]), np.uint8)
        stored[:, :LAYOUT_BYTES] = list(self._known.index(receipts.layout).to_bytes(LAYOUT_BYTES))
        stored[:, LAYOUT_BYTES:] = receipts.rows
        return stored

    def to_receipts(self, stored: Stored) -> Receipts:
        return Receipts(self._known[int.from_bytes(stored[0, :LAYOUT_BYTES].tobytes())], stored[:, LAYOUT_BYTES:])


def to_lessons(journal: Sequence[Entry], task: Task) -> Iterator[Lesson]:
    by_layout = defaultdict(list)
    for entry in journal:
        by_layout[cast(bytes, entry[-1])[:LAYOUT_BYTES]].append(entry)
    for entries in by_layout.values():
        steps, receipts = to_steps(entries, task)
        yield steps, np.frombuffer(b"".join(cast(Sequence[bytes], receipts)), np.uint8).reshape(len(entries), -1)
