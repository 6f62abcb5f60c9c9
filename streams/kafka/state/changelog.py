"""The `pending` topic: every change to a ledger partition's store, a batch at a time.

Each record's key is the log's identity, a random number chosen when the log was empty. It ties a state folder to its
changelog, as a topic that is made again has the same name and may reach the same offsets.
"""

import secrets
from collections.abc import AsyncIterator
from typing import NamedTuple

from aiokafka import TopicPartition

from reweigh.experts.formats import Format
from reweigh.streams.core.ledger.keyed_state import Changes
from reweigh.streams.core.topics.chunks import Chunk, ChunkAssembler, cut
from reweigh.streams.kafka.client.batches import Record
from reweigh.streams.kafka.client.reader import Reader
from reweigh.streams.store import ChangelogPosition, RocksStore

CHANGES = Format[Changes]("a batch in the pending topic", b"rwC", Changes)
CHUNK = Format[Chunk]("a record of the pending topic", b"rwP", Chunk)
CHANGES_AT_ONCE = 2000
"""A slow stream leaves a batch for nearly every event, so a restore writes many batches together."""


class LoggedBatch(NamedTuple):
    changes: bytes
    """Still encoded."""
    next_offset: int
    written_at: float


def to_records(identity: bytes, changes: Changes, record_bytes: int) -> list[Record]:
    return [(identity, CHUNK.encode(chunk), []) for chunk in cut(CHANGES.encode(changes), record_bytes)]


async def read_batches(reader: Reader, place: TopicPartition, start: int, end: int) -> AsyncIterator[LoggedBatch]:
    assembler = ChunkAssembler()
    async for span in reader.read(place, start, end):
        for record in span.records:
            if whole := assembler.add(CHUNK.decode(record.value)):
                yield LoggedBatch(whole, record.offset + 1, record.timestamp / 1000)


async def restore(reader: Reader, place: TopicPartition, store: RocksStore) -> int:
    """Bring the store up to the changelog's true end, and return the changelog's start.

    The last stable offset would not do: it can stop short of a transaction that is committed but not yet marked so.
    """
    start, end = (await reader.bounds([place]))[place]
    identity = await _identity(reader, place, start, end)
    if store.position.identity != identity or not start <= store.position.offset <= end:
        if store.position != ChangelogPosition():
            store.clear()
        store.position = ChangelogPosition(identity, start)
    changes: Changes = {}
    offset = store.position.offset
    async for batch, offset, _ in read_batches(reader, place, store.position.offset, end):
        changes |= CHANGES.decode(batch)
        if len(changes) >= CHANGES_AT_ONCE:
            store.write(changes, ChangelogPosition(identity, offset))
            changes = {}
    store.write(changes, ChangelogPosition(identity, offset))
    return start


async def _identity(reader: Reader, place: TopicPartition, start: int, end: int) -> bytes:
    async for span in reader.read(place, start, end):
        if span.records:
            return span.records[0].key
    return secrets.token_bytes(16)
