"""Writing whole batches of records, in order, and knowing that they arrived.

One rule keeps transactions whole: a request that got no answer ends the writer. That request may still be on its way,
and nothing in it says which transaction it belongs to but the producer's epoch. Were it sent again, as aiokafka's
producer would, the late first copy of an `EndTxn` could commit the next transaction halfway (KIP-890). The next writer
starts under a new epoch, after which brokers refuse whatever the old one left in flight.

A request that the broker answered with a passing error is no longer in flight, so it is sent again.
"""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from itertools import zip_longest
from typing import Any, NamedTuple, TypeVar

from aiokafka import AIOKafkaClient, TopicPartition, errors
from aiokafka.client import ConnectionGroup, CoordinationType
from aiokafka.protocol.commit import OffsetFetchRequest
from aiokafka.protocol.coordination import FindCoordinatorRequest
from aiokafka.protocol.transaction import (
    AddOffsetsToTxnRequest,
    AddPartitionsToTxnRequest,
    EndTxnRequest,
    InitProducerIdRequest,
    TxnOffsetCommitRequest,
)

from reweigh.streams.kafka.client.batches import ProducerState, Record, RecordBatch, write_batch
from reweigh.streams.kafka.client.connection import REQUEST_TIMEOUT_MS
from reweigh.streams.kafka.client.protocol import Produce, Throttle, broker_error, by_topic, numbers_by_topic

TRANSACTION_TIMEOUT_MS = 120_000
"""Long enough to wait out a quota. A dead worker's transaction ends sooner: its successor aborts it."""
REPLICATION_TIMEOUT_MS = REQUEST_TIMEOUT_MS - 2000
"""A leader that waits in vain for its followers says so before the request is given up."""
FIRST_RETRY_S, LONGEST_RETRY_S = 0.002, 0.25
SEQUENCES = 1 << 31

Reply = TypeVar("Reply")


class GroupOffset(NamedTuple):
    group: str
    place: TopicPartition
    offset: int


class NoAnswer(ConnectionError):
    """A request was sent, and may or may not take effect."""


