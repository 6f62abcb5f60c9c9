"""Where a ledger partition stands: what it has read, and how much of its changelog it still needs."""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct, field

from reweigh.experts.tally import Tally
from reweigh.streams.core.ledger.keyed_state import Metadata, TimerIndex
from reweigh.streams.core.topics.routed import OFFSET, SOURCE, Rows, Section, Source

READINGS_KEPT = 4
MAX_CHECKPOINTS = 64


class Checkpoint(Struct, array_like=True):
    """A batch that wrote every note, so that a restore can begin there once all older rows have expired."""

    offset: int
    latest: float
    """No row written before it outlives this time."""


class LedgerPosition(Struct, array_like=True):
    """Written with every batch."""

    batch: int = 0
    routed: int = 0
    """The next offset to read."""
    needed_from: int = 0
    """The first offset of the changelog that a restore needs."""
    latest: float = 0.0
    tally: Tally = field(default_factory=Tally)


class Seen:
    """Drops the rows that intake has sent before, as it does after a crash.

    An id that is still held would be known anyway; offsets also catch rejects, and ids already forgotten.
    """

    def __init__(self, notes: Metadata) -> None:
        self._notes = notes
        self._marks: dict[str, dict[int, int]] = {}
        """For each input partition and kind of row: the next offset, by reading."""

    def new_in(self, section: Section) -> Rows:
        rows = section.rows
        source, offset = rows.numbers[:, SOURCE].astype(np.intp), rows.numbers[:, OFFSET]
        starts, ends = np.zeros((2, len(section.sources)))
        np.maximum.at(ends, source, offset + 1)
        for number, end in enumerate(ends.tolist()):
            if end:
                starts[number] = self._advance(section, section.sources[number], int(end))
        new = offset >= starts[source]
        return rows if new.all() else rows[np.flatnonzero(new)]

    def put_back(self) -> None:
        for name, marks in self._marks.items():
            self._notes.set(name, dict(list(marks.items())[-READINGS_KEPT:]))
        self._marks = {}

    def _advance(self, section: Section, source: Source, end: int) -> int:
        """Return where the mark stood."""
        name = f"seen/{section.topic}/{source.partition}/{section.kind}"
        if (marks := self._marks.get(name)) is None:
            marks = self._marks[name] = self._notes.get(name, dict[int, int], {})
        start = marks.pop(source.reading, 0)
        marks[source.reading] = max(start, end)
        return start


class Checkpoints:
    """Moves `needed_from` forward. Rows expire roughly in the order they were written, so the changelog is cut from
    its start instead of compacted, which lets one record hold a whole batch."""

    def __init__(self, notes: Metadata, ttl: float) -> None:
        self._notes = notes
        self._spacing = ttl / 16
        self._kept: list[Checkpoint] = notes.get("checkpoints", list[Checkpoint], [])

    def update(self, position: LedgerPosition, timers: Sequence[TimerIndex], offset: int) -> None:
        """Call as a batch ends; it will be written at or after `offset`."""
        earliest = min(timer_index.earliest for timer_index in timers)
        last = self._kept[-1].latest if self._kept else 0.0
        spaced = position.latest >= last + self._spacing and len(self._kept) < MAX_CHECKPOINTS
        if spaced or earliest > position.latest:
            self._kept.append(Checkpoint(offset, position.latest))
            self._notes.repeat_all()
        elif not (self._kept and self._kept[0].latest < earliest):
            return
        while self._kept and self._kept[0].latest < earliest:
            position.needed_from = self._kept.pop(0).offset
        self._notes.set("checkpoints", self._kept)
