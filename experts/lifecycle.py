"""An event's life, for the service and for replay.

A *stamp* is when a record arrived: its Kafka timestamp, or its time in a file. Whether a label is in time depends
only on its stamp and its event's, never on when either was read, so a backlog changes nothing. A label with no event
within `ttl` of it waits; when such an event comes, the label is heard as if it had come just then.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from msgspec import Struct

from reweigh.experts.learning.steps import Floats, Step, Steps
from reweigh.experts.tally import Tally
from reweigh.experts.task import Task

LabelValue = float | list[float] | None
"""A number, a class's position, or a vector. None withdraws the event."""
State = Literal["open", "labelled", "withdrawn"]
News = Literal["label", "null", "ttl, negative", "ttl, unknown"]

TRANSITIONS: dict[tuple[State, News], tuple[Step, ...]] = {
    # An event is born open, with Step.SERVED. These are the steps that the learner hears from then on.
    ("open", "label"): (Step.LABELLED,),
    ("open", "null"): (Step.WITHDRAWN,),
    ("open", "ttl, negative"): (Step.SILENT,),
    ("open", "ttl, unknown"): (),
    ("labelled", "label"): (Step.UNDONE, Step.LABELLED),
    ("labelled", "null"): (Step.UNDONE, Step.WITHDRAWN),
    ("labelled", "ttl, negative"): (Step.SETTLED,),
    ("labelled", "ttl, unknown"): (),
    ("withdrawn", "label"): (Step.REINSTATED, Step.LABELLED),
    ("withdrawn", "null"): (),
    ("withdrawn", "ttl, negative"): (),
    ("withdrawn", "ttl, unknown"): (),
}
_ABOUT_THE_STANDING_LABEL = (Step.UNDONE, Step.SETTLED)


class Label(Struct, array_like=True, omit_defaults=True, gc=False):
    stamp: float
    value: LabelValue
    time: float | None = None
    weight: float = 1.0
    record: bytes | None = None
    """While it waits: what to send to rejects if no event ever comes."""
    late: bool = False

    def outranks(self, newcomer: "Label") -> bool:
        if self.time is None or newcomer.time is None or self.time == newcomer.time:
            return self.stamp > newcomer.stamp
        return self.time > newcomer.time


class Event(Struct, array_like=True, omit_defaults=True, gc=False):
    stamp: float
    receipt: bytes | int
    """Whatever finds the answers that were served: stored bytes in the service, a row number in replay."""
    label: Label | None = None
    labelled_at: float = 0.0

    @property
    def state(self) -> State:
        return "open" if self.label is None else "withdrawn" if self.label.value is None else "labelled"


class JoinState(Struct, array_like=True, gc=False):
    """All that is known of one id. It has several events only if the id is used again after its ttl."""

    events: list[Event] = []
    waiting: list[Label] = []


Entry = tuple[Step, float, float, LabelValue, float, bytes | int]
"""A step, when it happened, when its event was served, the label's value and weight, and the event's receipt."""


