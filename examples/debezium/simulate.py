"""Plays the systems round reweigh: writes simulated payments as Debezium would, and chargebacks, then reads scores."""

import json
import random
import sys
import tomllib
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

from confluent_kafka import Consumer, Producer
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

PAYMENTS = 600


def record(name, **fields):
    listed = [{"name": field, "type": kind} for field, kind in fields.items()]
    return {"type": "record", "name": name, "namespace": "shop.public.payments", "fields": listed}


ROW = record(
    "Value",
    txn_id="long",
    created_at={"type": "long", "connect.name": "io.debezium.time.MicroTimestamp"},
    amount={"type": "bytes", "logicalType": "decimal", "precision": 12, "scale": 2},
    country="string",
    status="string",
    model_score=["null", "double"],
    vendor_score=["null", "int"],
)
SOURCE = record("Source", connector="string", table="string", ts_ms="long")
ENVELOPE = record("Envelope", before=["null", ROW], after=["null", "Value"], source=SOURCE, op="string")
KEY = record("Key", txn_id="long")


def payments():
    """Yield each row, with the reason code of its chargeback if it gets one. Only the model's score means anything."""
    chance = random.Random(0)
    for number in range(1, PAYMENTS + 1):
        is_fraud = chance.random() < 0.1
        row = {
            "txn_id": number,
            "created_at": round(datetime.now(UTC).timestamp() * 1e6),
            "amount": Decimal(chance.randrange(100, 50_000)).scaleb(-2),
            "country": chance.choice(["DE", "FR"]),
            "status": "authorized",
            "model_score": chance.betavariate(6, 2) if is_fraud else chance.betavariate(1, 9),
            "vendor_score": chance.randrange(101),
        }
        disputed = chance.choice(["13.1", "4853"]) if chance.random() < 0.05 else None
        yield row, chance.choice(["10.4", "4837"]) if is_fraud else disputed


def write(config):
    registry, topic = SchemaRegistryClient(config["registry"]), config["events"]["topic"]
    to_key, to_value = (AvroSerializer(registry, json.dumps(schema)) for schema in (KEY, ENVELOPE))
    producer = Producer({"bootstrap.servers": config["kafka"]["brokers"], "enable.idempotence": True})

    def change(operation, before, after):
        row = after or before
        source = {"connector": "postgresql", "table": "payments", "ts_ms": row["created_at"] // 1000}
        envelope = {"before": before, "after": after, "source": source, "op": operation}
        key = to_key({"txn_id": row["txn_id"]}, SerializationContext(topic, MessageField.KEY))
        producer.produce(topic, to_value(envelope, SerializationContext(topic, MessageField.VALUE)), key)
        if operation == "d":
            producer.produce(topic, None, key)

    for row, reason_code in payments():
        change("c", None, row)
        change("u", row, row | {"status": "captured"})
        if row["txn_id"] % 100 == 0:
            change("d", row, None)
        if reason_code:
            chargeback = {"reason_code": reason_code, "received_at": f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC"}
            producer.produce(config["labels"]["topic"], json.dumps(chargeback), str(row["txn_id"]))
    producer.flush()


def read(config):
    topic, from_value = config["predictions"]["topic"], AvroDeserializer(SchemaRegistryClient(config["registry"]))
    settings = {"group.id": f"simulate-{random.random()}", "auto.offset.reset": "earliest"}
    consumer = Consumer(
        {"bootstrap.servers": config["kafka"]["brokers"], "isolation.level": "read_committed"} | settings
    )
    consumer.subscribe([topic])
    scores = []
    while len(scores) < PAYMENTS:
        if (message := consumer.poll(1)) is not None and not message.error():
            scores.append(from_value(message.value(), SerializationContext(topic, MessageField.VALUE)))
    consumer.close()
    return scores


if __name__ == "__main__":
    config = tomllib.loads(Path(sys.argv[1]).read_text())
    write(config)
    print(f"Wrote {PAYMENTS} payments. Waiting for their scores.", file=sys.stderr)
    for score in read(config):
        print(json.dumps(score))
