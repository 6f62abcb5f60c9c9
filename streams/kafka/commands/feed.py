"""Sending events at a pace, and each one's label a while later."""

import asyncio
import signal
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from aiokafka import AIOKafkaProducer

from reweigh.streams.config import Config
from reweigh.streams.kafka.client.connection import connected
from reweigh.streams.kafka.client.topics import ensure_topics

BATCH_BYTES = 64_000


class FeedRecord(NamedTuple):
    topic: str
    key: bytes | None
    value: bytes
    headers: list[tuple[str, bytes]]


class FeedStep(NamedTuple):
    """An event to send now, and a label to send after the delay."""

    event: FeedRecord | None
    label: FeedRecord | None


@dataclass
class Sent:
    """What Kafka has acknowledged so far."""

    events: int = 0
    labels: int = 0

    def __str__(self) -> str:
        return f"{self.events:,} events and {self.labels:,} labels"


class Feed:
    """Sends `rate` steps a second, or as many as Kafka takes, and each label `delay` seconds after its event."""

    def __init__(self, config: Config, delay: float, rate: float | None) -> None:
        self.config, self.delay, self.rate = config, delay, rate
        self.sent = Sent()
        self._labels: deque[tuple[float, FeedRecord]] = deque()
        self._failure: BaseException | None = None

    async def send_until_stopped(self, steps: Iterable[FeedStep]) -> bool:
        """Return False if SIGINT or SIGTERM came first."""
        sending = asyncio.create_task(self.send(steps))
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, sending.cancel)
        with suppress(asyncio.CancelledError):
            await sending
        return not sending.cancelled()

    async def send(self, steps: Iterable[FeedStep]) -> None:
        """Return once every event and label is acknowledged. A step is drawn only when the one before it has gone."""
        await ensure_topics(self.config)
        options = {"enable_idempotence": True, "linger_ms": 5, "max_batch_size": BATCH_BYTES}
        async with connected(self.config, AIOKafkaProducer, **options) as producer:
            start = time.monotonic()
            for count, (event, label) in enumerate(steps, 1):
                if event:
                    await self._put(producer, event)
                if label:
                    self._labels.append((time.monotonic() + self.delay, label))
                await self._send_labels_until(producer, start + count / self.rate if self.rate else time.monotonic())
            if self._labels:
                await self._send_labels_until(producer, self._labels[-1][0])
            await producer.flush()
            await asyncio.sleep(0)  # lets the last acknowledgements be counted
            self._check()

    async def _send_labels_until(self, producer: Any, moment: float) -> None:
        while self._labels and self._labels[0][0] <= moment:
            due, label = self._labels.popleft()
            await _sleep_until(due)
            await self._put(producer, label)
        await _sleep_until(moment)

    async def _put(self, producer: Any, record: FeedRecord) -> None:
        self._check()
        delivery = await producer.send(record.topic, record.value, record.key, headers=record.headers)
        delivery.add_done_callback(self._count)

    def _count(self, delivery: asyncio.Future[Any]) -> None:
        if delivery.cancelled():
            return
        if failure := delivery.exception():
            self._failure = failure
        elif delivery.result().topic == self.config.events_topic:
            self.sent.events += 1
        else:
            self.sent.labels += 1

    def _check(self) -> None:
        if self._failure:
            raise self._failure


async def _sleep_until(moment: float) -> None:
    while (wait := moment - time.monotonic()) > 0:
        await asyncio.sleep(wait)
