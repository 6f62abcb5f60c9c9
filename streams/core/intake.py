"""Turning users' records into rows, and sorting the rows by the ledger partition that holds their id."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Protocol
from zlib import crc32

import numpy as np

from reweigh.experts.adapters.fields import column_getter
from reweigh.experts.learning.outcomes import Floats
from reweigh.streams.config import Config
from reweigh.streams.core.life import Label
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
    label_reader,
    read_echo,
    read_id,
    read_object,
    read_time,
    read_weight,
    segment_hash,
)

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


def partition_of(key: bytes, partitions: int) -> int:
    """The same choice as librdkafka's default partitioner."""
    return crc32(key) % partitions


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
        self._event_rows: list[EventRow] = []
        self._sections: dict[int, list[Section]] = defaultdict(list)

    def read(self, source: Source, records: Sequence[Record], earliest: float) -> None:
        rejects: list[RejectRow] = []
        if source.topic == self._config.events_topic:
            self._route(EventRows, source, earliest, self._read_events(records, rejects))
        elif source.topic in self._config.label_topics:
            self._route(LabelRows, source, earliest, self._read_labels(records, rejects))
        else:
            expert = next(name for name, topic in self._config.answer_topics.items() if topic == source.topic)
            self._route(AnswerRows, source, earliest, self._read_answers(expert, records, rejects))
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

    def _read_events(self, records: Sequence[Record], rejects: list[RejectRow]) -> list[EventRow]:
        id_field, time_field = self._config.events.id, self._config.events.time
        rows, events = [], self.events
        for record in records:
            try:
                event = read_object(record.value)
                written, time = event.get(id_field), event.get(time_field)
                key = read_id(written)
                if time is not None and type(time) is not float:
                    read_echo(time)
            except BadRecord as bad:
                rejects.append(_reject(record, bad))
            else:
                rows.append(EventRow(record.offset, key, record.timestamp / 1000, written, time, 0, b""))  # type: ignore[arg-type]
                events.append(event)
        self._event_rows += rows
        return rows

    def _read_labels(self, records: Sequence[Record], rejects: list[RejectRow]) -> list[LabelRow]:
        id_field, read_label = self._config.labels.id, label_reader(self._config.target)
        rows = []
        for record in records:
            try:
                fields = read_object(record.value)
                key = read_id(fields.get(id_field))
                if "label" not in fields:
                    raise BadRecord(Reason.BAD_LABEL, "the record has no label; null withdraws an event")
                value, time, weight = fields["label"], fields.get("time"), fields.get("weight")
                label = Label(
                    record.timestamp / 1000,
                    None if value is None else read_label(value),
                    None if time is None else read_time(time),
                    1.0 if weight is None else read_weight(weight),
                )
            except BadRecord as bad:
                rejects.append(_reject(record, bad))
            else:
                rows.append(LabelRow(record.offset, key, label, Original(record.key, record.value, record.headers)))
        return rows

    def _read_answers(self, expert: str, records: Sequence[Record], rejects: list[RejectRow]) -> list[AnswerRow]:
        rows, answers = [], []
        for record in records:
            try:
                fields = read_object(record.value)
                key = read_id(fields.get("id"))
                if "prediction" not in fields:
                    raise BadRecord(Reason.NO_PREDICTION, "an answer needs the field prediction")
            except BadRecord as bad:
                rejects.append(_reject(record, bad))
            else:
                rows.append(AnswerRow(record.offset, key, record.timestamp / 1000, expert, b""))
                answers.append(fields["prediction"])
        if rows:
            for row, packed in zip(rows, _row_bytes(self._accept(expert, answers)), strict=True):
                row.numbers = packed
        return rows

    def _route(self, kind: Callable[..., Section], source: Source, earliest: float, rows: list[Any]) -> None:
        partitions = self._partitions
        routed = defaultdict(list)
        for row in rows:
            routed[partition_of(row.key, partitions)].append(row)
        for partition, share in routed.items():
            self._sections[partition].append(kind(source, earliest, share))


def _reject(record: Record, bad: BadRecord) -> RejectRow:
    return RejectRow(record.offset, bad.reason, str(bad)[:200], Original(record.key, record.value, record.headers))


def _row_bytes(numbers: Floats) -> list[bytes]:
    return np.ascontiguousarray(numbers, "<f8").view(f"V{8 * numbers.shape[1]}").ravel().tolist()
