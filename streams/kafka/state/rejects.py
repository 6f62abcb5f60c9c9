"""Writing a ledger partition's rejects to their topic, exactly once, and apart from its predictions.

A transaction that has touched a partition with too few replicas cannot even be aborted, and blocks its producer until
the replicas are back. So the ledger only queues rejects in its store, and a second producer sends them. Each of its
transactions also commits how far the queue has been sent, as an offset of `pending` in the group `NAME-rejects`.
"""

import asyncio
from contextlib import suppress

from aiokafka import TopicPartition
from aiokafka.errors import UnknownTopicOrPartitionError

from reweigh.streams.core.ledger.reject_queue import RejectQueue
from reweigh.streams.kafka.agents.stage import Shared
from reweigh.streams.kafka.client.connection import TROUBLE
from reweigh.streams.kafka.client.writer import GroupOffset, Writer
from reweigh.streams.monitor.progress import first_and_latest
from reweigh.streams.store import DamagedStore

SEND_EVERY_S = 0.1
RETRY_S = 2.0


class RejectSender:
    def __init__(self, shared: Shared, number: int) -> None:
        self._shared, self._number = shared, number
        self._topic = self._group = shared.config.topic("rejects")
        self._pending = TopicPartition(shared.config.topic("pending"), number)
        self._writer: Writer | None = None
        self._task: asyncio.Task[None] | None = None

    def send(self, queue: RejectQueue) -> None:
        """Empty the queue in the background, unless that is already under way."""
        if self._task and self._task.done():
            finished, self._task = self._task, None
            finished.result()
        self._task = self._task or asyncio.create_task(self._empty(queue))

    async def close(self) -> None:
        if self._task:
            self._task.cancel()
        self._shared.vitals.rejects_refused.pop(self._number, None)
        await self._close_writer()

    async def _empty(self, queue: RejectQueue) -> None:
        refused, first_reason = self._shared.vitals.rejects_refused, None
        while True:
            try:
                was_any = await self._send_oldest(queue)
            except DamagedStore:
                raise
            except TROUBLE as error:
                reason = str(error) or repr(error)
                await self._close_writer()
                if first_reason:  # one failure is no news: any broker's restart can cause it
                    refused[self._number] = first_and_latest(first_reason, reason)
                    await asyncio.sleep(RETRY_S)
                first_reason = first_reason or reason
            else:
                refused.pop(self._number, None)
                first_reason = None
                if not was_any:
                    return
                await asyncio.sleep(SEND_EVERY_S)

    async def _send_oldest(self, queue: RejectQueue) -> bool:
        writer = self._writer or await self._start_writer(queue)
        rejects, end = queue.unsent()
        if rejects:
            topics = self._shared.upkeep.topics
            place = TopicPartition(self._topic, self._number % self._partitions())
            records = [reject.record(topics.record_bytes["rejects"], topics.rejects_compacted) for reject in rejects]
            await writer.commit({place: records}, GroupOffset(self._group, self._pending, end))
            queue.sent_to = end
        return bool(rejects)

    async def _start_writer(self, queue: RejectQueue) -> Writer:
        """Starting ends any earlier writer's transaction, so the offset that is read next is final."""
        shared = self._shared
        await shared.upkeep.refresh()
        self._partitions()  # asking for a missing topic would make some clusters create it
        writer = self._writer = shared.writer(
            shared.upkeep.topics.record_bytes["rejects"], f"{self._group}-{self._number}"
        )
        await writer.start([self._topic])
        queue.sent_to = max(queue.sent_to, await writer.committed(self._group, self._pending))
        return writer

    def _partitions(self) -> int:
        if not (count := self._shared.upkeep.topics.partitions["rejects"]):
            raise UnknownTopicOrPartitionError(f"{self._topic} does not exist, or may not be seen")
        return count

    async def _close_writer(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            with suppress(*TROUBLE):
                await writer.close()
