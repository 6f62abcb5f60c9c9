"""Creating and checking an ensemble's topics."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import dataclass
from typing import Any

from aiokafka import TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import TopicAlreadyExistsError, for_code

from reweigh.experts.errors import StateError, UsageError
from reweigh.streams.config import INTERNAL_TOPICS, Config
from reweigh.streams.kafka.client.connection import connected, patiently
from reweigh.streams.kafka.client.reader import Reader

MAX_RECORD_BYTES = 1_000_000
MIN_RECORD_BYTES = 16_384
BATCH_OVERHEAD = 512

KEPT_UNTIL_DELETED = {"cleanup.policy": "delete", "retention.ms": "-1", "retention.bytes": "-1"}
"""Kafka's retention would delete live rows. Instead each reader deletes what no restore can need."""
REQUIRED = dict.fromkeys(("routed", "pending", "outcomes"), KEPT_UNTIL_DELETED) | {
    "weights": {"cleanup.policy": "compact"}
}
ADVISED = dict.fromkeys(("routed", "pending", "outcomes"), {"segment.bytes": str(64 << 20)}) | {  # noqa: RUF024
    "weights": {"segment.bytes": str(2 << 20), "min.cleanable.dirty.ratio": "0.1", "delete.retention.ms": "3600000"}
}
"""Disk is given back, and compaction runs, a whole segment at a time."""


@dataclass(frozen=True)
class Topics:
    """The topics that reweigh writes to, by role."""

    partitions: dict[str, int]
    record_bytes: dict[str, int]
    """The most that one record, or one batch of them, may take."""


def start_over(config: Config) -> str:
    topics = ", ".join(map(config.topic, INTERNAL_TOPICS))
    return (
        f"Restore it from a backup; or, to go on without the pending events and the weights, stop all workers, delete"
        f" {topics}, and start them again"
    )


async def partition_counts(admin: Any) -> dict[str, int]:
    """Ask about all topics, as asking about one by name makes some clusters create it."""
    return {topic["topic"]: len(topic["partitions"]) for topic in await admin.describe_topics() if topic["partitions"]}


@patiently
async def ensure_topics(config: Config) -> Topics:
    """Create what is missing, with the cluster's own replication factor, and check what exists."""
    async with connected(config, AIOKafkaAdminClient) as admin:
        counts = await partition_counts(admin)
        wanted = _wanted(config, counts)
        if missing := [topic for topic in wanted if topic.name not in counts]:
            await _check_nothing_is_lost(config, counts)
            await _create(config, admin, missing)
            for _ in range(100):  # each broker learns of them a moment after the controller
                counts = await partition_counts(admin)
                if all(topic.name in counts for topic in wanted):
                    break
                await asyncio.sleep(0.1)
            else:
                raise UsageError(f"the topics of {config.name} cannot be seen; grant Describe on them")
        return await describe(config, admin, counts)


async def describe(config: Config, admin: Any, counts: dict[str, int]) -> Topics:
    roles = {config.topic(role): role for role in ("predictions", "rejects", *INTERNAL_TOPICS)}
    partitions = {role: counts.get(topic, 0) for topic, role in roles.items()}
    record_bytes = dict.fromkeys(roles.values(), MAX_RECORD_BYTES - BATCH_OVERHEAD)
    for role, count in {"outcomes": 1, "weights": 1, "pending": partitions["routed"]}.items():
        if partitions[role] != count:
            problem = f"{config.topic(role)} has {partitions[role]} partitions, but must have {count}"
            raise StateError(f"{problem}. {start_over(config)}")
    for response in await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, name) for name in roles]):
        for _, _, _, topic, entries in response.resources:
            settings = {entry[0]: entry[1] for entry in entries}  # empty without the right to DescribeConfigs
            limit = int(settings.get("max.message.bytes", MAX_RECORD_BYTES))
            if limit < MIN_RECORD_BYTES:
                raise UsageError(f"raise max.message.bytes of the topic {topic} to at least {MIN_RECORD_BYTES}")
            record_bytes[roles[topic]] = min(limit, MAX_RECORD_BYTES) - BATCH_OVERHEAD
            for key, value in REQUIRED.get(roles[topic], {}).items():
                if settings.get(key, value) != value:
                    raise UsageError(f"Kafka could delete live rows from the topic {topic}; set {key}={value} on it")
    return Topics(partitions, record_bytes)


def _wanted(config: Config, counts: dict[str, int]) -> list[NewTopic]:
    ledgers = counts.get(config.topic("routed")) or counts.get(config.topic("pending")) or config.kafka.partitions
    public = (*config.input_topics, config.topic("predictions"), config.topic("rejects"))
    topics = [NewTopic(name, config.kafka.partitions, 1) for name in public]
    for role, partitions in {"routed": ledgers, "pending": ledgers, "outcomes": 1, "weights": 1}.items():
        topics.append(NewTopic(config.topic(role), partitions, 1, topic_configs=REQUIRED[role] | ADVISED[role]))
    for topic in topics:
        topic.replication_factor = -1  # the cluster's default, which NewTopic will not take as an argument
    return topics


async def _check_nothing_is_lost(config: Config, counts: dict[str, int]) -> None:
    """Making one internal topic anew beside others that are in use would look like an empty history."""
    internal = [config.topic(role) for role in INTERNAL_TOPICS]
    present = [TopicPartition(topic, number) for topic in internal for number in range(counts.get(topic, 0))]
    if not present or all(topic in counts for topic in internal):
        return
    async with AsyncExitStack() as stack:
        reader = await stack.enter_async_context(connected(config, Reader))
        if any(end for _, end in (await reader.bounds(present)).values()):
            # They may have been created, and used, by another worker just now.
            counts = await partition_counts(await stack.enter_async_context(connected(config, AIOKafkaAdminClient)))
            if gone := [topic for topic in internal if topic not in counts]:
                raise StateError(f"the topic {gone[0]} is gone. {start_over(config)}")


async def _create(config: Config, admin: Any, topics: list[NewTopic]) -> None:
    response = await admin.create_topics(topics)
    refused = {
        name: for_code(code).__name__
        for name, code, *_ in response.topic_errors
        if code not in (0, TopicAlreadyExistsError.errno)
    }
    if refused:
        brokers = config.kafka.brokers.replace(" ", "")
        commands = [
            f"  kafka-topics.sh --bootstrap-server {brokers} --create --topic {topic.name}"
            f" --partitions {topic.num_partitions}"
            + "".join(f" --config {key}={value}" for key, value in topic.topic_configs.items())
            for topic in topics
            if topic.name in refused
        ]
        reason = ", ".join(sorted(set(refused.values())))
        raise UsageError("\n".join([f"Kafka would not create these topics ({reason}). Have them created:", *commands]))
