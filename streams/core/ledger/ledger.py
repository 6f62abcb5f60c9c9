"""One partition of the ledger: routed_batches in; predictions, rejects, outcomes and changes to the store out."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, compress

import numpy as np

from reweigh.experts.errors import StateError
from reweigh.experts.learning.predictor import Predictor
from reweigh.experts.learning.rules.member import Flags
from reweigh.experts.learning.steps import Events, Floats, Step
from reweigh.experts.lifecycle import JoinState, Lifecycle
from reweigh.streams.config import Config
from reweigh.streams.core.codecs.predictions import render
from reweigh.streams.core.codecs.values import Reason
from reweigh.streams.core.intake.router import columns_of
from reweigh.streams.core.ledger.clock import Clock
from reweigh.streams.core.ledger.gather import DUE_PER_BATCH, Gatherer
from reweigh.streams.core.ledger.join_states import JoinStates, label_from
from reweigh.streams.core.ledger.keyed_state import Changes, Metadata, Store, TimerIndex, encode
from reweigh.streams.core.ledger.layouts import Layouts, Lesson, Stored, to_lessons
from reweigh.streams.core.ledger.position import Checkpoints, LedgerPosition, Seen
from reweigh.streams.core.ledger.rejects import MAX_WAITING_LABELS, Reject, bad_records, origin_of, unheard
from reweigh.streams.core.topics.outcomes import OUTCOME, Outcomes, to_records
from reweigh.streams.core.topics.routed import ANSWERS, SEGMENT, STAMP, Columns, RoutedBatch, Rows, Section, align


@dataclass
class Batch:
    """What must be committed together."""

    keys: Sequence[bytes] = ()
    stamps: Floats = field(default_factory=lambda: np.empty(0))
    predictions: Sequence[bytes] = ()
    rejects: list[Reject] = field(default_factory=list)
    outcomes: list[bytes] = field(default_factory=list)
    changes: Changes = field(default_factory=dict)
    label_delays: list[Floats] = field(default_factory=list)


class Ledger:
    """If a batch is not committed and applied to the store, this object is out of step: make a new one."""

    def __init__(self, config: Config, store: Store, partition: int, partitions: int, outcome_bytes: int) -> None:
        self._config, self._partition, self._outcome_bytes = config, partition, outcome_bytes
        self._task, self._columns = config.target, columns_of(config)
        self._inputs = (config.events_topic, *config.label_topics)
        self._notes = Metadata(store)
        self._check_unchanged(partitions)
        self.position: LedgerPosition = self._notes.get("bookmark", LedgerPosition, LedgerPosition())
        self._layouts = Layouts(self._notes)
        self._checkpoints = Checkpoints(self._notes, config.labels.ttl)
        self._seen = Seen(self._notes)
        self._clock = Clock()
        self._cases = JoinStates(store, self._task, config.labels.ttl)
        self._expiries = TimerIndex(store, b"C", width=1.0)
        self._life = Lifecycle(config.labels.ttl, config.silence, self.position.tally)
        self._gatherer = Gatherer(config, self._columns, store, self._clock, self.position.tally)
        self._lessons: list[Lesson] = []
        self._timers = (self._expiries, *self._gatherer.timers)

    @property
    def is_due(self) -> bool:
        """Whether time alone has left work to do."""
        horizon = self._horizon()
        return self._expiries.earliest <= horizon or self._gatherer.is_due(horizon)

    def hear_time(self, routed_batches: Sequence[RoutedBatch]) -> bool:
        """Move the clock. Return whether there is any work; if not, no `apply` and no commit is needed."""
        for routed_batch in routed_batches:
            for section in routed_batch.sections:
                for source in section.sources:
                    self._clock.hold_back(section.topic, source.partition, source.earliest)
            for watermark in routed_batch.watermarks:
                self._clock.hear(watermark)
        return any(routed_batch.sections for routed_batch in routed_batches) or self.is_due

    def apply(self, routed_batches: Sequence[RoutedBatch], weights: Predictor, routed: int, changelog: int) -> Batch:
        """Handle what `hear_time` has seen. It ends at offset `routed`; the changelog ends at `changelog`."""
        batch = Batch()
        new = self._unpack(routed_batches)
        for section, rows in new["rejects"]:
            batch.rejects += bad_records(section, rows)
        events, answers = (Rows.join([rows for _, rows in new[kind]]) for kind in ("events", "answers"))
        if ready := self._gatherer.gather(_originals_first(events), answers, self._predicted, batch.changes):
            self._predict(ready, weights, batch)
        if new["labels"]:
            self._join(new["labels"], batch)
        self._expire(batch)
        self.position.tally.rejects += len(batch.rejects)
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

    def _unpack(self, routed_batches: Sequence[RoutedBatch]) -> dict[str, list[tuple[Section, Rows]]]:
        """Return the rows not seen before, by kind."""
        new = defaultdict[str, list[tuple[Section, Rows]]](list)
        for routed_batch in routed_batches:
            self._check_task(routed_batch.columns)
            for section in routed_batch.sections:
                if rows := self._seen.new_in(section):
                    if section.kind == "events":
                        rows.numbers = align(rows.numbers, routed_batch.columns, self._columns, self._task.width)
                    new[section.kind].append((section, rows))
        return new

    def _predicted(self, answers: Rows) -> list[bool]:
        cases, stamps = self._cases.read(answers.keys), answers.numbers[:, STAMP].tolist()
        return [bool(self._life.event_near(case, stamp)) for case, stamp in zip(cases, stamps, strict=True)]

    def _predict(self, rows: Rows, weights: Predictor, batch: Batch) -> None:
        experts, width = self._columns.experts, self._task.width
        end = ANSWERS + len(experts) * width
        answers = rows.numbers[:, ANSWERS:end].copy().reshape(len(rows), len(experts), width)
        segments, context = rows.numbers[:, SEGMENT].astype(np.uint64), rows.numbers[:, end:].copy()
        served = weights.serve(Events(answers, segments, context))
        prediction, used = served.prediction, served.weights
        new = self._begin(rows.keys, rows.numbers[:, STAMP], self._layouts.to_stored(served.receipts))
        if not new.all():
            rows, answers, prediction, used = rows[np.flatnonzero(new)], answers[new], prediction[new], used[new]
        if rows:
            batch.keys, batch.stamps = rows.keys, rows.numbers[:, STAMP]
            batch.predictions = render(self._task, experts, rows.texts, answers, prediction, used, weights.version)
            self._expiries.add_all(batch.stamps, rows.keys)

    def _begin(self, keys: list[bytes], stamps: Floats, receipts: Stored) -> Flags:
        """Return which events are new, and so get a prediction."""
        new, lessons = self._cases.begin(keys, stamps, receipts)
        self._lessons += lessons
        self._life.count_births(int(np.count_nonzero(new)))
        if known := np.flatnonzero(~new).tolist():
            with self._editing(keys[at] for at in known) as cases:
                for at in known:
                    new[at] = self._life.event(cases[keys[at]], stamps.item(at), receipts[at].tobytes())
        return new

    def _join(self, parts: list[tuple[Section, Rows]], batch: Batch) -> None:
        labels = Rows.join([rows for _, rows in parts])
        plain, lessons = self._cases.join(labels)
        self._lessons += lessons
        self.position.tally.matched += int(np.count_nonzero(plain))
        if plain.all():
            return
        others = labels[np.flatnonzero(~plain)]
        sections = compress(chain.from_iterable([section] * len(rows) for section, rows in parts), (~plain).tolist())
        with self._editing(others.keys) as cases:
            for section, (key, text, numbers) in zip(sections, others.each(), strict=True):
                case, label = cases[key], label_from(*numbers[STAMP:])
                if not self._life.label(case, label):
                    label.record = encode(origin_of(section, text, numbers))
                    self._expiries.add(label.stamp, key)
                    if len(case.waiting) > MAX_WAITING_LABELS:
                        self.position.tally.waiting_labels -= 1
                        loser = case.waiting.pop(1 if case.waiting[0].outranks(case.waiting[1]) else 0)
                        batch.rejects.append(unheard(loser, Reason.TOO_MANY_LABELS))

    def _horizon(self) -> float:
        """Whatever is stamped at or before this has waited its ttl, and nothing unread can concern it."""
        return min(self._clock.read_to(self._inputs), self._gatherer.released_to) - self._config.labels.ttl

    def _expire(self, batch: Batch) -> None:
        horizon = self._horizon()
        self._gatherer.forget(horizon, batch.changes)
        if keys := self._expiries.due(horizon, DUE_PER_BATCH, batch.changes):
            with self._editing(keys) as cases:
                for case in cases.values():
                    for label in self._life.expire(case, horizon):
                        batch.rejects.append(unheard(label, Reason.LATE_LABEL if label.late else Reason.ORPHAN_LABEL))

    @contextmanager
    def _editing(self, keys: Iterable[bytes]) -> Iterator[dict[bytes, JoinState]]:
        """Yield cases for `Lifecycle` to work on, then turn its journal into lessons."""
        with self._cases.edit(keys) as cases:
            yield cases
        self._lessons += to_lessons(self._life.journal, self._task)
        self._life.journal = []

    def _report(self, batch: Batch) -> None:
        """Hand the lessons to the learner."""
        tally = self.position.tally
        if not self._lessons:
            batch.outcomes.append(OUTCOME.encode(Outcomes(self._partition, tally)))
        for steps, stored in self._lessons:
            receipts = self._layouts.to_receipts(stored)
            batch.outcomes += to_records(self._partition, tally, steps, receipts, self._outcome_bytes)
            batch.label_delays.append((steps.at - steps.served_at)[steps.step == Step.LABELLED])
        self._lessons = []

    def _put_back(self, changes: Changes, routed: int, changelog: int) -> None:
        position = self.position
        position.batch += 1
        position.routed = routed
        self._seen.put_back()
        self._cases.put_back(changes)
        self._gatherer.put_back(changes)
        for timer_index in self._timers:
            timer_index.put_back(position.batch, changes)
        self._checkpoints.update(position, self._timers, changelog)
        position.latest = max(position.latest, *(timer_index.latest for timer_index in self._timers))
        self._notes.set("bookmark", position)
        self._notes.put_back(changes)


def _originals_first(events: Rows) -> Rows:
    """Copies of an id may come from several partitions, in any order. The earliest is the event."""
    return events if len(set(events.keys)) == len(events) else events[events.numbers[:, STAMP].argsort(kind="stable")]
