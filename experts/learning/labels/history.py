"""What became of earlier labels: how long ago each came, and whether a freeze or a rollback kept it from teaching.

The latest labels are found by a fingerprint. An older one is placed by its time, among marks that are set at intervals.
"""

from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reweigh.experts.learning.compiled import kernel, routine
from reweigh.experts.learning.rules.rule import IGNORED
from reweigh.experts.learning.steps import Flags, Floats, Hashes, Records, Step, Steps
from reweigh.experts.learning.stored import State, from_state, record_type, to_state

EXACT_LABELS = 8192
_LABELS_PER_MARK = 1024
MARKS = 4096
_SPANS = 256

TOTALS = record_type(
    labels=int,
    in_freezes=int,  # those of them that came in a freeze
    label_time=float,  # the latest label's
    event_time=float,
)
RECENT_LABEL = record_type(fingerprint=np.uint64, frozen=bool, in_freezes=int)
MARK = record_type(label_time=float, in_freezes=int)
SPAN = record_type(after=float, until=float)


class HistoryState(NamedTuple):
    totals: Annotated[Records, "1", TOTALS]
    recent: Annotated[Records, "exact", RECENT_LABEL]
    """A ring. `in_freezes`, here and in the marks, is the total at the time."""
    marks: Annotated[Records, "marks", MARK]


class Spans(NamedTuple):
    frozen: Annotated[Records, "freezes", SPAN]
    """By the labels' time. A freeze that goes on has no end."""
    discarded: Annotated[Records, "rollbacks", SPAN]
    """The times of labels that were rolled back."""
    unserved: Annotated[Records, "rollbacks", SPAN]
    """The times of events that were rolled back."""


class StoredHistory(NamedTuple):
    labels: HistoryState
    spans: Spans


class Lookback(NamedTuple):
    """For each step, what became of the label that it is about."""

    since: Floats
    """For UNDONE, how many labels came after it; else 0."""
    learned_since: Floats
    """The same, without those that came in a freeze."""
    frozen: Flags
    """It came in a freeze, or there is one now. Never set for SERVED."""
    discarded: Flags


def fingerprints(steps: Steps, answers: Floats) -> Hashes:
    """The same for a label and for its undoing."""
    prints = steps.at.view(np.uint64)
    for column in (steps.served_at, np.fmin(answers[:, 0, 0], np.inf), np.fmin(answers[:, -1, -1], np.inf)):
        prints = prints * np.uint64(0x9E3779B97F4A7C15) + column.view(np.uint64)
    return prints


class History:
    def __init__(self) -> None:
        totals = np.zeros(1, TOTALS)
        totals["label_time"] = totals["event_time"] = -np.inf
        self._state = HistoryState(totals, np.zeros(EXACT_LABELS, RECENT_LABEL), np.zeros(MARKS, MARK))
        self._spans = Spans(np.zeros(0, SPAN), np.zeros(0, SPAN), np.zeros(0, SPAN))

    @property
    def frozen(self) -> bool:
        return bool(len(self._spans.frozen) and self._spans.frozen[-1]["until"] == np.inf)

    def freeze(self) -> None:
        if not self.frozen:
            frozen = _with_span(self._spans.frozen, self._state.totals[0]["label_time"], np.inf)
            self._spans = self._spans._replace(frozen=frozen)

    def thaw(self) -> None:
        if self.frozen:
            self._spans.frozen[-1]["until"] = self._state.totals[0]["label_time"]

    def discard_until(self, later: "History") -> None:
        """Note that all that happened between this history and a later one was rolled back."""
        then, now, spans = self._state.totals[0], later._state.totals[0], later._spans
        self._spans = spans._replace(
            discarded=_with_span(spans.discarded, np.nextafter(then["label_time"], -np.inf), now["label_time"]),
            unserved=_with_span(spans.unserved, then["event_time"], now["event_time"]),
        )
        then["label_time"], then["event_time"] = now["label_time"], now["event_time"]

    def unserved(self, served_at: Floats) -> Flags:
        """Whether the serving of events at these times was rolled back."""
        return _within(self._spans.unserved, served_at)

    def record(self, steps: Steps, prints: Hashes) -> Lookback:
        """Take the steps in. Those about a label that was rolled back become IGNORED, in place."""
        step, frozen = steps.step, self.frozen
        in_freeze = _within(self._spans.frozen, steps.at) & ((step == Step.UNDONE) | (step == Step.SETTLED))
        found = Lookback(np.zeros(len(step)), np.zeros(len(step)), in_freeze, _within(self._spans.discarded, steps.at))
        _record(step, steps.at, prints, frozen, self._state, found)
        return found._replace(frozen=step != Step.SERVED) if frozen else found

    def dump(self) -> State:
        return to_state(StoredHistory(self._state, self._spans))

    def load(self, state: State) -> None:
        self._state, self._spans = from_state(StoredHistory, state, exact=EXACT_LABELS, marks=MARKS)


