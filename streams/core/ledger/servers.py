"""What a ledger partition knows of the servers: how far each has sent its replies, and how long it has been silent.

A server that cannot reach Kafka goes on replying, so any server that is silent may hold replies. It is waited for
until `max_absence` has passed. That time counts only while the ledger runs, so an outage of everything uses none of it.
"""

import math

from msgspec import Struct

from reweigh.experts.formats import RowFormat
from reweigh.streams.core.ledger.keyed_state import Metadata
from reweigh.streams.core.rows import ReplyRows
from reweigh.streams.core.topics.routed import Source, Watermark

LONGEST_STEP_S = 10.0
"""A longer step of the ledger's clock is the end of an outage, and counts as only this."""
SERVERS_KEPT = 256
"""Beyond this many, those that are no longer waited for are forgotten."""
_NAME = "servers"


class KnownServer(Struct, array_like=True, gc=False):
    sent_to: float = math.inf
    """Every reply stamped before this has come. It is infinite for a server that is not waited for."""
    silent_s: float = 0.0
    epoch: int = 0
    next_offset: int = 0


class KnownServers(Struct, array_like=True):
    by_identity: dict[int, KnownServer] = {}
    forgotten_to: float = -math.inf


_SERVERS = RowFormat[KnownServers]("the servers that the ledger knows", KnownServers)


class Servers:
    def __init__(self, metadata: Metadata, ttl: float, max_absence: float) -> None:
        self._metadata, self._ttl, self._max_absence = metadata, ttl, max_absence
        self._known = metadata.get(_NAME, _SERVERS, KnownServers())
        self._now = -math.inf

    @property
    def forgotten_to(self) -> float:
        """Labels stamped up to this may have been given up as orphans."""
        return self._known.forgotten_to

    def hear(self, watermark: Watermark) -> None:
        server = self._server(watermark.partition)
        server.sent_to, server.silent_s = watermark.read_to, 0.0

    def pass_time(self, now: float) -> None:
        before, self._now = self._now, max(self._now, now)
        step = 0.0 if before == -math.inf else min(self._now - before, LONGEST_STEP_S)
        for server in self._known.by_identity.values():
            server.silent_s += step
            if server.silent_s > self._max_absence:
                server.sent_to = math.inf

    def new_in(self, source: Source, replies: ReplyRows) -> ReplyRows:
        """Drop the replies that a server has sent before, as it does after a crash."""
        server = self._server(source.partition)
        start = server.next_offset if server.epoch == source.epoch else 0
        server.epoch, server.next_offset = source.epoch, max(start, replies.offset.item(-1) + 1)
        return replies.where(replies.offset >= start)

    def hold_back(self, horizon: float) -> float:
        """Return the horizon before which no reply that is still to come can need a label, or repeat an id."""
        return min([horizon, *(server.sent_to - self._ttl for server in self._known.by_identity.values())])

    def flush(self, horizon: float) -> None:
        servers = self._known.by_identity
        gone = [identity for identity, server in servers.items() if server.sent_to == math.inf]
        for identity in gone[: max(0, len(servers) - SERVERS_KEPT)]:
            del servers[identity]
        if servers:
            self._known.forgotten_to = max(self._known.forgotten_to, self.hold_back(horizon))
            self._metadata.set(_NAME, _SERVERS, self._known)

    def _server(self, identity: int) -> KnownServer:
        return self._known.by_identity.setdefault(identity, KnownServer())
