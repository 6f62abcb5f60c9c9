"""Rejects wait in the ledger's store until they have been written, so that no prediction waits for their topic."""

import math
import struct

from reweigh.experts.formats import RowFormat
from reweigh.experts.tally import Tally
from reweigh.streams.core.ledger.keyed_state import Changes, Store, after
from reweigh.streams.core.ledger.rejects import Reject

ROW_BYTES_AT_ONCE = 1 << 20

_PREFIX = b"r"
_KEY = struct.Struct(">cQ")
_REJECTS = RowFormat[list[Reject]]("rejects in the ledger's store", list[Reject])


class RejectQueue:
    """One row for each batch with rejects. Its position is the offset at which the changelog ended before the batch."""

    def __init__(self, store: Store, tally: Tally) -> None:
        self._store, self._tally = store, tally
        self.sent_to = 0
        """The sender sets this once the rejects at all earlier positions are on their topic."""
        first = next(store.scan(_PREFIX, after(_PREFIX)), None)
        self.first: float = _KEY.unpack(first[0])[1] if first else math.inf
        """The position of the oldest row."""

    @property
    def is_due(self) -> bool:
        """Whether there are rows to delete."""
        return self.first < self.sent_to

    def unsent(self) -> tuple[list[Reject], int]:
        """Return the oldest stored rejects that are not sent, and what `sent_to` will be once they are."""
        rejects: list[Reject] = []
        end, size = self.sent_to, 0
        for key, value in self._store.scan(_KEY.pack(_PREFIX, self.sent_to), after(_PREFIX)):
            rejects += _REJECTS.decode(value)
            end, size = _KEY.unpack(key)[1] + 1, size + len(value)
            if size >= ROW_BYTES_AT_ONCE:
                break
        return rejects, end

    def flush(self, new: list[Reject], position: int, changes: Changes) -> None:
        """Delete the rows that were sent, and add this batch's."""
        if self.is_due:
            start, self.first = _KEY.pack(_PREFIX, self.first), math.inf
            for key, value in self._store.scan(start, after(_PREFIX)):
                if (at := _KEY.unpack(key)[1]) >= self.sent_to:
                    self.first = at
                    break
                changes[key] = None
                self._tally.held_rejects -= len(_REJECTS.decode(value))
        if new:
            changes[_KEY.pack(_PREFIX, position)] = _REJECTS.encode(new)
            self._tally.held_rejects += len(new)
            self.first = min(self.first, position)
