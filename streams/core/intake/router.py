"""Turning users' records into rows, and sorting the rows by the ledger partition that holds their id."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain, pairwise, repeat
from operator import add, attrgetter
from typing import Any, NamedTuple, Protocol
from zlib import crc32

import numpy as np
from numpy.typing import NDArray

from reweigh.experts.adapters.fields import column_getter
from reweigh.experts.learning.steps import Floats
from reweigh.experts.segment import segment_hash
from reweigh.streams.config import Config
from reweigh.streams.core.codecs.predictions import echoes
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
from reweigh.streams.core.ledger.keyed_state import encode
from reweigh.streams.core.topics.routed import (
    OFFSET,
    SOURCE,
    STAMP,
    Columns,
    Kind,
    RoutedBatch,
    Rows,
    Section,
    Source,
    Watermark,
)

Accept = Callable[[str, list[Any]], Floats]
"""Checks and scales the answers that a named expert gave on its topic."""


class Record(Protocol):
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: list[tuple[str, bytes | None]]


class Slice(NamedTuple):
    """Consecutive records of one input partition."""

    topic: str
    source: Source
    records: Sequence[Record]


Read = Callable[[Sequence[Record]], tuple[list[Any], ...]]
"""Turns records into columns, keys first, or raises `BadRecord` if any of them is bad."""


def columns_of(config: Config) -> Columns:
    task = (config.task, config.classes, config.outputs)
    return Columns(task, tuple(config.experts), tuple(config.learner.context_fields))


def partitions_of(keys: Sequence[bytes], partitions: int) -> NDArray[np.intp]:
    """The same choice as librdkafka's default partitioner."""
    return np.fromiter(map(crc32, keys), np.intp, len(keys)) % partitions


def context_of(events: list[dict[str, Any]], fields: Sequence[str]) -> Floats:
    context = np.full((len(events), len(fields)), np.nan)
    for column, name in enumerate(fields):
        context[:, column] = [
            value if isinstance(value, int | float) and abs(value) <= MAX_MAGNITUDE else np.nan
            for value in column_getter(name)(events)
        ]
    return context


