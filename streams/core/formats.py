"""The envelope round everything that reweigh stores: a tag, a version, a checksum, then MessagePack."""

import secrets
import struct
from typing import Any, Generic, TypeVar

import msgspec
from xxhash import xxh3_64_intdigest

from reweigh.experts.errors import StateError

T = TypeVar("T")

HEADER = struct.Struct(">3sBQ")
PIECE_OVERHEAD = 64


class Format(Generic[T]):
    def __init__(self, name: str, tag: bytes, version: int, shape: Any) -> None:
        self.name, self.tag, self.version = name, tag, version
        self._decoder = msgspec.msgpack.Decoder(shape)

    def encode(self, value: T) -> bytes:
        body = msgspec.msgpack.encode(value)
        return HEADER.pack(self.tag, self.version, xxh3_64_intdigest(body, self.version)) + body

    def decode(self, data: bytes | None) -> T:
        if data is None or len(data) < HEADER.size or not data.startswith(self.tag):
            raise StateError(f"found something that is not {self.name}; nothing but reweigh may write to its topics")
        _, version, checksum = HEADER.unpack_from(data)
        body = memoryview(data)[HEADER.size :]
        if checksum != xxh3_64_intdigest(body, version):
            raise StateError(f"{self.name} is damaged: its checksum is wrong. Restore the topic from a backup")
        if version != self.version:
            raise StateError(f"{self.name} has format {version}, but this release reads {self.version}; upgrade it")
        try:
            return self._decoder.decode(body)
        except msgspec.DecodeError as error:
            raise StateError(f"{self.name} is damaged: {error}. Restore the topic from a backup") from None


class Piece(msgspec.Struct, array_like=True):
    """Part of something that may be too large for one Kafka record."""

    whole: int
    """Random, and shared by the pieces of one whole."""
    index: int
    count: int
    data: bytes


def cut(data: bytes, record_bytes: int) -> list[Piece]:
    size, whole = record_bytes - PIECE_OVERHEAD, secrets.randbits(63)
    starts = range(0, len(data), size)
    return [Piece(whole, index, len(starts), data[start : start + size]) for index, start in enumerate(starts)]


class Jigsaw(msgspec.Struct):
    """Puts pieces together again. They may come in any order, and a writer that crashed leaves some out for good."""

    unfinished: dict[int, dict[int, bytes]] = {}

    def add(self, piece: Piece) -> bytes | None:
        """Return the whole if this piece completes it."""
        parts = self.unfinished.pop(piece.whole, {})
        parts[piece.index] = piece.data
        if len(parts) == piece.count:
            return b"".join(parts[index] for index in range(piece.count))
        self.unfinished[piece.whole] = parts
        if len(self.unfinished) > 4:
            del self.unfinished[next(iter(self.unfinished))]
        return None
