"""One partition of the ledger: parcels in; predictions, rejects, outcomes and changes to the store out."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np
from msgspec import Struct, msgpack

from reweigh.experts.errors import StateError
from reweigh.experts.learning.outcomes import Events, Floats, Receipts, Step
from reweigh.experts.learning.weights import Weights
from reweigh.streams.config import Config
from reweigh.streams.core.bookmark import Bookmark, Checkpoints, unseen
from reweigh.streams.core.clock import Clock
from reweigh.streams.core.gather import DUE_PER_BATCH, Gatherer, align
from reweigh.streams.core.intake import columns_of
from reweigh.streams.core.life import Case, Entry, Label, Life, to_steps
from reweigh.streams.core.outcomes import OUTCOME, Outcomes, to_records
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
    Source,
)
from reweigh.streams.core.predictions import render
from reweigh.streams.core.records import Reason
from reweigh.streams.core.shelves import Agenda, Changes, Notes, Shelf, Store, encode

MAX_WAITING_LABELS = 100
"""For one id. Past it the oldest is rejected, so that a stuck id cannot grow without bound."""
CASES, LAYOUTS = b"c", "layouts"
LAYOUT_BYTES = 2
"""A stored receipt starts with the position of its layout in the note LAYOUTS."""

UNHEARD = {
    Reason.LATE_LABEL: "the label came after its event's ttl had ended",
    Reason.ORPHAN_LABEL: "no event with this id came within ttl of the label",
    Reason.TOO_MANY_LABELS: f"more than {MAX_WAITING_LABELS} labels were waiting for this id",
}


class Origin(Struct, array_like=True, gc=False):
    topic: str
    partition: int
    offset: int
    original: Original


@dataclass
class Batch:
    """What must be committed together."""

    keys: Sequence[bytes] = ()
    stamps: Sequence[float] = ()
    predictions: Sequence[bytes] = ()
    rejects: list[tuple[Reason, str, Origin]] = field(default_factory=list)
    outcomes: list[bytes] = field(default_factory=list)
    changes: Changes = field(default_factory=dict)
    label_delays: list[Floats] = field(default_factory=list)


class Ledger:
    """If a batch is not committed and applied to the store, this object is out of step: make a new one."""

    def __init__(self, config: Config, store: Store, partition: int, partitions: int, outcome_bytes: int) -> None:
        self._config, self._partition, self._outcome_bytes = config, partition, outcome_bytes
        self._task, self._columns = config.target, columns_of(config)
        self._inputs = (config.events_topic, *config.label_topics)
        self._notes = Notes(store)
        self._check_unchanged(partitions)
        self.bookmark: Bookmark = self._notes.get("bookmark", Bookmark, Bookmark())
        self._layouts: list[bytes] = self._notes.get(LAYOUTS, list[bytes], [])
        self._checkpoints = Checkpoints(self._notes, config.labels.ttl)
        self._clock = Clock()
        self._cases = Shelf(store, CASES, Case)
        self._expiries = Agenda(store, b"C", width=1.0)
        self._life = Life(config.labels.ttl, config.silence, self.bookmark.tally)
        self._gatherer = Gatherer(config, self._columns, store, self._clock, self.bookmark.tally)
        self._agendas = (self._expiries, *self._gatherer.agendas)

    @property
    def is_due(self) -> bool:
        """Whether time alone has left work to do."""
        horizon = self._horizon()
        return self._expiries.earliest <= horizon or self._gatherer.is_due(horizon)

    def hear_time(self, parcels: Sequence[Parcel]) -> bool:
        """Move the clock. Return whether there is any work; if not, the parcels need no `apply`, and no commit."""
        for parcel in parcels:
            for section in parcel.sections:
                self._clock.hold_back(section.source.topic, section.source.partition, section.earliest)
            for watermark in parcel.watermarks:
                self._clock.hear(watermark)
        return any(parcel.sections for parcel in parcels) or self.is_due

    def apply(self, parcels: Sequence[Parcel], weights: Weights, routed: int, changelog: int) -> Batch:
        """Handle parcels that `hear_time` has seen. They end at offset `routed`; the changelog ends at `changelog`."""
        batch = Batch()
        events, labels, answers = self._unpack(parcels, batch)
        events = self._gatherer.gather(events, answers, self._predicted, batch.changes)
        cases = self._cases.take([row.key for row in events] + [row.key for _, rows in labels for row in rows])
        if events:
            self._predict(events, cases, weights, batch)
        for source, rows in labels:
            self._join(source, rows, cases, batch)
        self._expire(batch)
        self.bookmark.tally.rejects += len(batch.rejects)
        self._report(batch)
        self._put_back(batch.changes, routed, changelog)
        return batch

    def _check_unchanged(self, partitions: int) -> None:
        stored = self._notes.get("shape", tuple[Columns, int], (self._columns, partitions))
        self._check_task(stored[0])
        if stored[1] != partitions:
            raise StateError(
                f"{self._config.topic('routed')} had {stored[1]} partitions and now has {partitions}, so ids would"
                " miss their pending events. Start an ensemble with another name instead"
            )
        self._notes.set("shape", stored)

    def _check_task(self, written: Columns) -> None:
        if written.task != self._columns.task:
            raise StateError(
                f"the ensemble {self._config.name!r} was started with another task, classes or outputs;"
                " put those back, or give this config another name"
            )

    def _unpack(
        self, parcels: Sequence[Parcel], batch: Batch
    ) -> tuple[list[EventRow], list[tuple[Source, list[LabelRow]]], list[AnswerRow]]:
        events, labels, answers = [], [], []
        for parcel in parcels:
            self._check_task(parcel.columns)
            for section in parcel.sections:
                source, rows = section.source, unseen(section, self._notes)
                if isinstance(section, EventRows):
                    align(rows, parcel.columns, self._columns, self._task.width)
                    events += rows
                elif isinstance(section, LabelRows):
                    labels.append((source, rows))
                elif isinstance(section, AnswerRows):
                    answers += rows
                else:
                    for row in rows:
                        origin = Origin(source.topic, source.partition, row.offset, row.original)
                        batch.rejects.append((row.reason, row.detail, origin))
        return events, labels, answers

    def _predicted(self, answers: list[AnswerRow]) -> list[bool]:
        cases = self._cases.take(answer.key for answer in answers)
        return [self._life.event_near(cases[answer.key], answer.stamp) is not None for answer in answers]

    def _predict(self, rows: list[EventRow], cases: dict[bytes, Case], weights: Weights, batch: Batch) -> None:
        experts, width = self._columns.experts, self._task.width
        numbers = np.frombuffer(bytearray().join([row.numbers for row in rows]), "<f8").reshape(len(rows), -1)
        answers = np.ascontiguousarray(numbers[:, : len(experts) * width]).reshape(len(rows), len(experts), width)
        context = np.ascontiguousarray(numbers[:, len(experts) * width :])
        served = weights.serve(Events(answers, np.array([row.segment for row in rows], np.uint64), context))

        begin, expire_at = self._life.event, self._expiries.add
        new = []
        for position, (row, receipt) in enumerate(zip(rows, self._to_stored(served.receipts), strict=True)):
            if begin(cases[row.key], row.stamp, receipt):
                expire_at(row.stamp, row.key)
                new.append(position)
        pick = slice(None) if len(new) == len(rows) else new
        if len(new) < len(rows):
            rows = [rows[position] for position in new]
        blend = (answers[pick], served.prediction[pick], served.weights[pick])
        batch.predictions = render(self._task, experts, rows, *blend, weights.version)
        batch.keys, batch.stamps = [row.key for row in rows], [row.stamp for row in rows]

    def _join(self, source: Source, rows: list[LabelRow], cases: dict[bytes, Case], batch: Batch) -> None:
        hear = self._life.label
        for row in rows:
            case = cases[row.key]
            if not hear(case, row.label):
                row.label.record = encode(Origin(source.topic, source.partition, row.offset, row.original))
                self._expiries.add(row.label.stamp, row.key)
                if len(case.waiting) > MAX_WAITING_LABELS:
                    self.bookmark.tally.waiting_labels -= 1
                    _reject(case.waiting.pop(0), Reason.TOO_MANY_LABELS, batch)

    def _horizon(self) -> float:
        """Whatever is stamped at or before this has waited its ttl, and nothing unread can concern it."""
        return min(self._clock.read_to(self._inputs), self._gatherer.released_to) - self._config.labels.ttl

    def _expire(self, batch: Batch) -> None:
        horizon = self._horizon()
        self._gatherer.forget(horizon, batch.changes)
        keys = self._expiries.due(horizon, DUE_PER_BATCH, batch.changes)
        cases = self._cases.take(keys)
        for key in keys:
            for label in self._life.expire(cases[key], horizon):
                _reject(label, Reason.LATE_LABEL if label.late else Reason.ORPHAN_LABEL, batch)

    def _report(self, batch: Batch) -> None:
        """Hand the journal to the learner."""
        tally = self.bookmark.tally
        journal, self._life.journal = self._life.journal, []
        if not journal:
            batch.outcomes.append(OUTCOME.encode(Outcomes(self._partition, tally)))
        for entries in self._by_layout(journal):
            steps, stored = to_steps(entries, self._task)
            receipts = self._from_stored(cast(Sequence[bytes], stored))
            batch.outcomes += to_records(self._partition, tally, steps, receipts, self._outcome_bytes)
            batch.label_delays.append((steps.at - steps.served_at)[steps.step == Step.LABELLED])

    def _by_layout(self, journal: list[Entry]) -> list[list[Entry]]:
        if len(self._layouts) == 1:
            return [journal] if journal else []
        groups = defaultdict(list)
        for entry in journal:
            groups[cast(bytes, entry[-1])[:LAYOUT_BYTES]].append(entry)
        return list(groups.values())

    def _to_stored(self, receipts: Receipts) -> list[bytes]:
        if receipts.layout not in self._layouts:
            self._layouts.append(receipts.layout)
            self._notes.set(LAYOUTS, self._layouts)
        stored = np.empty((len(receipts.rows), LAYOUT_BYTES + receipts.rows.shape[1]), np.uint8)
        stored[:, :LAYOUT_BYTES] = list(self._layouts.index(receipts.layout).to_bytes(LAYOUT_BYTES))
        stored[:, LAYOUT_BYTES:] = receipts.rows
        return stored.view(f"V{stored.shape[1]}").ravel().tolist()

    def _from_stored(self, stored: Sequence[bytes]) -> Receipts:
        rows = np.frombuffer(b"".join(stored), np.uint8).reshape(len(stored), -1)
        return Receipts(self._layouts[int.from_bytes(stored[0][:LAYOUT_BYTES])], rows[:, LAYOUT_BYTES:])

    def _put_back(self, changes: Changes, routed: int, changelog: int) -> None:
        bookmark = self.bookmark
        bookmark.batch += 1
        bookmark.routed = routed
        self._cases.put_back(changes)
        self._gatherer.put_back(changes)
        for agenda in self._agendas:
            agenda.put_back(bookmark.batch, changes)
        self._checkpoints.update(bookmark, self._agendas, changelog)
        bookmark.latest = max(bookmark.latest, *(agenda.latest for agenda in self._agendas))
        self._notes.set("bookmark", bookmark)
        self._notes.put_back(changes)


def _reject(label: Label, reason: Reason, batch: Batch) -> None:
    batch.rejects.append((reason, UNHEARD[reason], msgpack.decode(label.record or b"", type=Origin)))