class Router:
    """Ask the experts about `events`, pass their answers to `answered`, then take `routed_batches`."""

    def __init__(self, config: Config, partitions: int, accept: Accept, slices: Sequence[Slice]) -> None:
        self.events: list[dict[str, Any]] = []
        self._config, self._partitions = config, partitions
        self._sections: dict[int, list[Section]] = defaultdict(list)
        by_topic = defaultdict(list)
        for slice_ in slices:
            by_topic[slice_.topic].append(slice_)
        for topic, same in by_topic.items():
            if topic == config.events_topic:
                self._event_slices = same
                self._event_heads, (self._keys, self._echoes, self.events) = self._sift(same, self._read_events)
            elif topic in config.label_topics:
                heads, (keys, texts, *columns) = self._sift(same, self._read_labels)
                self._route("labels", same, Rows(keys, texts, np.column_stack([heads, *columns])))
            else:
                expert = next(name for name, other in config.answer_topics.items() if other == topic)
                heads, (keys, answers) = self._sift(same, _read_answers)
                numbers = np.column_stack([heads, accept(expert, answers)])
                self._route("answers", same, Rows(keys, [expert.encode()] * len(keys), numbers))

    def answered(self, answers: Floats) -> None:
        """Take the experts' answers to `events`. The events' other fields go no further."""
        events, field = self.events, self._config.events.segment
        segments = list(map(segment_hash, column_getter(field)(events))) if field else np.zeros(len(events))
        context = context_of(events, self._config.learner.context_fields)
        numbers = np.column_stack([self._event_heads, segments, answers.reshape(len(events), -1), context])
        self._route("events", self._event_slices, Rows(self._keys, self._echoes, numbers))

    def routed_batches(self, watermarks: list[Watermark]) -> dict[int, RoutedBatch]:
        """Return the routed_batch for each ledger partition. Watermarks go to all of them."""
        columns = columns_of(self._config)
        partitions = range(self._partitions) if watermarks else list(self._sections)
        return {partition: RoutedBatch(columns, self._sections[partition], watermarks) for partition in partitions}

    def _read_events(self, records: Sequence[Record]) -> tuple[list[Any], ...]:
        events = read_objects([record.value for record in records])
        ids, times = _column(events, self._config.events.id), _column(events, self._config.events.time)
        keys = read_ids(ids)
        check_echoes(times)
        return keys, echoes(ids, times), events

    def _read_labels(self, records: Sequence[Record]) -> tuple[list[Any], ...]:
        labels = read_objects([record.value for record in records])
        keys = read_ids(_column(labels, self._config.labels.id))
        try:
            written = [label["label"] for label in labels]
        except KeyError:
            raise BadRecord(Reason.BAD_LABEL, "the record has no label; null withdraws an event") from None
        read_label, outputs = label_reader(self._config.target), self._config.outputs
        null = [math.nan] * outputs if outputs > 1 else math.nan
        values = [null if value is None else read_label(value) for value in written]
        times = [math.nan if time is None else read_time(time) for time in _column(labels, "time")]
        weights = [1.0 if weight is None else read_weight(weight) for weight in _column(labels, "weight")]
        return keys, _originals(records), times, weights, values

    def _sift(self, slices: list[Slice], read: Read) -> tuple[Floats, tuple[list[Any], ...]]:
        """Route one topic's bad records to rejects. Return the others' first numbers, and their columns."""
        records = list(chain.from_iterable(slice_.records for slice_ in slices))
        heads = np.empty((len(records), 3))
        heads[:, SOURCE] = np.arange(len(slices)).repeat([len(slice_.records) for slice_ in slices])
        heads[:, OFFSET] = np.fromiter([record.offset for record in records], np.int64, len(records))
        heads[:, STAMP] = np.fromiter([record.timestamp for record in records], np.int64, len(records)) / 1000
        bad: dict[int, BadRecord] = {}
        columns = _read_the_good(read, records, 0, bad)
        if not bad:
            return heads, columns
        reasons = [encode((error.reason, str(error)[:200])) for error in bad.values()]
        rejects = Rows(reasons, _originals([records[at] for at in bad]), heads[list(bad)])
        came_from = [b"%d" % slices[int(source)].source.partition for source in rejects.numbers[:, SOURCE]]
        self._route("rejects", slices, rejects, by=came_from)
        return np.delete(heads, list(bad), axis=0), columns

    def _route(self, kind: Kind, slices: list[Slice], rows: Rows, by: list[bytes] | None = None) -> None:
        partitions = partitions_of(by or rows.keys, self._partitions)
        rows, sources = rows[partitions.argsort(kind="stable")], [slice_.source for slice_ in slices]
        for partition, (start, stop) in enumerate(pairwise([0, *np.bincount(partitions).cumsum().tolist()])):
            if start < stop:
                self._sections[partition].append(Section.of(kind, slices[0].topic, sources, rows[start:stop]))


def _read_answers(records: Sequence[Record]) -> tuple[list[Any], ...]:
    answers = read_objects([record.value for record in records])
    keys = read_ids(_column(answers, "id"))
    if not all("prediction" in answer for answer in answers):
        raise BadRecord(Reason.NO_PREDICTION, "an answer needs the field prediction")
    return keys, _column(answers, "prediction")


def _read_the_good(
    read: Read, records: Sequence[Record], start: int, bad: dict[int, BadRecord]
) -> tuple[list[Any], ...]:
    """If any record is bad, each half is read again, until the bad ones stand alone and are noted by position."""
    try:
        return read(records)
    except BadRecord as error:
        if len(records) == 1:
            bad[start] = error
            return read([])
    half = len(records) // 2
    first, second = (
        _read_the_good(read, records[:half], start, bad),
        _read_the_good(read, records[half:], start + half, bad),
    )
    return tuple(map(add, first, second))


def _column(objects: list[dict[str, Any]], name: str) -> list[Any]:
    return list(map(dict.get, objects, repeat(name)))


def _originals(records: Sequence[Record]) -> list[bytes]:
    return list(map(encode, map(attrgetter("key", "value", "headers"), records)))
