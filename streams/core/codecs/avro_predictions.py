"""Predictions as Avro, with the fields that they have in JSON.

The schema depends only on the task, so experts and carried fields come and go without a new version of it.
Columns fill a template, as for JSON; fastavro, writing a record at a time, would take longer than the rest of a worker.
The encoding is that of https://avro.apache.org/docs/1.12.0/specification/#binary-encoding.
"""

import struct
from collections.abc import Iterable, Mapping, Sequence
from io import BytesIO
from typing import Any

import fastavro
import msgspec
import numpy as np

from reweigh.experts.learning.steps import Floats
from reweigh.experts.task import Task
from reweigh.streams.core.codecs.formats.framing import frame
from reweigh.streams.core.codecs.models import models_column
from reweigh.streams.core.scoring import Predictions

SCALAR = ["null", "boolean", "long", "double", "string"]
"""Whatever a field of an event holds. A list, an object or a longer integer is written as its JSON."""
NULL, SECOND, END = b"\x00", b"\x02", b"\x00"
"""A union's first and second branches, and the end of a map or an array."""


def prediction_schema(task: Task) -> dict[str, Any]:
    vector: Any = "double"
    if task.width > 1:
        vector = {"type": "map", "values": "double"} if task.classes else {"type": "array", "items": "double"}

    def optional(name: str, type_: Any) -> dict[str, Any]:
        return {"name": name, "type": ["null", type_], "default": None}

    fields = [
        {"name": "id", "type": ["string", "long"]},
        {"name": "time", "type": SCALAR, "default": None},
        *(optional(name, vector) for name in ("prediction", "lower", "upper")),
        optional("decision", "string"),
        {"name": "experts", "type": {"type": "map", "values": ["null", vector]}},
        {"name": "weights", "type": {"type": "map", "values": "double"}},
        {"name": "version", "type": "long"},
        optional("models", {"type": "map", "values": "string"}),
        optional("event", {"type": "map", "values": SCALAR}),
    ]
    return {"type": "record", "name": "Prediction", "namespace": "reweigh", "fields": fields}


class AvroWriter:
    def __init__(self, task: Task, experts: Sequence[str], schema_id: int) -> None:
        self._task = task
        self._frame, self._schema = frame(schema_id), fastavro.parse_schema(prediction_schema(task))
        self._by_expert = _map_template(experts)

    def values(
        self, predictions: Predictions, decisions: Sequence[str | None] | None, carried: Sequence[bytes | None] | None
    ) -> list[bytes]:
        """`carried` has each event's fields as a JSON object."""
        events, weights = predictions.events, predictions.weights
        nulls = [NULL] * len(events)
        if (weights == weights[0]).all():
            shown_weights = [self._by_expert % tuple(_doubles(weights[0]))] * len(events)
        else:
            shown_weights = _fill(self._by_expert, *map(_doubles, weights.T))
        vectors = (predictions.prediction, predictions.lower, predictions.upper)
        return _fill(
            b"%b%%b%%b%%b%%b%%b%%b%b%%b%b%%b%%b"
            % (_literal(self._frame), self._by_expert, _literal(_long(predictions.version))),
            list(map(_id, events.key, events.id_is_number.tolist())),
            list(map(_scalar, events.time)),
            *(nulls if vector is None else self._vectors(vector) for vector in vectors),
            [NULL if name is None else SECOND + _string(name) for name in decisions] if decisions else nulls,
            *map(self._vectors, events.answers.swapaxes(0, 1)),
            shown_weights,
            models_column(events, _models, NULL),
            list(map(_event, carried)) if carried else nulls,
        )

    def from_json(self, prediction: bytes) -> bytes:
        """Write a prediction that `serve` has already given as JSON."""
        fields, stream = msgspec.json.decode(prediction), BytesIO()
        fields["id"], fields["time"] = _as_scalar(fields["id"]), _as_scalar(fields["time"])
        if fields.get("event"):
            fields["event"] = {name: _as_scalar(value) for name, value in fields["event"].items()}
        fastavro.schemaless_writer(stream, self._schema, fields)
        return self._frame + stream.getvalue()

    def _vectors(self, vectors: Floats) -> list[bytes]:
        """Write each as a union of null, which NaN stands for, and a number, an array or a map of the classes."""
        task = self._task
        if task.width == 1:
            tagged = np.empty(len(vectors), [("branch", "u1"), ("number", "<f8")])
            tagged["branch"], tagged["number"] = SECOND[0], vectors[:, 0]
            shown = tagged.view("V9").tolist()
        else:
            array = _literal(_long(task.width)) + b"%b" * task.width + END
            shown = _fill(SECOND + (_map_template(task.classes) if task.classes else array), *map(_doubles, vectors.T))
        for row in np.flatnonzero(np.isnan(vectors[:, 0])):
            shown[row] = NULL
        return shown


def _id(key: bytes, is_number: bool) -> bytes:
    return SECOND + _long(int(key)) if is_number and int(key) < 2**63 else NULL + _long(len(key)) + key


def _models(models: Mapping[str, str]) -> bytes:
    return SECOND + _map({name: _string(version) for name, version in models.items()})


def _event(carried: bytes | None) -> bytes:
    if carried is None:
        return NULL
    return SECOND + _map({name: _scalar(value) for name, value in msgspec.json.decode(carried).items()})


def _as_scalar(value: object) -> object:
    fits = not isinstance(value, dict | list) and (type(value) is not int or -(2**63) <= value < 2**63)
    return value if fits else msgspec.json.encode(value).decode()


def _scalar(value: object) -> bytes:
    """Write a value in its branch of `SCALAR`."""
    if type(value) is float:
        return struct.pack("<Bd", 6, value)
    match _as_scalar(value):
        case str(text):
            return b"\x08" + _string(text)
        case bool(flag):
            return SECOND + bytes([flag])
        case int(number):
            return b"\x04" + _long(number)
    return NULL


def _long(number: int) -> bytes:
    """Zigzag, then seven bits to a byte."""
    rest, written = (number << 1) ^ (number >> 63), bytearray()
    while rest > 0x7F:
        written.append(rest & 0x7F | 0x80)
        rest >>= 7
    written.append(rest)
    return bytes(written)


def _string(text: str) -> bytes:
    encoded = text.encode()
    return _long(len(encoded)) + encoded


def _doubles(numbers: Floats) -> list[bytes]:
    return np.ascontiguousarray(numbers, "<f8").view("V8").tolist()


def _map(values: Mapping[str, bytes]) -> bytes:
    """There must be at least one value."""
    return _long(len(values)) + b"".join(_string(name) + value for name, value in values.items()) + END


def _map_template(names: Sequence[str]) -> bytes:
    return _literal(_long(len(names))) + b"".join(_literal(_string(name)) + b"%b" for name in names) + END


def _literal(written: bytes) -> bytes:
    return written.replace(b"%", b"%%")


def _fill(template: bytes, *columns: Iterable[bytes]) -> list[bytes]:
    return list(map(template.__mod__, zip(*columns, strict=True)))
