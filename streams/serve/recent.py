"""The latest replies by id, so that a retry is told what the predictions topic will show."""

from collections import OrderedDict
from collections.abc import Iterable

from reweigh.streams.serve.segments import JournalEntry

KEPT_BYTES = 16 << 20


class RecentReplies:
    def __init__(self, ttl: float, entries: Iterable[JournalEntry]) -> None:
        self._ttl, self._bytes = ttl, 0
        self._replies = OrderedDict[bytes, tuple[float, bytes]]()
        for entry in entries:
            self.add(entry)

    def get(self, key: bytes, own_time: float) -> bytes | None:
        """After its ttl an id names a new event, as it does in the ledger."""
        found = self._replies.get(key)
        return found[1] if found and own_time - found[0] <= self._ttl else None

    def add(self, entry: JournalEntry) -> None:
        replies = self._replies
        for key, reply in zip(entry.key, entry.json, strict=True):
            if expired := replies.pop(key, None):
                self._bytes -= len(expired[1])
            replies[key] = (entry.own_time, reply)
            self._bytes += len(reply)
        while self._bytes > KEPT_BYTES:
            _, (_, oldest) = replies.popitem(last=False)
            self._bytes -= len(oldest)
