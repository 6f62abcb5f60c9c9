"""Writing rejects so that their topic never holds up a prediction.

Rejects share a transaction with predictions. Once one such transaction has failed, every ledger partition on the worker
holds its rejects in its store instead. Each then tries them in the background, in a transaction that it aborts, until
the topic takes them. Only the ledger's own transaction ever commits a reject, so each is still written exactly once.
"""

import asyncio
from itertools import chain

from aiokafka import TopicPartition

from reweigh.streams.core.ledger.held_rejects import HeldRejects
from reweigh.streams.core.ledger.rejects import Reject
from reweigh.streams.kafka.agents.stage import Shared
from reweigh.streams.kafka.client.connection import TROUBLE
from reweigh.streams.kafka.client.writer import Record

TRY_EVERY_S = 5.0


class RejectsTopic:
    def __init__(self, shared: Shared) -> None:
        self._shared, self._name = shared, shared.config.topic("rejects")
        self._refused: set[int] = set()
        """Ledger partitions that must hold their rejects."""
        self._trials: dict[int, asyncio.Task[None]] = {}

    def records(self, number: int, rejects: list[Reject]) -> dict[TopicPartition, list[Record]]:
        topics = self._shared.upkeep.topics
        place = TopicPartition(self._name, number % max(topics.partitions["rejects"], 1))
        return {place: [reject.record(topics.record_bytes["rejects"], topics.rejects_compacted) for reject in rejects]}

    def suspect(self) -> None:
        self._refused = set(range(self._shared.upkeep.topics.partitions["routed"]))

    def opened(self, number: int, held: HeldRejects) -> None:
        if len(held):
            self._refused.add(number)

    def check(self, number: int, held: HeldRejects) -> None:
        """Before each batch, tell the ledger whether to hold its rejects."""
        held.is_refused = number in self._refused
        self._shared.vitals.held_rejects[number] = len(held)
        if (trial := self._trials.get(number)) and trial.done():
            self._trials.pop(number).result()
        if held.is_refused and len(held) and number not in self._trials:
            self._trials[number] = asyncio.create_task(self._try(number, list(chain(*held.oldest().values()))))

    def closed(self, number: int) -> None:
        if trial := self._trials.pop(number, None):
            trial.cancel()
        self._shared.vitals.held_rejects.pop(number, None)
        self._shared.vitals.rejects_refused.pop(number, None)

    async def _try(self, number: int, rejects: list[Reject]) -> None:
        while reason := await self._refusal(number, rejects):
            self._shared.vitals.rejects_refused[number] = reason
            await asyncio.sleep(TRY_EVERY_S)
        self._shared.vitals.rejects_refused.pop(number, None)
        self._refused.discard(number)

    async def _refusal(self, number: int, rejects: list[Reject]) -> str | None:
        shared = self._shared
        try:
            await shared.upkeep.refresh()
            topics = shared.upkeep.topics
            if not topics.partitions["rejects"]:  # writing to it would make some clusters create it
                return f"the topic {self._name} does not exist, or may not be seen"
            writer = shared.writer(topics.record_bytes["rejects"], f"{shared.config.name}-rejects-{number}")
            try:
                await writer.start([self._name])
                await writer.try_out(self.records(number, rejects))
            finally:
                await writer.close()
        except TROUBLE as error:
            return str(error) or repr(error)
        return None
