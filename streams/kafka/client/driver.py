"""Faust, fitted to batches. All use of Faust's private API is here, and both it and aiokafka are pinned.

Faust keeps the consumer group, runs the agents, and writes the weights table to its changelog. It fetches nothing.
Each stage polls its own topics, and `deliver` hands the agent a whole poll as one event. The learner reads the table
back itself, because Faust's recovery can wait for ever on a changelog, and holds up every agent while it does.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from typing import Any

import faust
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaError, RebalanceInProgressError, for_code
from aiokafka.protocol.commit import OffsetCommitRequest, OffsetFetchRequest
from aiokafka.protocol.group import HeartbeatRequest
from aiokafka.structs import OffsetAndMetadata
from faust.assignor.client_assignment import ClientAssignment
from faust.assignor.partition_assignor import PartitionAssignor
from faust.tables.manager import TableManager
from faust.transport.drivers import aiokafka as stock
from faust.types import TP, Message

from reweigh.streams.config import Config
from reweigh.streams.kafka.client.assignor import share_out
from reweigh.streams.kafka.client.connection import REQUEST_TIMEOUT_MS, TROUBLE, client_options, raise_if_forbidden
from reweigh.streams.kafka.client.protocol import Throttle, broker_error, by_topic
from reweigh.streams.kafka.client.reader import METADATA_AGE_MS

SESSION_TIMEOUT_MS = 8000
"""How long a dead worker keeps its partitions. Brokers refuse less than 6 s by default."""
HEARTBEAT_MS = 1000


class PassThrough(faust.Schema):
    def loads_key(self, app: Any, message: Any, **_: Any) -> Any:
        return message.key

    def loads_value(self, app: Any, message: Any, **_: Any) -> Any:
        return message.value


class EvenAssignor(PartitionAssignor):
    def _perform_assignment(self, cluster: Any, member_metadata: Any) -> Any:
        members = {worker: self._get_client_metadata(metadata) for worker, metadata in member_metadata.items()}
        self._update_member_urls(members)
        weights = self.app.config.topic("weights")
        readers = {worker: set(metadata.subscription) - {weights} for worker, metadata in member_metadata.items()}
        counts = {topic: len(cluster.partitions_for_topic(topic) or ()) for topic in set().union(*readers.values())}
        shares = share_out(counts, readers, {worker: member.assignment.actives for worker, member in members.items()})
        assignments = {worker: ClientAssignment(actives=share, standbys={}) for worker, share in shares.items()}
        return self._protocol_assignments(assignments, {}, {}, {})


class GroupThread(stock.AIOKafkaConsumerThread):
    """Heartbeats go on in this thread whatever the agents do."""

    def _create_worker_consumer(self, transport: Any) -> Any:
        return AIOKafkaConsumer(
            **client_options(self.app.config),
            group_id=self.app.config.name,
            partition_assignment_strategy=[self.app.assignor],
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            session_timeout_ms=SESSION_TIMEOUT_MS,
            heartbeat_interval_ms=HEARTBEAT_MS,
            max_poll_interval_ms=2**31 - 1,  # a spare worker has nothing to poll, and must stay in the group
            metadata_max_age_ms=METADATA_AGE_MS,
            fetch_max_wait_ms=500,
            consumer_timeout_ms=1000,
            retry_backoff_ms=200,
        )

    async def on_partitions_assigned(self, assigned: set[TP], generation_id: int = 0) -> None:
        self._consumer.pause(*self._consumer.assignment())
        await super().on_partitions_assigned(assigned, generation_id)

    async def seek_to_committed(self) -> dict[TP, int]:
        return {}


class Consumer(stock.Consumer):
    def _new_consumer_thread(self) -> GroupThread:
        return GroupThread(self, loop=self.loop, beacon=self.beacon)

    async def verify_all_partitions_active(self) -> None:
        """Faust would take the paused partitions for stalled ones."""


class Producer(stock.Producer):
    throttle: Throttle | None = None

    def _new_producer(self, transactional_id: str | None = None) -> Any:
        producer = super()._new_producer(transactional_id)
        self.throttle = Throttle(producer.client)
        return producer

    def _settings_auth(self) -> dict[str, Any]:
        return client_options(self.app.config)

    async def flush(self) -> None:
        """Faust would hold up a rebalance until the weights are written, which a quota or an outage can put off."""

    async def send(
        self, topic: str, key: Any, value: Any, partition: Any, timestamp: Any, headers: Any, **options: Any
    ) -> Any:
        """Faust would crash on an outage. The learner writes its table again anyway, until it sees the write."""
        try:
            ack = await super().send(topic, key, value, partition, self.app.now(), headers, **options)
        except faust.exceptions.ProducerSendError as error:
            ack = asyncio.get_running_loop().create_future()
            ack.set_exception(error)
        ack.add_done_callback(_log_failed_write)
        return ack


def _log_failed_write(ack: asyncio.Future[Any]) -> None:
    if not ack.cancelled() and (error := ack.exception()):
        logging.getLogger("reweigh").warning("Could not write the weights, and will try again: %s", f"{error!r}"[:300])


class Transport(stock.Transport):
    Consumer = Consumer
    Producer = Producer


class Tables(TableManager):
    async def on_start(self) -> None:
        """As Faust's, without its second of waiting for tables that are declared late."""
        await self._update_channels()
        await self.recovery.start()


