"""Users' records, decoded as a worker decodes them."""

import asyncio
import json
from pathlib import Path
from types import SimpleNamespace

from reweigh.streams.codecs import load_decoder
from reweigh.streams.registry.client import RegistryClient
from reweigh.streams.registry.schemas import SchemaCache


def record(value, key=None, **headers):
    """A value or key that is not bytes or None goes as JSON."""
    value, key = (
        part if part is None or isinstance(part, bytes) else json.dumps(part).encode() for part in (value, key)
    )
    headers = [(name, text.encode()) for name, text in headers.items()]
    return SimpleNamespace(offset=0, timestamp=1000, key=key, value=value, headers=headers)


def decoder_for(config, topic="t-events", records=()):
    """Return a decoder that has the schemas of these records."""

    async def fetched():
        cache = SchemaCache(RegistryClient(config.registry, Path()))
        decoder = load_decoder(config, cache.schemas)
        async with asyncio.timeout(120):
            while not cache.has(decoder.schema_ids(topic, records)):
                await asyncio.sleep(0.02)
        return decoder

    return asyncio.run(fetched()) if config.registry else load_decoder(config)


def events(config, *records):
    return decoder_for(config, "t-events", records).events(records)


def labels(config, *records, topic="t-labels"):
    """Return what each record came to: its id and label, a reason, or None if it was skipped."""
    sifted = decoder_for(config, topic, records).labels(topic, records)
    found = {at: error.reason for at, error in sifted.bad.items()}
    for row, at in enumerate(sifted.good):
        value = sifted.columns.value[row, 0]
        found[at] = (sifted.columns.key[row].decode(), None if value != value else value)
    return [found.get(at) for at in range(len(records))]


def reasons(sifted):
    return {at: error.reason for at, error in sifted.bad.items()}
