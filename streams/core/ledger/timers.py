"""An index of ids by the time at which something about them falls due."""

import math
import struct
from collections import defaultdict
from itertools import pairwise

import numpy as np

from reweigh.experts.formats import RowFormat
from reweigh.experts.learning.steps import Floats
from reweigh.streams.core.ledger.keyed_state import Changes, Store, after

DUE_PER_BATCH = 20_000

_IDS = RowFormat[list[bytes]]("a timer in the ledger's store", list[bytes])


class TimerIndex:
    """Ids by time, in slots of `width` seconds. A slot is due once all of it has passed."""

    KEY = struct.Struct(">cQQ")  # prefix, slot, batch

    def __init__(self, store: Store, prefix: bytes, width: float) -> None:
        self._store, self._prefix, self._width = store, prefix, width
        self._added: dict[int, list[bytes]] = defaultdict(list)
        first = next(store.scan(prefix, after(prefix)), None)
        self._first: float = self.KEY.unpack(first[0])[1] if first else math.inf
        """No stored slot is earlier. Scans start here, past the tombstones of those already done."""
        self.latest = -math.inf
        """The end of the latest slot written since this index was opened."""

    @property
    def earliest(self) -> float:
        """When the first stored slot is due; infinity if there is none."""
        return (self._first + 1) * self._width

    def add(self, time: float, key: bytes) -> None:
        self._added[max(int(time / self._width), 0)].append(key)

    def add_all(self, times: Floats, keys: list[bytes]) -> None:
        slots = (times.clip(0) / self._width).astype(np.int64)
        for start, stop in pairwise([0, *(np.flatnonzero(slots[1:] != slots[:-1]) + 1).tolist(), len(keys)]):
            self._added[int(slots[start])] += keys[start:stop]

    def due(self, horizon: float, limit: int, changes: Changes) -> list[bytes]:
        """Remove and return about `limit` of the stored ids whose slots end by `horizon`. Call once a batch."""
        ids: list[bytes] = []
        if self._first == math.inf or self.earliest > horizon:
            return ids
        start = self.KEY.pack(self._prefix, self._first, 0)
        for key, value in self._store.scan(start, after(self._prefix)):
            self._first = self.KEY.unpack(key)[1]
            if self.earliest > horizon or len(ids) >= limit:
                return ids
            ids += _IDS.decode(value)
            changes[key] = None
        self._first = math.inf
        return ids

    def flush(self, batch: int, changes: Changes) -> None:
        for slot, ids in self._added.items():
            changes[self.KEY.pack(self._prefix, slot, batch)] = _IDS.encode(ids)
            self._first = min(self._first, slot)
            self.latest = max(self.latest, (slot + 1) * self._width)
        self._added.clear()
