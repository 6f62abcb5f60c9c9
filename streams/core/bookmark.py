"""Where a ledger partition stands: what it has read, and how much of its changelog it still needs."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

from msgspec import Struct, field

from reweigh.streams.core.parcels import Section
from reweigh.streams.core.shelves import Agenda, Notes
from reweigh.streams.core.status import Tally

READINGS_KEPT = 4
MAX_CHECKPOINTS = 64


class Checkpoint(Struct, array_like=True):
    """A batch that wrote every note, so that a restore can begin there once all older rows have expired."""

    offset: int
    latest: float
    """No row written before it outlives this time."""


class Bookmark(Struct, array_like=True):
    """Written with every batch."""

    batch: int = 0
    routed: int = 0
    """The next offset to read."""
    needed_from: int = 0
    """The first offset of the changelog that a restore needs."""
    latest: float = 0.0
    tally: Tally = field(default_factory=Tally)


def unseen(section: Section, notes: Notes) -> list[Any]:
    """Drop the rows that intake has sent before, as it does after a crash, and note the rest as seen.

    An id that is still held would be known anyway; offsets also catch rejects, and ids already forgotten.
    """
    source, rows = section.source, section.rows
    name = f"seen/{source.topic}/{source.partition}/{type(section).__struct_config__.tag}"
    seen: dict[int, int] = notes.get(name, dict[int, int], {})
    start = seen.pop(source.reading, 0)
    if rows[-1].offset < start:
        return []
    seen[source.reading] = rows[-1].offset + 1
    notes.set(name, seen if len(seen) <= READINGS_KEPT else dict(list(seen.items())[-READINGS_KEPT:]))
    return rows if rows[0].offset >= start else rows[bisect_left([row.offset for row in rows], start) :]


class Checkpoints:
    """Moves `needed_from` forward. Rows expire roughly in the order they were written, so the changelog is cut from
    its start instead of compacted, which lets one record hold a whole batch."""

    def __init__(self, notes: Notes, ttl: float) -> None:
        self._notes = notes
        self._spacing = ttl / 16
        self._kept: list[Checkpoint] = notes.get("checkpoints", list[Checkpoint], [])

    def update(self, bookmark: Bookmark, agendas: Sequence[Agenda], offset: int) -> None:
        """Call as a batch ends; it will be written at or after `offset`."""
        earliest = min(agenda.earliest for agenda in agendas)
        last = self._kept[-1].latest if self._kept else 0.0
        spaced = bookmark.latest >= last + self._spacing and len(self._kept) < MAX_CHECKPOINTS
        if spaced or earliest > bookmark.latest:
            self._kept.append(Checkpoint(offset, bookmark.latest))
            self._notes.repeat_all()
        elif not (self._kept and self._kept[0].latest < earliest):
            return
        while self._kept and self._kept[0].latest < earliest:
            bookmark.needed_from = self._kept.pop(0).offset
        self._notes.set("checkpoints", self._kept)
