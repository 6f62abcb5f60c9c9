"""Turning users' records into rows, and sorting the rows by the ledger partition that holds their id."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat
from typing import Any, Protocol, TypeVar
from zlib import crc32

import numpy as np

from reweigh.experts.adapters.fields import column_getter
from reweigh.experts.learning.outcomes import Floats
from reweigh.streams.config import Config
from reweigh.streams.core.parcels import (
    AnswerRow,
    AnswerRows,
    Columns,
    EventRow,
    EventRows,
    LabelRow,
    LabelRows,
    Original,
    Parcel,
    RejectRow,
    RejectRows,
    Section,
    Source,
    Watermark,
)
from reweigh.streams.core.records import (
    MAX_MAGNITUDE,
    BadRecord,
    Reason,
    check_echoes,
    label_reader,
    read_ids,
    read_objects,
    read_time,
    read_weight,
    segment_hash,
)

Row = TypeVar("Row")
Accept = Callable[[str, list[Any]], Floats]
"""Checks and scales the answers that a named expert gave on its topic."""


class Record(Protocol):
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: list[tuple[str, bytes | None]]


def columns_of(config: Config) -> Columns:
    task = (config.task, config.classes, config.outputs)
    return Columns(task, tuple(config.experts), tuple(config.learner.context_fields))


def partitions_of(keys: Sequence[bytes], partitions: int) -> list[int]:
    """The same choice as librdkafka's default partitioner."""
    return [number % partitions for number in map(crc32, keys)]


def context_of(events: list[dict[str, Any]], fields: Sequence[str]) -> Floats:
    context = np.full((len(events), len(fields)), np.nan)
    for column, name in enumerate(fields):
        context[:, column] = [
            value if isinstance(value, int | float) and abs(value) <= MAX_MAGNITUDE else np.nan
            for value in column_getter(name)(events)
        ]
    return context


class Sorter:
    """Sorts one round of input: `read` each span of records, ask the experts about `events`, then take `parcels`."""

    def __init__(self, config: Config, partitions: int, accept: Accept) -> None:
        self.events: list[dict[str, Any]] = []
        self._config = config
        self._partitions = partitions
        self._accept = accept
        self._read_label = label_reader(config.target)
        self._event_rows: list[EventRow] = []
        self._sections: dict[int, list[Section]] = defaultdict(list)

    def read(self, source: Source, records: Sequence[Record], earliest: float) -> None:
        rejects: list[RejectRow] = []
        if source.topic == self._config.events_topic:
            self._route(EventRows, source, earliest, _sift(self._read_events, records, rejects))
        elif source.topic in self._config.label_topics:
            self._route(LabelRows, source, earliest, _sift(self._read_labels, records, rejects))
        else:
            expert = next(name for name, topic in self._config.answer_topics.items() if topic == source.topic)
            self._route(AnswerRows, source, earliest, _sift(partial(self._read_answers, expert), records, rejects))
        if rejects:
            self._sections[source.partition % self._partitions].append(RejectRows(source, earliest, rejects))

    def answered(self, answers: Floats) -> None:
        """Take the experts' answers to `events`. The events' other fields go no further."""
        numbers = answers.reshape(len(answers), -1)
        if fields := self._config.learner.context_fields:
            numbers = np.hstack([numbers, context_of(self.events, fields)])
        for row, packed in zip(self._event_rows, _row_bytes(numbers), strict=True):
            row.numbers = packed
        if field := self._config.events.segment:
            for row, segment in zip(self._event_rows, column_getter(field)(self.events), strict=True):
                row.segment = segment_hash(segment)

    def parcels(self, watermarks: list[Watermark]) -> dict[int, Parcel]:
        """Return the parcel for each ledger partition. Watermarks go to all of them."""
        columns = columns_of(self._config)
        partitions = range(self._partitions) if watermarks else list(self._sections)
        return {partition: Parcel(columns, self._sections[partition], watermarks) for partition in partitions}

    def _read_events(self, records: Sequence[Record]) -> list[EventRow]:
        events = read_objects([record.value for record in records])
        ids, times = _column(events, self._config.events.id), _column(events, self._config.events.time)
        keys = read_ids(ids)
        check_echoes(times)
        rows = list(map(EventRow, _offsets(records), keys, _stamps(records), ids, times, repeat(0), repeat(b"")))
        self.events += events
        self._event_rows += rows
        return rows

    def _read_labels(self, records: Sequence[Record]) -> list[LabelRow]:
        labels = read_objects([record.value for record in records])
        keys = read_ids(_column(labels, self._config.labels.id))
        try:
            written = [label["label"] for label in labels]
        except KeyError:
            raise BadRecord(Reason.BAD_LABEL, "the record has no label; null withdraws an event") from None
        values = [None if value is None else self._read_label(value) for value in written]
        times = [None if time is None else read_time(time) for time in _column(labels, "time")]
        weights = [1.0 if weight is None else read_weight(weight) for weight in _column(labels, "weight")]
        originals = [Original(record.key, record.value, record.headers) for record in records]
        return list(map(LabelRow, _offsets(records), keys, _stamps(records), values, times, weights, originals))

    def _read_answers(self, expert: str, records: Sequence[Record]) -> list[AnswerRow]:
        answers = read_objects([record.value for record in records])
        keys = read_ids(_column(answers, "id"))
        if not all("prediction" in answer for answer in answers):
            raise BadRecord(Reason.NO_PREDICTION, "an answer needs the field prediction")
        numbers = _row_bytes(self._accept(expert, _column(answers, "prediction")))
        return list(map(AnswerRow, _offsets(records), keys, _stamps(records), repeat(expert), numbers))

    def _route(self, kind: Callable[..., Section], source: Source, earliest: float, rows: list[Any]) -> None:
        routed = defaultdict(list)
        for row, partition in zip(rows, partitions_of([row.key for row in rows], self._partitions), strict=True):
            routed[partition].append(row)
        for partition, share in routed.items():
            self._sections[partition].append(kind(source, earliest, share))


def _sift(
    read: Callable[[Sequence[Record]], list[Row]], records: Sequence[Record], rejects: list[RejectRow]
) -> list[Row]:
    """Records are read a column at a time. If any is bad, each half is read again, until the bad ones stand alone."""
    try:
        return read(records)
    except BadRecord as bad:
        if len(records) == 1:
            record = records[0]
            original = Original(record.key, record.value, record.headers)
            rejects.append(RejectRow(record.offset, bad.reason, str(bad)[:200], original))
            return []
    return _sift(read, records[: len(records) // 2], rejects) + _sift(read, records[len(records) // 2 :], rejects)


def _column(objects: list[dict[str, Any]], name: str) -> list[Any]:
    return list(map(dict.get, objects, repeat(name)))


def _offsets(records: Sequence[Record]) -> list[int]:
    return [record.offset for record in records]


def _stamps(records: Sequence[Record]) -> list[float]:
    return [record.timestamp / 1000 for record in records]


def _row_bytes(numbers: Floats) -> list[bytes]:
    return np.ascontiguousarray(numbers, "<f8").view(f"V{8 * numbers.shape[1]}").ravel().tolist()