def _with_span(spans: Records, after: float, until: float) -> Records:
    return np.concatenate([spans[1 - _SPANS :], np.array([(after, until)], SPAN)])


def _within(spans: Records, times: Floats) -> Flags:
    inside = np.zeros(len(times), np.bool_)
    for span in spans:
        inside |= (span["after"] < times) & (times <= span["until"])
    return inside


@routine
def _look_back(k: int, at: float, fingerprint: np.uint64, state: HistoryState, found: Lookback) -> bool:
    """Fill in entry k for the label that came at this time. Return whether it is among the recent ones."""
    labels, in_freezes = state.totals[0]["labels"], state.totals[0]["in_freezes"]
    back = min(labels, EXACT_LABELS)
    for steps_back in range(back):
        label = state.recent[(labels - 1 - steps_back) % EXACT_LABELS]
        if label["fingerprint"] == fingerprint:
            found.since[k], found.frozen[k] = steps_back, label["frozen"]
            found.learned_since[k] = steps_back - (in_freezes - label["in_freezes"])
            return True
    # In doubt, take it for older than it is: too little is then taken back, never too much.
    frozen_since = 0
    while back < min(labels, _LABELS_PER_MARK * MARKS):
        mark = state.marks[(labels - 1 - back) // _LABELS_PER_MARK % MARKS]
        if mark["label_time"] < at:
            break
        back, frozen_since = back + _LABELS_PER_MARK, in_freezes - mark["in_freezes"]
    found.since[k], found.learned_since[k] = back, max(back - frozen_since, 0)
    return False


@kernel
def _record(
    step: NDArray[np.uint8], at: Floats, prints: Hashes, frozen: bool, state: HistoryState, found: Lookback
) -> None:
    totals = state.totals[0]
    for k in range(len(step)):
        if step[k] == Step.SERVED:
            totals["event_time"] = max(totals["event_time"], at[k])
        elif step[k] == Step.LABELLED or step[k] == Step.SILENT:
            totals["label_time"] = max(totals["label_time"], at[k])
            totals["in_freezes"] += frozen
            label = state.recent[totals["labels"] % EXACT_LABELS]
            label["fingerprint"], label["frozen"], label["in_freezes"] = prints[k], frozen, totals["in_freezes"]
            mark = state.marks[totals["labels"] // _LABELS_PER_MARK % MARKS]
            mark["label_time"], mark["in_freezes"] = totals["label_time"], totals["in_freezes"]
            totals["labels"] += 1
        elif step[k] == Step.UNDONE or (step[k] == Step.SETTLED and found.discarded[k]):
            recent = _look_back(k, at[k], prints[k], state, found)
            if step[k] == Step.SETTLED:
                found.since[k] = found.learned_since[k] = 0.0
            if found.discarded[k] and not recent:
                step[k] = IGNORED
