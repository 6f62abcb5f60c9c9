"""What intake sends the ledger on the `routed` topic.

Rows travel as columns: a key, a text, and numbers that begin with the row's source, offset and stamp.

| kind | key | text | further numbers |
|---|---|---|---|
| events | the id | its prediction's JSON, as far as `id` and `time` | the segment; the answers; the context fields |
| labels | the id | the `Original` | the time, or NaN; the weight; the value, or NaN for null |
| answers | the id | the expert's name | the answer |
| rejects | the reason and its detail | the `Original` | |
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, Literal

import numpy as np
from msgspec import Struct, msgpack
from msgspec.structs import replace
from numpy.typing import NDArray

from reweigh.experts.formats import Format
from reweigh.experts.learning.receipts import pick
from reweigh.experts.learning.steps import Floats
from reweigh.experts.learning.stored import places

MAX_KEPT_KEY_BYTES = 1024

SOURCE, OFFSET, STAMP, FURTHER = range(4)
SEGMENT, ANSWERS = FURTHER, FURTHER + 1
WEIGHT, VALUE = FURTHER + 1, FURTHER + 2

Kind = Literal["events", "labels", "answers", "rejects"]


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


@dataclass(slots=True)
class Rows:
    keys: list[bytes]
    texts: list[bytes]
    numbers: Floats

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, which: slice | NDArray[np.intp]) -> "Rows":
        if isinstance(which, slice):
            return Rows(self.keys[which], self.texts[which], self.numbers[which])
        keys, texts, chosen = self.keys, self.texts, which.tolist()
        return Rows([keys[at] for at in chosen], [texts[at] for at in chosen], self.numbers.take(which, axis=0))

    def each(self) -> Iterator[tuple[bytes, bytes, list[float]]]:
        return zip(self.keys, self.texts, self.numbers.tolist(), strict=True)

    @staticmethod
    def join(parts: Sequence["Rows"]) -> "Rows":
        if len(parts) < 2:
            return parts[0] if parts else Rows([], [], np.empty((0, FURTHER)))
        keys, texts = chain(*(part.keys for part in parts)), chain(*(part.texts for part in parts))
        return Rows(list(keys), list(texts), np.concatenate([part.numbers for part in parts]))


class Source(Struct, array_like=True, gc=False):
    """An input partition that rows were read from."""

    partition: int
    reading: int
    """Names one pass through it. Within a reading an offset always means the same record."""
    earliest: float
    """The earliest stamp read along with them."""


class Section(Struct, array_like=True):
    """Rows of one kind from one topic. Each source's are in the order of their offsets."""

    kind: Kind
    topic: str
    sources: list[Source]
    keys: list[bytes]
    texts: list[bytes]
    numbers: bytes

    @classmethod
    def of(cls, kind: Kind, topic: str, sources: list[Source], rows: Rows) -> "Section":
        return cls(kind, topic, sources, rows.keys, rows.texts, rows.numbers.astype("<f8", copy=False).tobytes())

    @property
    def rows(self) -> Rows:
        return Rows(self.keys, self.texts, np.frombuffer(self.numbers, "<f8").reshape(len(self.keys), -1))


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


class RoutedBatch(Struct, array_like=True):
    columns: Columns
    sections: list[Section]
    watermarks: list[Watermark]


ROUTED_BATCH = Format[RoutedBatch]("a record of the routed topic", b"rwR", RoutedBatch)


def align(events: Floats, written: Columns, wanted: Columns, width: int) -> Floats:
    """Return events' numbers under other names. An expert that they do not name sleeps."""
    if written == wanted:
        return events
    names, wanted_names = (
        [*range(ANSWERS), *((expert, part) for expert in columns.experts for part in range(width)), *columns.context]
        for columns in (written, wanted)
    )
    return pick(events, places(wanted_names, names))


def pack(routed_batch: RoutedBatch, record_bytes: int) -> Iterator[bytes]:
    """Encode a routed_batch as records that fit, in order, with the watermarks after the rows that they speak for."""
    data = ROUTED_BATCH.encode(routed_batch)
    if len(data) <= record_bytes:
        yield data
    else:
        for part in _divide(routed_batch, len(data) - record_bytes):
            yield from pack(part, record_bytes)


def _divide(routed_batch: RoutedBatch, excess: int) -> list[RoutedBatch]:
    columns, sections, watermarks = routed_batch.columns, routed_batch.sections, routed_batch.watermarks
    if sections and watermarks:
        return [RoutedBatch(columns, sections, []), RoutedBatch(columns, [], watermarks)]
    if len(watermarks) > 1:
        return [RoutedBatch(columns, [], half) for half in _halves(watermarks)]
    if len(sections) > 1:
        return [RoutedBatch(columns, half, []) for half in _halves(sections)]
    (section,) = sections
    if len(section.keys) > 1 or len(section.sources) > 1:
        return [RoutedBatch(columns, [_only(section, half)], []) for half in _halves(section.rows) if half]
    # A lone row is too large only by the user's record in it: a worker checks at its start that all else fits.
    original = msgpack.decode(section.texts[0], type=Original)
    return [
        RoutedBatch(
            columns, [replace(section, texts=[msgpack.encode(original.fitted(original.size - excess - 16))])], []
        )
    ]


def _only(section: Section, rows: Rows) -> Section:
    """Some of a section's rows, with just the sources that they name."""
    numbers = rows.numbers.copy()
    named, numbers[:, SOURCE] = np.unique(numbers[:, SOURCE].astype(int), return_inverse=True)
    sources = [section.sources[number] for number in named]
    return Section.of(section.kind, section.topic, sources, Rows(rows.keys, rows.texts, numbers))


def _halves(items: Any) -> tuple[Any, Any]:
    return items[: len(items) // 2], items[len(items) // 2 :]
