"""Setting up a config's decoder and encoder, which takes the I/O that the core does not do."""

import asyncio
import logging

from reweigh.experts.errors import UsageError
from reweigh.experts.usercode import load_reference
from reweigh.streams.config import Config
from reweigh.streams.core.codecs.avro_predictions import prediction_schema
from reweigh.streams.core.codecs.decoding import Decoder
from reweigh.streams.core.codecs.fields import DecoderFunction
from reweigh.streams.core.codecs.formats.framing import Schemas
from reweigh.streams.core.codecs.predictions import PredictionEncoder
from reweigh.streams.registry.client import LoginFailed, RegistryClient, Unavailable
from reweigh.streams.registry.schemas import RETRY_S

log = logging.getLogger("reweigh")


def load_decoder(config: Config, schemas: Schemas | None = None) -> Decoder:
    """Load the functions that the config names as topics' decoders."""
    references = {config.events_topic: config.events.decoder}
    references |= {topic: config.labels.fields_of(topic).decoder for topic in config.label_topics}
    references |= {expert.topic: expert.decoder for expert in config.topic_experts.values()}
    functions = {topic: _function(config, topic, reference) for topic, reference in references.items() if reference}
    return Decoder(config, schemas, functions)


async def load_encoder(config: Config) -> PredictionEncoder:
    """For Avro, register the predictions' schema, waiting for as long as the registry is down."""
    if config.predictions.format != "avro" or not config.registry:
        return PredictionEncoder(config)
    client, failure = RegistryClient(config.registry, config.folder), None
    subject, schema = f"{config.topic('predictions')}-value", prediction_schema(config.target)
    while True:
        try:
            schema_id = await asyncio.to_thread(client.register, subject, schema)
        except LoginFailed as error:
            raise UsageError(str(error)) from None
        except Unavailable as error:
            if str(error) != failure:
                log.warning("Waiting to register the predictions' schema: %s", error)
            failure = str(error)
            await asyncio.sleep(RETRY_S)
        else:
            return PredictionEncoder(config, schema_id)


def _function(config: Config, topic: str, reference: str) -> DecoderFunction:
    try:
        function = load_reference(reference, config.folder)
    except UsageError as error:
        raise UsageError(f"the decoder of {topic}: {error}") from error.__cause__
    if not callable(function):
        raise UsageError(f"the decoder of {topic}: {reference} is not a function")
    return function
