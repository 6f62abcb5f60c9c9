"""Encoding: predictions in, the records that users read out.

A column is encoded in one call and cut into its values, which then fill a template. That is four times quicker than
building and encoding a dictionary for each event.
"""

import re
from collections.abc import Sequence
from itertools import repeat
from typing import Any, TypeVar

import msgspec
import numpy as np
import orjson

from reweigh.experts.learning.steps import Floats
from reweigh.experts.task import Task
from reweigh.streams.config import Config
from reweigh.streams.core.codecs.avro_predictions import AvroWriter
from reweigh.streams.core.codecs.echo import read_echoes
from reweigh.streams.core.codecs.models import models_column
from reweigh.streams.core.rows import EventRows, Headers
from reweigh.streams.core.scoring import Predictions

T = TypeVar("T")
OutputRecord = tuple[bytes | None, bytes | None, Headers]
"""Key, value and headers."""

_encode_lines = msgspec.json.Encoder().encode_lines
_NEEDS_ESCAPING = re.compile(rb'["\\\x00-\x1f]')


class PredictionEncoder:
    """With a `schema_id`, records are in Avro."""

    def __init__(self, config: Config, schema_id: int | None = None) -> None:
        self._task, experts = config.target, list(config.experts)
        self._by_expert = _object(experts)
        self._decisions = [*config.decisions, None]
        self._decisions_as_json = list(map(orjson.dumps, self._decisions))
        self._carries, self._keeps_key = bool(config.events.carry), config.predictions.key == "event"
        self._avro = None if schema_id is None else AvroWriter(self._task, experts, schema_id)

    def records(self, predictions: Predictions) -> list[OutputRecord]:
        events = predictions.events
        carried = self._carried(events)
        if self._avro:
            values = self._avro.values(predictions, _chosen(self._decisions, predictions), carried)
        else:
            values = self._json(predictions, carried)
        return self._records(events.key, values, events.echo)

    def records_of_replies(
        self, ids: list[bytes], replies: list[bytes], echoes: list[bytes | None] | None
    ) -> list[OutputRecord]:
        """The same, for predictions that were already written by `json`."""
        return self._records(ids, list(map(self._avro.from_json, replies)) if self._avro else replies, echoes)

    def json(self, predictions: Predictions) -> list[bytes]:
        """Whatever format the topic has."""
        return self._json(predictions, self._carried(predictions.events))

    def _records(self, ids: list[bytes], values: list[bytes], column: list[bytes | None] | None) -> list[OutputRecord]:
        if not column and not self._keeps_key:
            return list(zip(ids, values, repeat([])))
        echoes = read_echoes(column, len(ids))
        keys: Sequence[bytes | None] = [echo.key for echo in echoes] if self._keeps_key else ids
        return list(zip(keys, values, [echo.headers for echo in echoes], strict=True))

    def _carried(self, events: EventRows) -> list[bytes | None] | None:
        return [echo.event for echo in read_echoes(events.echo, len(events))] if self._carries else None

    def _json(self, predictions: Predictions, carried: list[bytes | None] | None) -> list[bytes]:
        task, events, weights = self._task, predictions.events, predictions.weights
        if len(weights) == 1 or (weights == weights[0]).all():
            shown_weights = [self._by_expert % tuple(_numbers(weights[0]))] * len(events)
        else:
            shown_weights = _fill(self._by_expert, *map(_numbers, weights.T))
        id_template, ids = _ids(events)
        template = [b'{"id":', id_template, b',"time":%b,"prediction":%b']
        columns = [ids, _values(events.time), _vectors(task, predictions.prediction)]
        if predictions.lower is not None and predictions.upper is not None:
            template.append(b',"lower":%b,"upper":%b')
            columns += [_vectors(task, predictions.lower), _vectors(task, predictions.upper)]
        if decisions := _chosen(self._decisions_as_json, predictions):
            template.append(b',"decision":%b')
            columns.append(decisions)
        template += [
            b',"experts":',
            self._by_expert,
            b',"weights":%%b,"version":%d' % predictions.version,
        ]
        columns += [*_answers(task, events.answers), shown_weights]
        if events.models:
            template.append(b"%b")
            columns.append(models_column(events, lambda models: b',"models":' + orjson.dumps(models), b""))
        if carried is not None:
            template.append(b',"event":%b')
            columns.append([event or b"null" for event in carried])
        return _fill(b"".join(template) + b"}", *columns)


def _chosen(options: list[T], predictions: Predictions) -> list[T] | None:
    """Each event's option, by its decision. The last is for none."""
    return None if predictions.decision is None else [options[place] for place in predictions.decision.tolist()]


def _ids(events: EventRows) -> tuple[bytes, list[bytes]]:
    """Return a template and what fills it. Most ids need only quotes round them."""
    if not np.count_nonzero(events.id_is_number) and not _NEEDS_ESCAPING.search(b"".join(events.key)):
        return b'"%b"', events.key
    written = zip(events.key, events.id_is_number.tolist(), strict=True)
    return b"%b", [key if is_number else orjson.dumps(key.decode()) for key, is_number in written]


def _values(values: list[Any]) -> list[bytes]:
    return _encode_lines(values).split(b"\n")[:-1]


def _object(names: Sequence[str]) -> bytes:
    """Return the template of a JSON object with these keys."""
    return b"{" + b",".join(orjson.dumps(name).replace(b"%", b"%%") + b":%b" for name in names) + b"}"


def _fill(template: bytes, *columns: list[bytes]) -> list[bytes]:
    return list(map(template.__mod__, zip(*columns, strict=True)))


def _numbers(numbers: Floats) -> list[bytes]:
    """NaN becomes null."""
    return orjson.dumps(np.ascontiguousarray(numbers), option=orjson.OPT_SERIALIZE_NUMPY)[1:-1].split(b",")


def _answers(task: Task, answers: Floats) -> list[list[bytes]]:
    """Return a column for each expert."""
    experts = answers.shape[1]
    written = _vectors(task, answers.reshape(-1, task.width))
    return [written[expert::experts] for expert in range(experts)]


def _vectors(task: Task, vectors: Floats) -> list[bytes]:
    """Write each as users do: a number, a list, or probabilities by class."""
    if task.width == 1:
        return _numbers(vectors[:, 0])
    template = _object(task.classes) if task.classes else b"[" + b",".join([b"%b"] * task.width) + b"]"
    shown = _fill(template, *map(_numbers, vectors.T))
    for row in np.flatnonzero(np.isnan(vectors[:, 0])):
        shown[row] = b"null"
    return shown
