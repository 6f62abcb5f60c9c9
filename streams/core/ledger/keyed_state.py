"""The ledger's state, laid out in an ordered key-value store. Nothing here writes: changes are handed to the caller.

| first byte of a key | holds |
|---|---|
| `c`, `g` | the case of an id; the answers gathered for an id |
| `C`, `D`, `G` | timers: ids by when their ttl ends, their deadline passes, their unclaimed answers go |
| `n` | notes: the few small values that are also kept in memory |
"""

import math
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, Generic, Protocol, TypeVar

import numpy as np
from msgspec import DecodeError, msgpack

from reweigh.experts.errors import StateError
from reweigh.experts.learning.steps import Floats

T = TypeVar("T")

Changes = dict[bytes, bytes | None]
"""New values by key; None deletes."""

encode = msgpack.Encoder().encode
_decode_keys = msgpack.Decoder(list[bytes]).decode


class Store(Protocol):
    def get(self, keys: list[bytes]) -> list[bytes | None]: ...

    def scan(self, start: bytes, stop: bytes) -> Iterator[tuple[bytes, bytes]]: ...


def _after(prefix: bytes) -> bytes:
    return bytes([prefix[0] + 1])


class KeyedState(Generic[T]):
    """One value for each id. Changes are seen at once by the same batch, and handed over at its end."""

    def __init__(self, store: Store, prefix: bytes, new: Callable[[], T], decode: Callable[[bytes], T]) -> None:
        self._store, self._prefix, self._new, self._decode = store, prefix, new, decode
        self._empty = encode(new())
        self._changed: Changes = {}

    def read(self, ids: list[bytes]) -> list[T]:
        """An id that is not stored gets an empty value."""
        return self._decoded(self._look_up(ids)[1])

    @contextmanager
    def edit(self, ids: Iterable[bytes]) -> Iterator[dict[bytes, T]]:
        """Yield values by id, to be changed in place. One that is left empty is deleted."""
        wanted = list(dict.fromkeys(ids))
        keys, stored = self._look_up(wanted)
        values = self._decoded(stored)
        yield dict(zip(wanted, values, strict=True))
        for key, before, now in zip(keys, stored, map(encode, values), strict=True):
            if now != (before or self._empty):
                self._changed[key] = None if now == self._empty else now

    def put_back(self, changes: Changes) -> None:
        changes.update(self._changed)
        self._changed = {}

    def _look_up(self, ids: list[bytes]) -> tuple[list[bytes], list[bytes | None]]:
        prefix = self._prefix
        keys = [prefix + key for key in ids]
        stored = self._store.get(keys) if keys else []
        return keys, list(map(self._changed.get, keys, stored)) if self._changed else stored

    def _decoded(self, stored: list[bytes | None]) -> list[T]:
        try:
            return [self._new() if data is None else self._decode(data) for data in stored]
        except DecodeError as error:
            raise StateError(f"the state folder is damaged ({error}); delete it, and it is restored") from None


class TimerIndex:
    """Ids by time, in slots of `width` seconds. A slot is due once all of it has passed."""

    KEY = struct.Struct(">cQQ")  # prefix, slot, batch

    def __init__(self, store: Store, prefix: bytes, width: float) -> None:
        self._store, self._prefix, self._width = store, prefix, width
        self._added: dict[int, list[bytes]] = defaultdict(list)
        first = next(store.scan(prefix, _after(prefix)), None)
        self._first: float = self.KEY.unpack(first[0])[1] if first else math.inf
        """No stored slot is earlier. Scans start here, past the tombstones of those already done."""
        self.latest = -math.inf
        """The end of the latest slot written since this timer_index was opened."""

    @property
    def earliest(self) -> float:
        """When the first stored slot is due; infinity if there is none."""
        return (self._first + 1) * self._width

    def add(self, time: float, key: bytes) -> None:
        """A record with no timestamp has the stamp -0.001, which rounds into the first slot."""
        self._added[int(time / self._width)].append(key)

    def add_all(self, times: Floats, keys: list[bytes]) -> None:
        slots = (times / self._width).astype(np.int64)
        for start, stop in pairwise([0, *(np.flatnonzero(slots[1:] != slots[:-1]) + 1).tolist(), len(keys)]):
            self._added[int(slots[start])] += keys[start:stop]

    def due(self, horizon: float, limit: int, changes: Changes) -> list[bytes]:
        """Remove and return about `limit` of the stored ids whose slots end by `horizon`. Call once a batch."""
        ids: list[bytes] = []
        if self._first == math.inf or self.earliest > horizon:
            return ids
        start = self.KEY.pack(self._prefix, self._first, 0)
        for key, value in self._store.scan(start, _after(self._prefix)):
            self._first = self.KEY.unpack(key)[1]
            if self.earliest > horizon or len(ids) >= limit:
                return ids
            ids += _decode_keys(value)
            changes[key] = None
        self._first = math.inf
        return ids

    def put_back(self, batch: int, changes: Changes) -> None:
        for slot, ids in self._added.items():
            changes[self.KEY.pack(self._prefix, slot, batch)] = encode(ids)
            self._first = min(self._first, slot)
            self.latest = max(self.latest, (slot + 1) * self._width)
        self._added.clear()


class Metadata:
    """Small named values that live as long as the partition."""

    PREFIX = b"n"

    def __init__(self, store: Store) -> None:
        self._stored = dict(store.scan(self.PREFIX, _after(self.PREFIX)))
        self._changed: Changes = {}

    def get(self, name: str, shape: Any, default: T) -> T:
        data = self._stored.get(self.PREFIX + name.encode())
        return default if data is None else msgpack.decode(data, type=shape)

    def set(self, name: str, value: object) -> None:
        key = self.PREFIX + name.encode()
        self._stored[key] = self._changed[key] = encode(value)

    def repeat_all(self) -> None:
        """Write every note again, so that none depends on the changelog before this batch."""
        self._changed.update(self._stored)

    def put_back(self, changes: Changes) -> None:
        changes.update(self._changed)
        self._changed = {}