class Lifecycle:
    """Applies what happens to a case, and notes in `journal` what the learner must hear of it."""

    def __init__(self, ttl: float, silence: str, tally: Tally) -> None:
        self.ttl = ttl
        self.tally = tally
        self.journal: list[Entry] = []
        self._at_ttl: News = "ttl, negative" if silence == "negative" else "ttl, unknown"

    def event(self, case: JoinState, stamp: float, receipt: bytes | int) -> bool:
        """Return whether the event is new, and so gets a prediction."""
        if case.events and self.event_near(case, stamp):
            self.tally.repeats += 1
            return False
        event = Event(stamp, receipt)
        case.events.append(event)
        self.journal.append((Step.SERVED, stamp, stamp, None, 1.0, receipt))
        self.count_births(1)
        if case.waiting:
            self._hear_waiting(case)
        return True

    def count_births(self, count: int) -> None:
        self.tally.predictions += count
        self.tally.pending += count

    def label(self, case: JoinState, label: Label) -> bool:
        """Return whether the label found its event. If not, it waits in the case."""
        if event := self.event_near(case, label.stamp):
            self._hear(event, label)
            return True
        case.waiting.append(label)
        self.tally.waiting_labels += 1
        self._mark_late(case, label)
        return False

    def expire(self, case: JoinState, horizon: float) -> Sequence[Label]:
        """Forget what was stamped at or before `horizon`, and return the labels that never found an event."""
        for event in case.events:
            if event.stamp <= horizon:
                self.tally.pending -= 1
                self.tally.silences += event.label is None
                for step in TRANSITIONS[event.state, self._at_ttl]:
                    self._note(step, event, event.stamp + self.ttl)
        case.events = [event for event in case.events if event.stamp > horizon]
        if not case.waiting:
            return ()
        unheard = [label for label in case.waiting if label.stamp <= horizon]
        case.waiting = [label for label in case.waiting if label.stamp > horizon]
        self.tally.waiting_labels -= len(unheard)
        self.tally.orphan_labels += sum(not label.late for label in unheard)
        return unheard

    def event_near(self, case: JoinState, stamp: float) -> Event | None:
        """Find the event within ttl of a stamp; if there is one on each side, the earlier."""
        later = None
        for event in case.events:
            if event.stamp <= stamp <= event.stamp + self.ttl:
                return event
            if stamp < event.stamp <= stamp + self.ttl:
                later = event
        return later

    def _hear(self, event: Event, label: Label) -> None:
        old = event.label
        if old is None:
            self.tally.matched += 1
        elif old.outranks(label):
            self.tally.repeats += 1
            return
        elif old.value == label.value and (old.weight == label.weight or label.value is None):
            self.tally.repeats += 1
            # Said again, it keeps its latest time, so that the order of reading does not choose the winner.
            old.stamp, old.time = max(old.stamp, label.stamp), old.time if label.time is None else label.time
            return
        elif label.value is not None:
            self.tally.corrections += 1
        if label.value is None:
            self.tally.withdrawals += 1

        at = label.stamp if label.stamp > event.stamp else event.stamp
        for step in TRANSITIONS[event.state, "null" if label.value is None else "label"]:
            if step is Step.LABELLED:
                self.journal.append((step, at, event.stamp, label.value, label.weight, event.receipt))
            else:
                self._note(step, event, at)
        event.label, event.labelled_at = label, at

    def _note(self, step: Step, event: Event, at: float) -> None:
        """Journal a step that brings no new label."""
        if event.label and step in _ABOUT_THE_STANDING_LABEL:
            label = event.label
            self.journal.append((step, event.labelled_at, event.stamp, label.value, label.weight, event.receipt))
        else:
            self.journal.append((step, at, event.stamp, None, 1.0, event.receipt))

    def _hear_waiting(self, case: JoinState) -> None:
        waiting, case.waiting = case.waiting, []
        if len(waiting) > 1:
            waiting.sort(key=lambda label: label.stamp)
        for label in waiting:
            if event := self.event_near(case, label.stamp):
                self.tally.waiting_labels -= 1
                label.record, label.late = None, False
                self._hear(event, label)
            else:
                case.waiting.append(label)
                self._mark_late(case, label)

    def _mark_late(self, case: JoinState, label: Label) -> None:
        if case.events and not label.late and any(event.stamp < label.stamp for event in case.events):
            label.late = True
            self.tally.late_labels += 1


def to_steps(journal: Sequence[Entry], task: Task) -> tuple[Steps, Sequence[bytes | int]]:
    """Turn a journal that is not empty into the learner's columns, and each step's receipt."""
    step, at, served_at, values, weight, receipts = zip(*journal, strict=True)
    count = len(step)
    nothing = [np.nan] * task.outputs if task.outputs > 1 else np.nan
    written = np.array([nothing if value is None else value for value in values]).reshape(count, -1)
    steps = Steps(
        step=np.frombuffer(bytearray(step), np.uint8),
        at=np.fromiter(at, np.float64, count),
        served_at=np.fromiter(served_at, np.float64, count),
        label=np.nan_to_num(as_vectors(written, task)),
        weight=np.fromiter(weight, np.float64, count),
    )
    return steps, receipts


def as_vectors(values: Floats, task: Task) -> Floats:
    """Labels' values, a row each, as the learner takes them: a class's position becomes 1 among zeros."""
    return (values == np.arange(task.width)).astype(np.float64) if task.classes else values
