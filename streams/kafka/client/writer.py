"""Writing whole batches of records, in order, and knowing that they arrived."""

import asyncio
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any

from aiokafka import AIOKafkaProducer, TopicPartition

from reweigh.streams.kafka.client.connection import TROUBLE

TRANSACTION_TIMEOUT_MS = 30_000

Record = tuple[bytes | None, bytes | None, list[tuple[str, bytes | None]]]
"""Key, value and headers."""


class Writer:
    """An idempotent producer. After any error it must be closed, and a new one started."""

    def __init__(self, options: dict[str, Any], batch_bytes: int, transactional_id: str | None = None) -> None:
        self._producer = AIOKafkaProducer(
            **options,
            enable_idempotence=True,
            transactional_id=transactional_id,
            transaction_timeout_ms=TRANSACTION_TIMEOUT_MS,
            max_batch_size=batch_bytes,
            retry_backoff_ms=100,
        )

    async def start(self, topics: Iterable[str]) -> None:
        """With a transactional id, this fences every earlier holder of it and ends their open transaction."""
        await self._producer.start()
        await self._producer.client.set_topics(list(topics))

    async def send(self, records: Mapping[TopicPartition, Sequence[Record]]) -> dict[TopicPartition, int]:
        """Return the offset that follows the last record in each partition.

        A partition's next batch waits for the ack of the one before, so that a failure never leaves a hole.
        """
        ends = {}
        for batches in zip_longest(*map(self._batches, records.values())):
            round_ = [(place, batch) for place, batch in zip(records, batches, strict=True) if batch]
            acks = [
                await self._producer.send_batch(batch, place.topic, partition=place.partition)
                for place, batch in round_
            ]
            for (place, batch), ack in zip(round_, await asyncio.gather(*acks), strict=True):
                ends[place] = ack.offset + batch.record_count()
        return ends

    async def commit(self, records: Mapping[TopicPartition, Sequence[Record]]) -> dict[TopicPartition, int]:
        """Write all the records or none. aiokafka would commit past a failed send, so every ack is awaited first."""
        await self._producer.begin_transaction()
        ends = await self.send(records)
        await self._producer.commit_transaction()
        return ends

    async def close(self) -> None:
        with suppress(*TROUBLE):
            await asyncio.wait_for(self._producer.stop(), 1)
        # While it holds records, a producer retries for ever; and nothing public stops it.
        if sender := self._producer._sender.sender_task:
            for _ in range(2):  # the first cancel only makes it wait for its requests
                sender.cancel()
                await asyncio.sleep(0)
        await self._producer.client.close()

    def _batches(self, records: Sequence[Record]) -> Iterator[Any]:
        """Fill each batch's compiled builder directly: its public `append` adds two Python calls to each record."""
        now, done = int(time.time() * 1000), 0
        while done < len(records):
            batch = self._producer.create_batch()
            append, count = batch._builder.append, 0
            for key, value, headers in records[done:]:
                if append(count, now, key, value, headers) is None:  # never for a batch's first record
                    break
                count += 1
            batch._relative_offset = count
            done += count
            yield batch
