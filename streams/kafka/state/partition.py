"""One ledger partition on Kafka, and the order that makes it exactly once.

On taking the partition:
1. Start a producer whose transactional id names the partition. That fences the last owner.
2. Bring the store up to the changelog's end. For a warm standby copy, that is a few batches.
3. Read `routed` from the offset stored with that state.

For each batch:
4. In one transaction, write the predictions and outcomes, and the changed rows with the new offset.
5. Only then apply the same rows to the store. Rejects are among them, and `rejects.py` sends them on.

After any error nothing in memory is trusted, and the partition is taken again from step 1.
"""

import asyncio
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial

from aiokafka import TopicPartition

from reweigh.streams.core.intake.router import partitions_of
from reweigh.streams.core.ledger.ledger import Ledger, Transaction
from reweigh.streams.core.scoring import score
from reweigh.streams.core.topics.routed import ROUTED_BATCH
from reweigh.streams.kafka.agents.stage import Shared, log
from reweigh.streams.kafka.client.batches import Record
from reweigh.streams.kafka.client.connection import TROUBLE
from reweigh.streams.kafka.client.reader import Reader, Span
from reweigh.streams.kafka.state import changelog
from reweigh.streams.kafka.state.rejects import RejectSender
from reweigh.streams.kafka.state.replicas import Replica
from reweigh.streams.store import ChangelogPosition

WRITES_TO = ("predictions", "outcomes", "pending")
IDLE_COMMIT_S = 600
"""Watermarks alone need no commit, but `routed` is trimmed only as far as the last one."""


class LedgerPartition:
    ledger: Ledger

    def __init__(self, shared: Shared, number: int, replica: Replica) -> None:
        config = shared.config
        self.routed = TopicPartition(config.topic("routed"), number)
        self._pending = TopicPartition(config.topic("pending"), number)
        self._shared, self._number, self._store = shared, number, replica.store
        self.replica, self._rejects = replica, RejectSender(shared, number)
        self._topics = shared.upkeep.topics
        batch_bytes = min(self._topics.record_bytes[role] for role in WRITES_TO)
        self._writer = shared.writer(batch_bytes, f"{config.name}-ledger-{number}")
        self._committed_at = time.monotonic()

    async def take(self, restores: asyncio.Semaphore) -> int:
        """Return the offset of `routed` to read from."""
        config, vitals = self._shared.config, self._shared.vitals
        await self._writer.start(map(config.topic, WRITES_TO))
        async with restores:
            began, reader = time.monotonic(), Reader(4 << 20, **self._shared.client_options())
            try:
                await reader.start()
                changelog_start = await changelog.restore(reader, self._pending, self._store)
                start, end = (await reader.bounds([self.routed]))[self.routed]
            finally:
                await reader.stop()
        partitions, outcome_bytes = self._topics.partitions["routed"], self._topics.record_bytes["outcomes"]
        self.ledger = Ledger(config, self._store, self._number, partitions, outcome_bytes)
        position = self.ledger.position
        if position.needed_from < changelog_start:
            await self._shared.stop_for_loss(self._pending.topic)
        if not start <= position.routed <= end:
            await self._shared.stop_for_loss(self.routed.topic)
        seconds = time.monotonic() - began
        vitals.restores += 1
        vitals.restore_seconds += seconds
        vitals.pending[self._number] = position.tally.pending
        log.info("Took ledger partition %d: %d pending events, %.1f s", self._number, position.tally.pending, seconds)
        return position.routed

    async def handle(self, span: Span) -> None:
        batches = [ROUTED_BATCH.decode(record.value) for record in span.records]
        self._send_rejects()
        if not self.ledger.hear_time(batches) and time.monotonic() - self._committed_at < IDLE_COMMIT_S:
            self.replica.give_back_disk()
            return
        identity, offset = self._store.position.identity, self._store.position.offset
        transaction = self.ledger.apply(batches, partial(score, self._shared.following.weights), span.end, offset)
        ends = await self._writer.commit(self._records(transaction, identity))
        self._store.write(transaction.changes, ChangelogPosition(identity, ends[self._pending]))
        self._committed_at = time.monotonic()
        self._shared.upkeep.needed_from |= {self.routed: span.end, self._pending: self.ledger.position.needed_from}
        self._count(transaction)
        self._send_rejects()

    async def close(self) -> None:
        self._shared.vitals.pending.pop(self._number, None)
        self._shared.vitals.held_rejects.pop(self._number, None)
        await self._rejects.close()
        with suppress(*TROUBLE):
            await self._writer.close()

    def _send_rejects(self) -> None:
        held = self._shared.vitals.held_rejects[self._number] = self.ledger.position.tally.held_rejects
        if held:
            self._rejects.send(self.ledger.rejects)

    def _records(self, transaction: Transaction, identity: bytes) -> dict[TopicPartition, list[Record]]:
        topic, counts, limits = self._shared.config.topic, self._topics.partitions, self._topics.record_bytes
        records: dict[TopicPartition, list[Record]] = defaultdict(list)
        predictions: list[Record] = []
        ids: list[bytes] = []
        for part in transaction.predictions:
            predictions += self._shared.encoder.records(part)
            ids += part.events.key
        for replies in transaction.replies:
            predictions += self._shared.encoder.records_of_replies(replies.key, replies.json, replies.echo)
            ids += replies.key
        keyed_by_id = self._shared.config.predictions.key == "id"
        if keyed_by_id and counts["predictions"] == counts["routed"]:  # routing made the same choice already
            records[TopicPartition(topic("predictions"), self._number)] = predictions
        else:
            places = [TopicPartition(topic("predictions"), number) for number in range(counts["predictions"])]
            keys = [key or id_ for (key, _, _), id_ in zip(predictions, ids, strict=True)]
            for number, record in zip(partitions_of(keys, len(places)).tolist(), predictions, strict=True):
                records[places[number]].append(record)
        records[TopicPartition(topic("outcomes"), 0)] = [(None, value, []) for value in transaction.outcomes]
        records[self._pending] = changelog.to_records(identity, transaction.changes, limits["pending"])
        return records

    def _count(self, transaction: Transaction) -> None:
        vitals = self._shared.vitals
        vitals.pending[self._number] = self.ledger.position.tally.pending
        if transaction.rejects:
            vitals.rejects.update(reject.reason for reject in transaction.rejects)
        vitals.predictions += sum(map(len, transaction.replies))
        for predictions in transaction.predictions:
            vitals.predictions += len(predictions)
            vitals.observe_answers(predictions.events.answers)
            vitals.latency.observe(self._shared.clock.now() - predictions.events.stamp)
        for delays in transaction.label_delays:
            if len(delays):
                vitals.label_delay.observe(delays)
