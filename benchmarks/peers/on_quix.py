"""The job on Quix Streams, exactly once, on RocksDB. Arguments: brokers, name, settings as JSON."""

import operator
import sys

import orjson
from quixstreams import Application
from quixstreams.models import Deserializer

from benchmarks.peers.job import FRESH, answers_in, learn, predict


class SharedKey(Deserializer):
    """Quix keeps state per key. Giving every record the same key keeps it per partition, at no cost."""

    def __call__(self, value, ctx):
        return b"all"


def handle(record, state):
    id_ = record["id"]
    first = state.get(id_)  # whichever came first: the answers or the label
    if "label" in record:
        if first is None:
            state.set(id_, record["label"])
        else:
            state.set("model", learn(state.get("model", FRESH), first, record["label"]))
            state.delete(id_)
        return None
    answers, model = answers_in(record), state.get("model", FRESH)
    if first is None:
        state.set(id_, answers)
    else:
        state.set("model", learn(model, answers, first))
        state.delete(id_)
    return predict(record, answers, model)


def build(brokers, name, settings):
    app = Application(
        brokers, consumer_group=name, auto_offset_reset="earliest", processing_guarantee="exactly-once", **settings
    )
    events = app.dataframe(app.topic(f"{name}-events", key_deserializer=SharedKey()))
    labels = app.dataframe(app.topic(f"{name}-labels", key_deserializer=SharedKey()))
    predictions = events.concat(labels).apply(handle, stateful=True).filter(bool)
    predictions.to_topic(app.topic(f"{name}-predictions", key_serializer="str"), key=operator.itemgetter("id"))
    return app


if __name__ == "__main__":
    build(sys.argv[1], sys.argv[2], orjson.loads(sys.argv[3])).run()
