"""Finding one id in the `pending` changelog, with no worker needed."""

from aiokafka import TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from msgspec import msgpack

from reweigh.streams.config import Config
from reweigh.streams.core import cases
from reweigh.streams.core.intake import partitions_of
from reweigh.streams.core.layouts import NOTE
from reweigh.streams.core.life import Case
from reweigh.streams.core.shelves import Changes, Notes, encode
from reweigh.streams.kafka.changelog import CHANGES, read_batches
from reweigh.streams.kafka.connection import connected, patiently
from reweigh.streams.kafka.reader import Reader
from reweigh.streams.kafka.topics import partition_counts


@patiently
async def find_case(config: Config, key: bytes) -> tuple[Case, list[bytes]]:
    """Return what is held for an id, and the layouts that its receipts refer to. Reads one whole partition."""
    async with connected(config, AIOKafkaAdminClient) as admin:
        partitions = (await partition_counts(admin)).get(config.topic("pending"))
    if not partitions:
        return Case(), []
    place = TopicPartition(config.topic("pending"), partitions_of([key], partitions).item())
    case_key, layouts_key = cases.PREFIX + key, Notes.PREFIX + NOTE.encode()
    found: Changes = dict.fromkeys((case_key, layouts_key))
    async with connected(config, Reader, partition_bytes=8 << 20) as reader:
        start, end = (await reader.bounds([place]))[place]
        async for batch, _ in read_batches(reader, place, start, end):
            if any(encode(name) in batch for name in found):  # far quicker than decoding every batch
                changes = CHANGES.decode(batch)
                found |= {name: changes[name] for name in found if name in changes}
    case, layouts = found[case_key], found[layouts_key]
    if not case:
        return Case(), []
    return cases.decode_case(case, config.outputs), msgpack.decode(layouts) if layouts else []