class App(faust.App):
    def __init__(self, config: Config, now: Callable[[], float]) -> None:
        self.config, self.now = config, now
        super().__init__(
            config.name,
            broker=[f"kafka://{broker}" for broker in client_options(config)["bootstrap_servers"]],
            store="memory://",
            web_enabled=False,
            topic_allow_declare=False,
            topic_disable_leader=True,
            table_standby_replicas=0,
            stream_recovery_delay=0,
            stream_wait_empty=False,
            broker_request_timeout=REQUEST_TIMEOUT_MS / 1000,
            broker_commit_interval=3600,  # the stages commit for themselves
            producer_metadata_max_age_ms=METADATA_AGE_MS,
            producer_max_request_size=2 << 20,
            PartitionAssignor=EvenAssignor,
            TableManager=Tables,
        )

    def _new_transport(self) -> Transport:
        return Transport(self.conf.broker_consumer, self)

    _new_producer_transport = _new_transport

    def _create_directories(self) -> None:
        """The table is in memory, and Faust would leave an empty folder wherever the worker started."""

    @property
    def is_throttled(self) -> bool:
        """Whether a write to the table would only queue behind a quota."""
        return bool(self.producer.throttle and self.producer.throttle.remaining)

    def batches(self, *topics: str) -> Any:
        """Declare the topics of an agent whose events are polls."""
        return self.topic(*topics, schema=PassThrough(), acks=False)

    async def deliver(self, place: TopicPartition, poll: object) -> None:
        """Hand a poll to the agent that reads this partition. Around a rebalance Faust may drop it."""
        if not self.rebalancing and TP(*place) in self.topics._tp_to_callback:
            message = Message(
                *place, 0, 0.0, 0, None, None, poll, None, 0, 0, generation_id=self.consumer_generation_id
            )
            await self.topics.on_message(message)


class Group:
    """This worker's membership of the consumer group."""

    def __init__(self, app: App) -> None:
        self._thread = app.consumer._thread
        self._in_doubt: tuple[str, int] | None = None

    async def confirmed(self) -> bool:
        """Whether the coordinator agrees, now, that the last assignment still stands."""
        try:
            return await self._ask(_heartbeat)
        except TROUBLE:
            return False

    async def committed(self, places: Iterable[TopicPartition]) -> dict[TopicPartition, OffsetAndMetadata]:
        return await self._ask(lambda consumer: fetch_committed(consumer._coordinator, places))

    async def commit(self, offsets: Mapping[TopicPartition, OffsetAndMetadata]) -> None:
        await self._ask(lambda consumer: self._commit(consumer._coordinator, offsets))

    async def check(self) -> None:
        """aiokafka stops coordinating after an unexpected error until someone collects it."""
        try:
            await self._ask(_collect_error)
        except TROUBLE as error:
            raise_if_forbidden(error)

    async def leave(self) -> None:
        """Hand the partitions on at once, instead of when the session times out."""
        with suppress(*TROUBLE):
            await self._ask(lambda consumer: consumer._coordinator.close())

    async def _commit(self, group: Any, offsets: Mapping[TopicPartition, OffsetAndMetadata]) -> None:
        """A commit that got no answer may yet arrive, and would undo a later one. So the next waits for a new
        generation of the group, in which the coordinator refuses the old one."""
        await group.ensure_coordinator_known()
        member = (group.member_id, group.generation)
        if member == self._in_doubt or group.generation < 0:
            raise RebalanceInProgressError("offsets are committed once this worker has joined the group again")
        topics, retention = by_topic(offsets.items()), OffsetCommitRequest.DEFAULT_RETENTION_TIME
        request = OffsetCommitRequest(group.group_id, group.generation, group.member_id, retention, topics)
        try:
            response = await group._send_req(request)
        except BaseException:
            self._in_doubt = member
            group.request_rejoin()
            raise
        for topic, answers in response.topics:
            for number, code in answers:
                if code:
                    raise broker_error(code, TopicPartition(topic, number))

    async def _ask(self, request: Callable[[Any], Awaitable[Any]]) -> Any:
        async def ask() -> Any:
            return await asyncio.wait_for(request(self._thread._consumer), REQUEST_TIMEOUT_MS / 1000)

        if self._thread._consumer is None or self._thread._consumer._coordinator is None:
            raise KafkaError("the worker has not joined the group yet")
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(ask(), self._thread.thread_loop))


async def fetch_committed(group: Any, places: Iterable[TopicPartition]) -> dict[TopicPartition, OffsetAndMetadata]:
    """aiokafka ignores the error code of the whole response, so to it a coordinator that has moved, or is loading, has
    no offsets. Intake would then read its topics from the start, and predict forgotten events again."""
    await group.ensure_coordinator_known()
    wanted = [(topic, [place.partition for place in same]) for topic, same in groupby(sorted(places), itemgetter(0))]
    response = await group._send_req(OffsetFetchRequest(group.group_id, wanted))
    rows = [(topic, *row) for topic, partitions in response.topics for row in partitions]
    for code in (response.error_code, *(row[-1] for row in rows)):
        if code:
            raise for_code(code)()
    return {
        TopicPartition(topic, number): OffsetAndMetadata(offset, note)
        for topic, number, offset, note, _ in rows
        if offset >= 0
    }


async def _heartbeat(consumer: Any) -> bool:
    group = consumer._coordinator
    response = await group._send_req(HeartbeatRequest(group.group_id, group.generation, group.member_id))
    return response.error_code == 0


async def _collect_error(consumer: Any) -> None:
    consumer._coordinator.check_errors()
