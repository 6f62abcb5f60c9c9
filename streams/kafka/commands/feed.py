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


class Pair(NamedTuple):
    """An event and its label, as JSON. Either may be empty, and is then not sent."""

    key: bytes
    event: bytes
    label: bytes


@dataclass
class Sent:
    """What Kafka has acknowledged so far."""

    events: int = 0
    labels: int = 0

    def __str__(self) -> str:
        return f"{self.events:,} events and {self.labels:,} labels"


class Feed:
    """Sends `rate` pairs a second, or as many as Kafka takes, and each label `delay` seconds after its event."""

    def __init__(self, config: Config, delay: float, rate: float | None) -> None:
        self.config, self.delay, self.rate = config, delay, rate
        self.sent = Sent()
        self._labels: deque[tuple[float, bytes, bytes]] = deque()
        self._failure: BaseException | None = None

    async def send_until_stopped(self, pairs: Iterable[Pair]) -> bool:
        """Return False if SIGINT or SIGTERM came first."""
        sending = asyncio.create_task(self.send(pairs))
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, sending.cancel)
        with suppress(asyncio.CancelledError):
            await sending
        return not sending.cancelled()

    async def send(self, pairs: Iterable[Pair]) -> None:
        """Return once every event and label is acknowledged. A pair is drawn only when the one before it has gone."""
        await ensure_topics(self.config)
        options = {"enable_idempotence": True, "linger_ms": 5, "max_batch_size": BATCH_BYTES}
        async with connected(self.config, AIOKafkaProducer, **options) as producer:
            start = time.monotonic()
            for count, (key, event, label) in enumerate(pairs, 1):
                if event:
                    await self._put(producer, self.config.events_topic, key, event)
                if label:
                    self._labels.append((time.monotonic() + self.delay, key, label))
                await self._send_labels_until(producer, start + count / self.rate if self.rate else time.monotonic())
            if self._labels:
                await self._send_labels_until(producer, self._labels[-1][0])
            await producer.flush()
            await asyncio.sleep(0)  # lets the last acknowledgements be counted
            self._check()

    async def _send_labels_until(self, producer: Any, moment: float) -> None:
        while self._labels and self._labels[0][0] <= moment:
            due, key, label = self._labels.popleft()
            await _sleep_until(due)
            await self._put(producer, self.config.label_topics[0], key, label)
        await _sleep_until(moment)

    async def _put(self, producer: Any, topic: str, key: bytes, value: bytes) -> None:
        self._check()
        (await producer.send(topic, value, key)).add_done_callback(self._count)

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
