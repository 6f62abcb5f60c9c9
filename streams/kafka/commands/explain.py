"""Finding one id in the `pending` changelog, with no worker needed."""

from aiokafka import TopicPartition
from aiokafka.admin import AIOKafkaAdminClient

from reweigh.experts.formats import encode
from reweigh.experts.lifecycle import JoinState
from reweigh.streams.config import Config
from reweigh.streams.core.intake.router import partitions_of
from reweigh.streams.core.ledger import join_states, layouts
from reweigh.streams.core.ledger.keyed_state import Changes, Metadata
from reweigh.streams.kafka.client.connection import connected, patiently
from reweigh.streams.kafka.client.reader import Reader
from reweigh.streams.kafka.client.topics import partition_counts
from reweigh.streams.kafka.state.changelog import CHANGES, read_batches


@patiently
async def find_join_state(config: Config, key: bytes) -> tuple[JoinState, list[bytes]]:
    """Return what is held for an id, and the layouts that its receipts refer to. Reads one whole partition."""
    async with connected(config, AIOKafkaAdminClient) as admin:
        partitions = (await partition_counts(admin)).get(config.topic("pending"))
    if not partitions:
        return JoinState(), []
    place = TopicPartition(config.topic("pending"), partitions_of([key], partitions).item())
    state_key, layouts_key = join_states.PREFIX + key, Metadata.PREFIX + layouts.NAME.encode()
    found: Changes = dict.fromkeys((state_key, layouts_key))
    async with connected(config, Reader, partition_bytes=8 << 20) as reader:
        start, end = (await reader.bounds([place]))[place]
        async for batch, _, _ in read_batches(reader, place, start, end):
            if any(encode(name) in batch for name in found):  # far quicker than decoding every batch
                changes = CHANGES.decode(batch)
                found |= {name: changes[name] for name in found if name in changes}
    state, known = found[state_key], found[layouts_key]
    if not state:
        return JoinState(), []
    return join_states.JoinStateFormat(config.outputs).decode(state), layouts.LAYOUTS.decode(known) if known else []
