"""Finding one id in the `pending` changelog, with no worker needed."""

from aiokafka import TopicPartition
from aiokafka.admin import AIOKafkaAdminClient
from msgspec import msgpack

from reweigh.experts.lifecycle import JoinState
from reweigh.streams.config import Config
from reweigh.streams.core.intake.router import partitions_of
from reweigh.streams.core.ledger import join_states
from reweigh.streams.core.ledger.keyed_state import Changes, Metadata, encode
from reweigh.streams.core.ledger.layouts import NOTE
from reweigh.streams.kafka.client.connection import connected, patiently
from reweigh.streams.kafka.client.reader import Reader
from reweigh.streams.kafka.client.topics import partition_counts
from reweigh.streams.kafka.state.changelog import CHANGES, read_batches


@patiently
async def find_case(config: Config, key: bytes) -> tuple[JoinState, list[bytes]]:
    """Return what is held for an id, and the layouts that its receipts refer to. Reads one whole partition."""
    async with connected(config, AIOKafkaAdminClient) as admin:
        partitions = (await partition_counts(admin)).get(config.topic("pending"))
    if not partitions:
        return JoinState(), []
    place = TopicPartition(config.topic("pending"), partitions_of([key], partitions).item())
    case_key, layouts_key = join_states.PREFIX + key, Metadata.PREFIX + NOTE.encode()
    found: Changes = dict.fromkeys((case_key, layouts_key))
    async with connected(config, Reader, partition_bytes=8 << 20) as reader:
        start, end = (await reader.bounds([place]))[place]
        async for batch, _ in read_batches(reader, place, start, end):
            if any(encode(name) in batch for name in found):  # far quicker than decoding every batch
                changes = CHANGES.decode(batch)
                found |= {name: changes[name] for name in found if name in changes}
    case, layouts = found[case_key], found[layouts_key]
    if not case:
        return JoinState(), []
    return join_states.decode_case(case, config.outputs), msgpack.decode(layouts) if layouts else []
