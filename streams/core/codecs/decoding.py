"""Decoding: users' records in, named columns out. Nothing past here knows what format a topic has."""

import math
from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from reweigh.experts.adapters.fields import column_getter
from reweigh.experts.learning.steps import Floats
from reweigh.experts.segment import segment_hash
from reweigh.streams.config import Config
from reweigh.streams.core.codecs.values import (
    MAX_MAGNITUDE,
    BadRecord,
    Reason,
    check_echoes,
    label_reader,
    read_ids,
    read_objects,
    read_time,
    read_weight,
)
from reweigh.streams.core.columnar import Columnar
from reweigh.streams.core.rows import Headers

Decoded = TypeVar("Decoded", bound=Columnar)


class InputRecord(Protocol):
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: Headers


class DecodedEvents(Columnar):
    """The columns of `EventRows` that need no expert, and the fields that the experts are asked about."""

    key: list[bytes]
    id_is_number: NDArray[np.bool_]
    time: list[Any]
    echo: list[bytes | None] | None
    segment: NDArray[np.uint64]
    context: Floats
    fields: list[dict[str, Any]]


class DecodedLabels(Columnar):
    key: list[bytes]
    time: Floats
    weight: Floats
    value: Floats


class DecodedAnswers(Columnar):
    key: list[bytes]
    answer: list[Any]
    """Not yet checked or scaled."""


class Decoder:
    """Reads an ensemble's input topics. Each method takes one or more records, and raises `BadRecord` if any is bad."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._read_label = label_reader(config.target)

    def events(self, records: Sequence[InputRecord]) -> DecodedEvents:
        names, events = self._config.events, _objects(records)
        ids, times = _column(events, names.id), _column(events, names.time)
        keys = read_ids(ids)
        check_echoes(times)
        segments = map(segment_hash, column_getter(names.segment)(events)) if names.segment else repeat(0)
        return DecodedEvents(
            key=keys,
            id_is_number=np.fromiter(map(isinstance, ids, repeat(int)), np.bool_, len(ids)),
            time=times,
            echo=None,
            segment=np.fromiter(segments, np.uint64, len(events)),
            context=_context(events, self._config.learner.context_fields),
            fields=events,
        )

    def labels(self, topic: str, records: Sequence[InputRecord]) -> DecodedLabels:
        labels = _objects(records)
        keys = read_ids(_column(labels, self._config.labels.id))
        try:
            written = [label["label"] for label in labels]
        except KeyError:
            raise BadRecord(Reason.BAD_LABEL, "the record has no label; null withdraws an event") from None
        outputs = self._config.outputs
        null = [math.nan] * outputs if outputs > 1 else math.nan
        values = [null if value is None else self._read_label(value) for value in written]
        times = [math.nan if time is None else read_time(time) for time in _column(labels, "time")]
        weights = [1.0 if weight is None else read_weight(weight) for weight in _column(labels, "weight")]
        return DecodedLabels(keys, np.array(times), np.array(weights), np.array(values).reshape(len(keys), outputs))

    def label_key(self, topic: str, record: InputRecord) -> bytes:
        """Read only the id of a label, which may be bad in other ways."""
        return read_ids(_column(_objects([record]), self._config.labels.id))[0]

    def answers(self, topic: str, records: Sequence[InputRecord]) -> DecodedAnswers:
        answers = _objects(records)
        keys = read_ids(_column(answers, "id"))
        if not all("prediction" in answer for answer in answers):
            raise BadRecord(Reason.NO_PREDICTION, "an answer needs the field prediction")
        return DecodedAnswers(keys, _column(answers, "prediction"))


def decode_the_good(
    decode: Callable[[Sequence[InputRecord]], Decoded], records: Sequence[InputRecord]
) -> tuple[Decoded | None, dict[int, BadRecord]]:
    """Return the good records' columns, if there are any, and what is wrong with the others, by position.

    A batch with a bad record in it is decoded again in halves, until the bad ones stand alone.
    """
    parts: list[Decoded] = []
    bad: dict[int, BadRecord] = {}
    spans = [(0, len(records))]
    while spans:
        start, stop = spans.pop()
        try:
            parts.append(decode(records[start:stop]))
        except BadRecord as error:
            if stop - start == 1:
                bad[start] = error
            else:
                spans += [((start + stop) // 2, stop), (start, (start + stop) // 2)]
    return type(parts[0]).join(parts) if parts else None, bad


def _objects(records: Sequence[InputRecord]) -> list[dict[str, Any]]:
    return read_objects([record.value for record in records])


def _column(objects: list[dict[str, Any]], name: str) -> list[Any]:
    return list(map(dict.get, objects, repeat(name)))


def _context(events: list[dict[str, Any]], fields: Sequence[str]) -> Floats:
    context = np.full((len(events), len(fields)), np.nan)
    for column, name in enumerate(fields):
        context[:, column] = [
            value if isinstance(value, int | float) and abs(value) <= MAX_MAGNITUDE else np.nan
            for value in column_getter(name)(events)
        ]
    return context
