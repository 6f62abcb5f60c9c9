"""What aiokafka's client leaves to its caller: quotas, the broker's own reasons, and the shape of a request."""

import asyncio
import logging
import struct
import time
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from aiokafka import AIOKafkaClient, TopicPartition
from aiokafka.client import ConnectionGroup
from aiokafka.errors import BrokerResponseError, UnknownError, for_code
from aiokafka.protocol import produce
from aiokafka.protocol.api import Request
from aiokafka.protocol.types import String

log = logging.getLogger("reweigh")

NOTABLE_THROTTLE_S = 1.0
_STRING = String("utf-8")


class Throttle:
    """Makes a client honour quotas.

    A broker tells a client that is over its quota how long to wait, and reads nothing from that connection meanwhile
    (KIP-219). aiokafka would send its next request at once, and take the silence for a dead broker.
    """

    def __init__(self, client: AIOKafkaClient) -> None:
        self.ends_at = 0.0
        """When the longest wait so far ends, in monotonic time."""
        self._connections: dict[tuple[int, int], float] = {}
        self._send, client.send = client.send, self._wait_and_send

    @property
    def remaining(self) -> float:
        return max(0.0, self.ends_at - time.monotonic())

    async def _wait_and_send(self, node: int, request: Any, *, group: int = ConnectionGroup.DEFAULT) -> Any:
        if (wait := self._connections.get((node, group), 0.0) - time.monotonic()) > 0:
            await asyncio.sleep(wait)
        response = await self._send(node, request, group=group)
        if seconds := getattr(response, "throttle_time_ms", 0) / 1000:
            self._connections[node, group] = time.monotonic() + seconds
            self.ends_at = max(self.ends_at, self._connections[node, group])
            if seconds >= NOTABLE_THROTTLE_S:
                log.warning("A Kafka quota holds this worker back for %.0f s; raise it to keep up", seconds)
        return response


class Produce(Request[produce.ProduceRequest_v3 | produce.ProduceRequest_v7 | produce.ProduceRequest_v8]):
    """Waits for all in-sync replicas. aiokafka's own stops at version 7, and only 8 brings the broker's reasons."""

    API_KEY = 0

    def __init__(self, transactional_id: str | None, timeout_ms: int, topics: list[Any]) -> None:
        self._fields = (transactional_id, -1, timeout_ms, topics)

    def build(self, version: Any) -> Any:
        request = version(*self._fields)
        request.encode = self._encode
        return request

    def _encode(self) -> bytes:
        """The layout of all three versions. aiokafka's encoder would copy each batch at every level of nesting."""
        transactional_id, acks, timeout_ms, topics = self._fields
        parts = [_STRING.encode(transactional_id), struct.pack(">hii", acks, timeout_ms, len(topics))]
        for topic, batches in topics:
            parts += [_STRING.encode(topic), struct.pack(">i", len(batches))]
            for partition, data in batches:
                parts += [struct.pack(">ii", partition, len(data)), data]
        return b"".join(parts)


class InvalidRecordError(BrokerResponseError):
    errno = 87


def broker_error(code: int, subject: object, *reasons: str | None) -> Exception:
    """Return the exception for an error code, with what it is about and whatever the broker said of it."""
    kind = InvalidRecordError if code == InvalidRecordError.errno else for_code(code)
    if isinstance(subject, TopicPartition):
        subject = f"{subject.topic}[{subject.partition}]"
    unlisted = f"error code {code}" if kind is UnknownError else None
    return kind(": ".join(filter(None, (str(subject), unlisted, *reasons))))


def by_topic(entries: Iterable[tuple[TopicPartition, tuple[Any, ...]]]) -> list[tuple[str, list[tuple[Any, ...]]]]:
    """Group the partitions of a request, each with its details, under their topics."""
    topics = defaultdict(list)
    for place, details in entries:
        topics[place.topic].append((place.partition, *details))
    return list(topics.items())


def numbers_by_topic(places: Iterable[TopicPartition]) -> list[tuple[str, list[int]]]:
    return [(topic, [number for (number,) in rows]) for topic, rows in by_topic((place, ()) for place in places)]