class Writer:
    """An idempotent producer. After any error it refuses all further work: close it, and start a new one.

    Records are stamped with `now()`. Calls from several tasks take turns.
    """

    def __init__(
        self,
        options: dict[str, Any],
        batch_bytes: int,
        transactional_id: str | None = None,
        now: Callable[[], float] = time.time,
    ) -> None:
        self.producer_id = self._epoch = -1
        self._client = AIOKafkaClient(**options)
        self._throttle = Throttle(self._client)
        self._batch_bytes, self._transactional_id, self._now = batch_bytes, transactional_id, now
        self._coordinator: int | None = None
        self._sequences: Counter[TopicPartition] = Counter()
        self._turn = asyncio.Lock()
        self._failed = False

    async def start(self, topics: Iterable[str]) -> None:
        """With a transactional id, this fences every earlier holder of it and ends their open transaction."""
        async with self._step():
            await self._client.bootstrap()
            await self._client.set_topics(list(topics))
            await self._retried(self._init_producer)

    async def send(self, records: Mapping[TopicPartition, Sequence[Record]]) -> dict[TopicPartition, int]:
        """Return the offset that follows the last record in each partition."""
        async with self._step():
            return await self._write(records)

    async def commit(
        self, records: Mapping[TopicPartition, Sequence[Record]], offset: GroupOffset | None = None
    ) -> dict[TopicPartition, int]:
        """As `send`, but write all the records, and the offset, or nothing."""
        return await self._transact([place for place in records if records[place]], records, offset)

    async def committed(self, group: str, place: TopicPartition) -> int:
        """Return a group's offset, or -1 if it has none."""

        async def fetch() -> int:
            response = await self._ask_group(group, OffsetFetchRequest(group, numbers_by_topic([place])))
            _check_group(response.error_code, group)
            ((_, ((_, offset, _, code),)),) = response.topics
            _check_group(code, group)
            return offset

        async with self._step():
            return await self._retried(fetch)

    async def mark(self, place: TopicPartition) -> None:
        """Commit a transaction that holds no record. The broker writes only its marker, which readers skip."""
        await self._transact([place], {})

    async def close(self) -> None:
        self._failed = True
        await self._client.close()

    @asynccontextmanager
    async def _step(self) -> AsyncIterator[None]:
        """A step that does not reach its end, even because it was cancelled, is this writer's last."""
        async with self._turn:
            if self._failed:
                raise errors.ProducerClosed("an earlier write failed")
            self._failed = True
            yield
            self._failed = False

    async def _transact(
        self,
        places: list[TopicPartition],
        records: Mapping[TopicPartition, Sequence[Record]],
        offset: GroupOffset | None = None,
    ) -> dict[TopicPartition, int]:
        if not places:
            return {}
        async with self._step():
            if wait := self._throttle.remaining:  # an open transaction would hold up readers meanwhile
                await asyncio.sleep(wait)
            await self._retried(lambda: self._add_partitions(places))
            ends = await self._write(records)
            if offset:
                await self._retried(lambda: self._commit_offset(offset))
            await self._retried(self._end_transaction)
            return ends

    async def _retried(self, attempt: Callable[[], Awaitable[Reply]]) -> Reply:
        """Repeat after passing errors, for as long as a request may take. `NoAnswer` is not one of them."""
        began, pause = time.monotonic(), FIRST_RETRY_S
        while True:
            try:
                return await attempt()
            except errors.KafkaError as error:
                busy = isinstance(error, errors.ConcurrentTransactions)  # the last one's markers are being written
                waited = time.monotonic() - max(began, self._throttle.ends_at)
                if not (busy or error.retriable) or waited > REQUEST_TIMEOUT_MS / 1000:
                    raise
                await asyncio.sleep(pause)
                pause = min(2 * pause, LONGEST_RETRY_S)
                if not busy:
                    self._coordinator = None
                    await self._client.force_metadata_update()

    async def _ask(self, node: int, request: Any, group: int = ConnectionGroup.DEFAULT) -> Any:
        try:
            return await self._client.send(node, request, group=group)
        except errors.NodeNotReadyError:  # nothing was sent
            raise
        except errors.KafkaError as error:
            name = type(request).__name__.removesuffix("Request")
            raise NoAnswer(f"broker {node} did not answer {name}: {error}") from None

    async def _ask_coordinator(self, request: Any) -> Any:
        """On a connection of its own, so that a quota on records does not keep a transaction open."""
        if self._coordinator is None:
            self._coordinator = await self._find_coordinator()
        return await self._ask(self._coordinator, request, ConnectionGroup.COORDINATION)

    async def _find_coordinator(self) -> int:
        node = self._client.get_random_node()
        if self._transactional_id is None:
            return node
        request = FindCoordinatorRequest(self._transactional_id, CoordinationType.TRANSACTION)
        response = await self._client.send(node, request)
        self._check(response.error_code)
        return response.coordinator_id

    def _check(self, code: int) -> None:
        if code:
            raise broker_error(code, self._transactional_id or "an idempotent producer")

    async def _init_producer(self) -> None:
        response = await self._ask_coordinator(InitProducerIdRequest(self._transactional_id, TRANSACTION_TIMEOUT_MS))
        self._check(response.error_code)
        self.producer_id, self._epoch = response.producer_id, response.producer_epoch

    async def _add_partitions(self, places: list[TopicPartition]) -> None:
        topics = numbers_by_topic(places)
        request = AddPartitionsToTxnRequest(self._transactional_id, self.producer_id, self._epoch, topics)
        for topic, answers in (await self._ask_coordinator(request)).errors:
            for number, code in answers:
                if code not in (0, errors.OperationNotAttempted.errno):  # then another partition has the reason
                    raise broker_error(code, TopicPartition(topic, number))

    async def _commit_offset(self, offset: GroupOffset) -> None:
        group, producer = offset.group, (self.producer_id, self._epoch)
        added = await self._ask_coordinator(AddOffsetsToTxnRequest(self._transactional_id, *producer, group))
        _check_group(added.error_code, group)
        topics = by_topic([(offset.place, (offset.offset, ""))])
        response = await self._ask_group(
            group, TxnOffsetCommitRequest(self._transactional_id, group, *producer, topics)
        )
        ((_, ((_, code),)),) = response.errors
        _check_group(code, group)

    async def _ask_group(self, group: str, request: Any) -> Any:
        find = FindCoordinatorRequest(group, CoordinationType.GROUP)
        found = await self._client.send(self._client.get_random_node(), find)
        _check_group(found.error_code, group)
        return await self._ask(found.coordinator_id, request, ConnectionGroup.COORDINATION)

    async def _end_transaction(self) -> None:
        request = EndTxnRequest(self._transactional_id, self.producer_id, self._epoch, True)
        self._check((await self._ask_coordinator(request)).error_code)

    async def _write(self, records: Mapping[TopicPartition, Sequence[Record]]) -> dict[TopicPartition, int]:
        """A partition's next batch waits for the ack of the one before, so that a failure never leaves a hole."""
        ends: dict[TopicPartition, int] = {}
        for batches in zip_longest(*(self._batches(place, own) for place, own in records.items())):
            unacked = {place: batch for place, batch in zip(records, batches, strict=True) if batch}
            await self._retried(lambda: self._produce(unacked, ends))  # noqa: B023 (awaited at once)
        return ends

    async def _produce(self, unacked: dict[TopicPartition, RecordBatch], ends: dict[TopicPartition, int]) -> None:
        """Send one batch to each partition. Those that are acknowledged move from `unacked` to `ends`."""
        leaders = defaultdict(list)
        for place, batch in unacked.items():
            leaders[self._leader(place)].append((place, (batch.data,)))
        requests = [
            self._ask(node, Produce(self._transactional_id, REPLICATION_TIMEOUT_MS, by_topic(batches)))
            for node, batches in leaders.items()
        ]
        failures: list[BaseException] = []
        for response in await asyncio.gather(*requests, return_exceptions=True):
            if isinstance(response, BaseException):
                failures.append(response)
                continue
            for topic, answers in response.topics:
                for number, code, offset, *details in answers:
                    place = TopicPartition(topic, number)
                    if code:
                        failures.append(broker_error(code, place, *_reasons(details)))
                    else:
                        ends[place] = offset + unacked.pop(place).size
        if failures:  # the worst decides whether to go on
            raise min(failures, key=lambda failure: getattr(failure, "retriable", False))

    def _leader(self, place: TopicPartition) -> int:
        node = self._client.cluster.leader_for_partition(place)
        if node in (None, -1):
            self._client.add_topic(place.topic)
            forbidden = place.topic in self._client.cluster.unauthorized_topics
            kind = errors.TopicAuthorizationFailedError if forbidden else errors.LeaderNotAvailableError
            raise broker_error(kind.errno, place)
        return node

    def _batches(self, place: TopicPartition, records: Sequence[Record]) -> Iterator[RecordBatch]:
        stamp, done, transactional = int(self._now() * 1000), 0, self._transactional_id is not None
        while done < len(records):
            producer = ProducerState(self.producer_id, self._epoch, transactional, self._sequences[place])
            batch = write_batch(records[done:], producer, stamp, self._batch_bytes)
            done += batch.size
            self._sequences[place] = (producer.sequence + batch.size) % SEQUENCES
            yield batch


def _check_group(code: int, group: str) -> None:
    if code:
        raise broker_error(code, f"the group {group}")


def _reasons(details: list[Any]) -> list[str | None]:
    """What a broker said of a batch that it refused: of its first bad record, or else of the whole."""
    record_errors, message = details[2:] or ([], None)
    return [record_errors[0][1] if record_errors else message]
