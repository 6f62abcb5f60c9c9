"""What intake sends the ledger on the `routed` topic."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from reweigh.streams.core.formats import Format
from reweigh.streams.core.records import LabelValue, Reason

MAX_KEPT_KEY_BYTES = 1024


class Original(Struct, array_like=True, omit_defaults=True, gc=False):
    """A user's record as it came, in case it has to go to rejects."""

    key: bytes | None
    value: bytes | None
    headers: list[tuple[str, bytes | None]]
    cut_from: int = 0
    """The record's size in bytes, if it did not fit."""

    @property
    def size(self) -> int:
        headers = sum(len(name.encode()) + len(text or b"") + 10 for name, text in self.headers)
        return len(self.key or b"") + len(self.value or b"") + headers

    def fitted(self, size: int) -> "Original":
        """Return it whole if it takes at most `size` bytes; else the start of its key and value."""
        if self.size <= size:
            return self
        key = self.key and self.key[:MAX_KEPT_KEY_BYTES]
        value = self.value and self.value[: max(0, size - len(key or b""))]
        return Original(key, value, [], self.cut_from or self.size)


class EventRow(Struct, array_like=True, gc=False):
    offset: int
    key: bytes
    stamp: float
    id: str | int
    time: Any
    segment: int
    numbers: bytes
    """The answers, then the context fields, as float64 in the order of the parcel's `Columns`."""


class LabelRow(Struct, array_like=True, gc=False):
    offset: int
    key: bytes
    stamp: float
    value: LabelValue
    time: float | None
    weight: float
    original: Original


class AnswerRow(Struct, array_like=True, gc=False):
    offset: int
    key: bytes
    stamp: float
    expert: str
    numbers: bytes


class RejectRow(Struct, array_like=True, gc=False):
    offset: int
    reason: Reason
    detail: str
    original: Original


class Source(Struct, array_like=True, frozen=True):
    """An input partition."""

    topic: str
    partition: int
    reading: int
    """Names one pass through it. Within a reading an offset always means the same record."""


class Rows(Struct, array_like=True):
    """Rows of one kind from one source, in the order of their offsets."""

    source: Source
    earliest: float
    """The earliest stamp read along with them."""


class EventRows(Rows, tag="e"):
    rows: list[EventRow]


class LabelRows(Rows, tag="l"):
    rows: list[LabelRow]


class AnswerRows(Rows, tag="a"):
    rows: list[AnswerRow]


class RejectRows(Rows, tag="r"):
    rows: list[RejectRow]


Section = EventRows | LabelRows | AnswerRows | RejectRows


class Watermark(Struct, array_like=True):
    """Says that everything stamped before `read_to` in an input partition has been sent."""

    topic: str
    partition: int
    partitions: int
    read_to: float


class Columns(Struct, array_like=True, frozen=True):
    """The names behind an event's numbers. Workers may differ in them while a new config rolls out."""

    task: tuple[Literal["binary", "multiclass", "regression"], tuple[str, ...], int]
    experts: tuple[str, ...]
    context: tuple[str, ...]


class Parcel(Struct, array_like=True):
    columns: Columns
    sections: list[Section]
    watermarks: list[Watermark]


PARCEL = Format[Parcel]("a record of the routed topic", b"rwR", 1, Parcel)


def pack(parcel: Parcel, record_bytes: int) -> Iterator[bytes]:
    """Encode a parcel as records that fit, in order, with the watermarks after the rows that they speak for."""
    data = PARCEL.encode(parcel)
    if len(data) <= record_bytes:
        yield data
    else:
        for part in _divide(parcel, record_bytes):
            yield from pack(part, record_bytes)


def _divide(parcel: Parcel, record_bytes: int) -> list[Parcel]:
    columns, sections, watermarks = parcel.columns, parcel.sections, parcel.watermarks
    if sections and watermarks:
        return [Parcel(columns, sections, []), Parcel(columns, [], watermarks)]
    if len(watermarks) > 1:
        return [Parcel(columns, [], half) for half in _halves(watermarks)]
    if len(sections) > 1:
        return [Parcel(columns, half, []) for half in _halves(sections)]
    section: Any = sections[0]
    if len(section.rows) > 1:
        return [Parcel(columns, [replace(section, rows=half)], []) for half in _halves(section.rows)]
    # A lone row is too large only by the user's record in it: a worker checks at its start that all else fits.
    row = section.rows[0]
    excess = len(PARCEL.encode(parcel)) - record_bytes
    shorter = replace(row, original=row.original.fitted(row.original.size - excess - 16))
    return [Parcel(columns, [replace(section, rows=[shorter])], [])]


def _halves(items: list[Any]) -> tuple[list[Any], list[Any]]:
    return items[: len(items) // 2], items[len(items) // 2 :]
