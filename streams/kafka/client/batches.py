"""Kafka's record batches, in version 2 of its message format.

aiokafka computes their CRC-32C in software, at a twentieth of the processor's speed, and that is most of what a batch
of large records costs. So those are laid out here, and every batch is checked here.
"""

import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from aiokafka.errors import CorruptRecordException
from aiokafka.record.control_record import ABORT_MARKER, ControlRecord
from aiokafka.record.default_records import DefaultRecordBatchBuilder
from aiokafka.record.memory_records import MemoryRecords
from aiokafka.record.util import encode_varint
from fastcrc.crc32 import iscsi as crc32c

Record = tuple[bytes | None, bytes | None, list[tuple[str, bytes | None]]]
"""Key, value and headers."""

LARGE_BYTES = 8 << 10
"""For smaller values aiokafka's compiled loop gains more than its checksum loses."""

_FRONT = struct.Struct(">qiibI")  # base offset, length of all that follows it, leader epoch, version, CRC of the rest
_LENGTH_ENDS = 12
_HEADER = struct.Struct(">hiqqqhii")  # attributes, last offset delta, first and last timestamp, producer, count
_VERSION, _TRANSACTIONAL = 2, 0x10


class ProducerState(NamedTuple):
    id: int
    epoch: int
    transactional: bool
    sequence: int
    """Of the batch's first record."""


class RecordBatch(NamedTuple):
    data: bytearray
    size: int
    """In records."""


def write_batch(records: Sequence[Record], producer: ProducerState, timestamp: int, batch_bytes: int) -> RecordBatch:
    """Make a batch of as many of these records as fit, and at least one."""
    write = _write_large if len(records[0][1] or b"") >= LARGE_BYTES else _write_small
    return write(records, producer, timestamp, batch_bytes)


def read_batches(data: bytes, aborted: list[tuple[int, int]]) -> Iterator[tuple[Any, bool]]:
    """Yield each batch, and whether it holds committed records. `aborted` has each producer and first offset."""
    ahead = sorted(aborted, key=lambda transaction: -transaction[1])
    aborting: set[int] = set()
    batches, end = MemoryRecords(data), 0
    while batches.has_next():
        base_offset, length, _, _, crc = _FRONT.unpack_from(data, start := end)
        end = start + _LENGTH_ENDS + length
        if crc != crc32c(memoryview(data)[start + _FRONT.size : end]):
            raise CorruptRecordException(f"the batch at offset {base_offset} is damaged")
        batch = batches.next_batch()
        while ahead and ahead[-1][1] <= base_offset:
            aborting.add(ahead.pop()[0])
        if batch.is_control_batch:
            with suppress(StopIteration):  # compaction may have emptied it
                if aborting and ControlRecord.parse(next(iter(batch)).key) == ABORT_MARKER:
                    aborting.discard(batch.producer_id)
            yield batch, False
        else:
            yield batch, not (batch.is_transactional and batch.producer_id in aborting)


def _write_small(records: Sequence[Record], producer: ProducerState, timestamp: int, batch_bytes: int) -> RecordBatch:
    writer = (producer.id, producer.epoch, producer.sequence)
    builder = DefaultRecordBatchBuilder(_VERSION, 0, producer.transactional, *writer, batch_bytes)
    append, count = builder.append, 0
    for key, value, headers in records:
        if append(count, timestamp, key, value, headers) is None:  # never for a batch's first record
            break
        count += 1
    return RecordBatch(builder.build(), count)


def _write_large(records: Sequence[Record], producer: ProducerState, timestamp: int, batch_bytes: int) -> RecordBatch:
    parts: list[bytes] = []
    size, count = _FRONT.size + _HEADER.size, 0
    for key, value, headers in records:
        # A record starts with its attributes and its timestamp's delta, which are both 0 here.
        record = [b"\0\0", _varint(count), *_sized(key), *_sized(value), _varint(len(headers))]
        for name, text in headers:
            record += (*_sized(name.encode()), *_sized(text))
        record.insert(0, _varint(sum(map(len, record))))
        size += sum(map(len, record))
        if count and size > batch_bytes:
            break
        parts += record
        count += 1
    attributes, writer = _TRANSACTIONAL * producer.transactional, (producer.id, producer.epoch, producer.sequence)
    header = _HEADER.pack(attributes, count - 1, timestamp, timestamp, *writer, count)
    data = bytearray().join([bytes(_FRONT.size), header, *parts])
    _FRONT.pack_into(data, 0, 0, len(data) - _LENGTH_ENDS, -1, _VERSION, crc32c(memoryview(data)[_FRONT.size :]))
    return RecordBatch(data, count)


def _sized(field: bytes | None) -> tuple[bytes, bytes]:
    return (_varint(-1), b"") if field is None else (_varint(len(field)), field)


def _varint(number: int) -> bytes:
    encoded = bytearray()
    encode_varint(number, encoded.append)
    return bytes(encoded)
