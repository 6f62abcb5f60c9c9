"""Cutting what may be too large for one Kafka record into chunks, and assembling them again."""

import secrets

import msgspec

CHUNK_OVERHEAD = 64


class Chunk(msgspec.Struct, array_like=True):
    """Part of something that may be too large for one Kafka record."""

    whole: int
    """Random, and shared by the chunks of one whole."""
    index: int
    count: int
    data: bytes


def cut(data: bytes, record_bytes: int) -> list[Chunk]:
    size, whole = record_bytes - CHUNK_OVERHEAD, secrets.randbits(63)
    starts = range(0, len(data), size)
    return [Chunk(whole, index, len(starts), data[start : start + size]) for index, start in enumerate(starts)]


class ChunkAssembler(msgspec.Struct):
    """Puts chunks together again. They may come in any order, and a writer that crashed leaves some out for good."""

    unfinished: dict[int, dict[int, bytes]] = {}

    def add(self, chunk: Chunk) -> bytes | None:
        """Return the whole if this chunk completes it."""
        parts = self.unfinished.pop(chunk.whole, {})
        parts[chunk.index] = chunk.data
        if len(parts) == chunk.count:
            return b"".join(parts[index] for index in range(chunk.count))
        self.unfinished[chunk.whole] = parts
        if len(self.unfinished) > 4:
            del self.unfinished[next(iter(self.unfinished))]
        return None
