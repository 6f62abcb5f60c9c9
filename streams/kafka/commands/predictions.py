"""Reading predictions as a downstream application would."""

from collections.abc import AsyncGenerator
from typing import Any

import orjson
from aiokafka import AIOKafkaConsumer

from reweigh.streams.config import Config
from reweigh.streams.kafka.client.connection import connected


async def follow_predictions(config: Config) -> AsyncGenerator[dict[str, Any], None]:
    """Yield every committed prediction, from the first, and wait for more."""
    options = {"isolation_level": "read_committed", "auto_offset_reset": "earliest"}
    async with connected(config, AIOKafkaConsumer, **options) as consumer:
        consumer.subscribe([config.topic("predictions")])
        async for record in consumer:
            yield orjson.loads(record.value)
