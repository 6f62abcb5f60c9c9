"""Rejects that wait in the ledger's store while their topic refuses writes, so that predictions need not wait."""

import struct

from reweigh.experts.formats import RowFormat
from reweigh.experts.tally import Tally
from reweigh.streams.core.ledger.keyed_state import Changes, Store, after
from reweigh.streams.core.ledger.rejects import Reject

RELEASED_AT_ONCE = 1000

_PREFIX = b"r"
_KEY = struct.Struct(">cQ")  # prefix, batch
_REJECTS = RowFormat[list[Reject]]("rejects in the ledger's store", list[Reject])


class HeldRejects:
    def __init__(self, store: Store, tally: Tally) -> None:
        self._store, self._tally = store, tally
        self.is_refused = False
        """Whether the rejects topic is thought to refuse writes. The caller decides."""

    def __len__(self) -> int:
        return self._tally.held_rejects

    @property
    def is_due(self) -> bool:
        return len(self) > 0 and not self.is_refused

    def oldest(self) -> dict[bytes, list[Reject]]:
        """The rows that would be released next."""
        rows: dict[bytes, list[Reject]] = {}
        count = 0
        for key, value in self._store.scan(_PREFIX, after(_PREFIX)):
            rows[key] = _REJECTS.decode(value)
            if (count := count + len(rows[key])) >= RELEASED_AT_ONCE:
                break
        return rows

    def to_send(self, new: list[Reject], batch: int, changes: Changes) -> list[Reject]:
        """Return what this batch should write to the rejects topic, oldest first, and hold the rest."""
        released: list[Reject] = []
        if self.is_due:
            for key, rejects in self.oldest().items():
                released += rejects
                changes[key] = None
            self._tally.held_rejects -= len(released)
        if not (self.is_refused or len(self)):
            return released + new
        if new:
            changes[_KEY.pack(_PREFIX, batch)] = _REJECTS.encode(new)
            self._tally.held_rejects += len(new)
        return released
