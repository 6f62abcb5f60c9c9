"""The job on plain Faust, at least once, with in-memory tables. Arguments: brokers, name, settings as JSON."""

import asyncio
import sys

import faust
import orjson
import uvloop

from benchmarks.peers.job import FRESH, answers_in, learn, predict


class FastJson(faust.Codec):
    def _loads(self, data):
        return orjson.loads(data)

    def _dumps(self, value):
        return orjson.dumps(value)


def build(brokers, name, settings):
    faust.serializers.codecs.register("fast_json", FastJson())
    app = faust.App(
        name,
        broker=f"kafka://{brokers}",
        key_serializer="raw",
        value_serializer="fast_json",
        web_enabled=False,
        topic_partitions=4,
        **settings,
    )
    predictions = app.topic(f"{name}-predictions")
    waiting = app.Table("waiting")  # by id, whichever came first: the answers or the label
    models = app.Table("models")

    def join(id_, partition, answers, label):
        del waiting[id_]
        key = f"model-{partition}"
        models[key] = learn(models.get(key, FRESH), answers, label)

    @app.agent(app.topic(f"{name}-events"))
    async def on_events(events):
        async for event in events:
            record, answers = events.current_event.message, answers_in(event)
            prediction = predict(event, answers, models.get(f"model-{record.partition}", FRESH))
            if (label := waiting.get(event["id"])) is None:
                waiting[event["id"]] = answers
            else:
                join(event["id"], record.partition, answers, label)
            await predictions.send(key=record.key, value=prediction, partition=record.partition)

    @app.agent(app.topic(f"{name}-labels"))
    async def on_labels(labels):
        async for label in labels:
            if (answers := waiting.get(label["id"])) is None:
                waiting[label["id"]] = label["label"]
            else:
                join(label["id"], labels.current_event.message.partition, answers, label["label"])

    return app


if __name__ == "__main__":
    asyncio.set_event_loop(loop := uvloop.new_event_loop())
    # Above the info level, Faust's start-up spinner turns on debug logging, which would slow it unfairly.
    app = build(sys.argv[1], sys.argv[2], orjson.loads(sys.argv[3]))
    app.finalize()
    faust.Worker(app, loop=loop, loglevel="info").execute_from_commandline()
