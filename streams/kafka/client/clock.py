"""The brokers' time. Workers go by it, so that a machine whose own clock is wrong behaves like any other.

Kafka has no request for the time, but a broker stamps the marker that ends a transaction with its own clock. So the
clock commits a transaction that holds no record, and reads the marker. That needs no further topic or right, and holds
up no reader, as a transaction begins in a partition only with its first record.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any

from aiokafka import TopicPartition

from reweigh.streams.config import Config
from reweigh.streams.kafka.client.connection import TROUBLE, client_options, raise_if_forbidden
from reweigh.streams.kafka.client.reader import Reader
from reweigh.streams.kafka.client.writer import Writer

log = logging.getLogger("reweigh")

MEASURE_EVERY_S = 60
MEASURE_AGAIN_S = 2
"""After a measurement that failed, or was not precise."""
PRECISE_S = 1.0
READINGS = 8
"""When the offset has to change. The quickest of them sets it, within a few milliseconds."""
NOTABLE_SKEW_S = 5.0


class ClusterClock:
    """Monotonic time plus an offset. Await `start` before `now` is trusted, and keep `run` going beside it."""

    def __init__(self, config: Config, options: Callable[[], dict[str, Any]] | None = None) -> None:
        self._options = options or (lambda: client_options(config))
        self._place = TopicPartition(config.topic("routed"), 0)
        self._transactional_id = f"{config.name}-clock-{secrets.token_hex(8)}"
        self._offset = time.time() - time.monotonic()
        self._precise = self._skewed = False

    def now(self) -> float:
        """Seconds since 1970, as the brokers count them."""
        return time.monotonic() + self._offset

    async def start(self) -> None:
        """Return once the time is known, however long Kafka takes."""
        while True:
            try:
                return await self.measure()
            except TROUBLE as error:
                raise_if_forbidden(error)
                log.warning("Could not learn the time from Kafka, and will try again: %s", error)
                await asyncio.sleep(MEASURE_AGAIN_S)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(MEASURE_EVERY_S if self._precise else MEASURE_AGAIN_S)
            await self.start()

    async def measure(self) -> None:
        async with AsyncExitStack() as stack:
            reader, writer = Reader(**self._options()), Writer(self._options(), 0, self._transactional_id)
            stack.push_async_callback(reader.stop)
            stack.push_async_callback(writer.close)
            await reader.start()
            await writer.start([self._place.topic])
            offset = self._offset
            for _ in range(READINGS):
                _, end = (await reader.bounds([self._place]))[self._place]
                before = time.monotonic()
                await writer.mark(self._place)
                stamp = await reader.marker_time(self._place, end, writer.producer_id)
                self._adjust(stamp, before, time.monotonic())
                if self._offset == offset:
                    break

    def _adjust(self, stamp: float, before: float, after: float) -> None:
        """The broker's clock showed `stamp`, cut to the millisecond, between the monotonic times `before` and `after`.

        An offset that agrees with that is kept, so a right clock gains no noise. Otherwise the lowest offset that
        agrees is taken: a clock that is behind only delays expiry.
        """
        if not stamp - after <= self._offset <= stamp + 0.001 - before:
            self._offset = stamp - after
        self._precise = after - before < PRECISE_S
        skew, was_skewed = time.time() - self.now(), self._skewed
        self._skewed = abs(skew) > NOTABLE_SKEW_S
        if self._skewed and not was_skewed:
            direction = "ahead of" if skew > 0 else "behind"
            log.warning("This machine's clock is %.0f s %s Kafka's; going by Kafka's", abs(skew), direction)
