"""Turning a log into the steps that the service's learner would have heard, had there been no lag.

A row is up to three *happenings*: its event, its label, and the end of its ttl. They run in time order. At one instant,
labels come before events, and each kind keeps the rows' order. A label that comes before its event, or with it, waits,
and is heard right after the event is served: it reaches every later row and never its own.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, fields
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from reweigh.experts.learning.steps import Floats, Step, Steps
from reweigh.experts.lifecycle import TRANSITIONS, JoinState, Label, Lifecycle, News, State, to_steps
from reweigh.experts.tally import Tally
from reweigh.experts.task import Task
from reweigh.streams.files.log import Log
from reweigh.streams.files.table import Positions

DECIMALS = 6
"""Happenings are ordered to the microsecond, so that 0.1 s + 0.2 s ties with 0.3 s."""


class Turn(IntEnum):
    """The order of happenings at one instant."""

    LABEL = 0
    EXPIRY = 1
    EVENT = 2
    EXPIRY_OF_REPEATED_ID = 3
    """A repeat at the very end of the ttl must still find its event."""


@dataclass(frozen=True)
class Schedule:
    steps: Steps
    rows: Positions
    """The event that each step is about."""
    events: Positions
    """Each event's row in the log, ascending. Repeats and rows with only a label are no events."""
    truth: Floats
    """Shape (events, width): the label that counts in the end."""
    weight: Floats
    """Its weight; NaN where no label counts."""
    known_at: Floats
    """When it came to count."""
    unmatched: int
    """Labels with no event within ttl of them."""

    @property
    def served_order(self) -> Positions:
        """The events, in the order in which they were served."""
        return self.rows[self.steps.step == Step.SERVED]


@dataclass(frozen=True)
class _Heard:
    """Steps in no order, each with its event's row in the log, and when and in which place it happened."""

    steps: Steps
    rows: Positions
    when: Floats
    place: Positions


@dataclass(frozen=True)
class _Timeline:
    log: Log
    task: Task
    arrival: Floats
    ttl: float
    silence: str
    rank: Positions

    def place(self, turn: Turn, rows: Positions) -> Positions:
        return turn * len(self.rank) + self.rank[rows]


def schedule(log: Log, task: Task, delay: float = 0.0, ttl: float = math.inf, silence: str = "unknown") -> Schedule:
    """Play the whole log, and then every label and expiry that is still due. `delay` is for labels with no time."""
    arrival = np.where(np.isnan(log.label_time), log.time + delay, log.label_time)
    timeline = _Timeline(log, task, arrival, ttl, silence, np.argsort(log.in_time_order()))
    alone = log.is_event & ~_repeated(log.ids)
    parts = _lone_rows(timeline, np.flatnonzero(alone))
    unmatched = int(np.count_nonzero(log.has_label & alone & ~_in_time(timeline)))
    if not alone.all():
        heard, unheard = _related_rows(timeline, np.flatnonzero(~alone))
        parts, unmatched = parts + heard, unmatched + unheard

    when = np.concatenate([part.when for part in parts]).round(DECIMALS)
    order = np.lexsort((np.concatenate([part.place for part in parts]), when))
    steps = Steps(*(np.concatenate([getattr(p.steps, field.name) for p in parts])[order] for field in fields(Steps)))
    log_rows = np.concatenate([part.rows for part in parts])[order]
    served = np.zeros(len(log.ids), dtype=bool)
    served[log_rows] = True
    rows, events = (np.cumsum(served) - 1)[log_rows], np.flatnonzero(served)

    last = np.zeros(len(events), dtype=np.intp)
    np.maximum.at(last, rows, np.arange(len(rows)))
    counts = np.isin(steps.step[last], (Step.LABELLED, Step.SILENT, Step.SETTLED))
    weight = np.where(counts, steps.weight[last], np.nan)
    return Schedule(steps, rows, events, steps.label[last], weight, steps.at[last], unmatched)


def _repeated(ids: list[str]) -> NDArray[np.bool_]:
    """Ids whose hashes collide pass for repeats, which costs only time."""
    hashes = np.fromiter(map(hash, ids), np.int64, len(ids))
    ordered = np.sort(hashes)
    return np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]])


def _in_time(timeline: _Timeline) -> NDArray[np.bool_]:
    time, arrival = timeline.log.time, timeline.arrival
    return (arrival <= time + timeline.ttl) & (time <= arrival + timeline.ttl)


def _lone_rows(timeline: _Timeline, rows: Positions) -> list[_Heard]:
    """An id on one row hears at most one label, so its transitions are looked up for all such rows at once."""
    log, task = timeline.log, timeline.task
    labelled_at = np.maximum(timeline.arrival, log.time)

    def heard(step: Step, rows: Positions, when: Floats, place: Positions) -> _Heard:
        at, label, weight = when, np.zeros((len(rows), task.width)), np.ones(len(rows))
        if step in (Step.LABELLED, Step.SETTLED):
            label[:] = log.label[rows] == np.arange(task.width) if task.classes else log.label[rows]
            at, weight = labelled_at[rows], log.label_weight[rows]
        return _Heard(Steps(np.full(len(rows), step, np.uint8), at, log.time[rows], label, weight), rows, when, place)

    parts = [heard(Step.SERVED, rows, log.time[rows], timeline.place(Turn.EVENT, rows))]
    told, withdrawn = (log.has_label & _in_time(timeline))[rows], log.withdrawn[rows]
    fates: list[tuple[Positions, News | None, State]] = [
        (rows[~told], None, "open"),
        (rows[told & ~withdrawn], "label", "labelled"),
        (rows[told & withdrawn], "null", "withdrawn"),
    ]
    for some, news, state in fates:
        if news:
            when = labelled_at[some]
            waited = when.round(DECIMALS) == log.time[some].round(DECIMALS)
            place = np.where(waited, timeline.place(Turn.EVENT, some), timeline.place(Turn.LABEL, some))
            parts += [heard(step, some, when, place) for step in TRANSITIONS["open", news]]
        if math.isfinite(timeline.ttl):
            when, place = log.time[some] + timeline.ttl, timeline.place(Turn.EXPIRY, some)
            steps = TRANSITIONS[state, "ttl, negative" if timeline.silence == "negative" else "ttl, unknown"]
            parts += [heard(step, some, when, place) for step in steps]
    return parts


def _related_rows(timeline: _Timeline, rows: Positions) -> tuple[list[_Heard], int]:
    """Take ids with several rows, or with no event, through `Lifecycle`. Return also how many labels found no event."""
    log = timeline.log
    labels, events = rows[log.has_label[rows]], rows[log.is_event[rows]]
    kinds = [(Turn.LABEL, labels, timeline.arrival[labels]), (Turn.EVENT, events, log.time[events])]
    if math.isfinite(timeline.ttl):
        kinds.append((Turn.EXPIRY_OF_REPEATED_ID, events, log.time[events] + timeline.ttl))
    about = np.concatenate([some for _, some, _ in kinds])
    when = np.concatenate([times for _, _, times in kinds])
    place = np.concatenate([timeline.place(turn, some) for turn, some, _ in kinds])
    order = np.lexsort((place, when.round(DECIMALS)))

    life = Lifecycle(timeline.ttl, timeline.silence, Tally())
    cases: dict[str, JoinState] = defaultdict(JoinState)
    times, arrivals, weights = log.time.tolist(), timeline.arrival.tolist(), log.label_weight.tolist()
    values = (log.label if timeline.task.outputs > 1 else log.label[:, 0]).tolist()
    unheard, journal_lengths = 0, [0]
    for turn, row in zip((place[order] // len(log.ids)).tolist(), about[order].tolist(), strict=True):
        case = cases[log.ids[row]]
        if turn == Turn.EVENT:
            life.event(case, times[row], row)
        elif turn == Turn.LABEL:
            life.label(case, Label(arrivals[row], None if log.withdrawn[row] else values[row], None, weights[row]))
        else:
            unheard += len(life.expire(case, times[row]))
        journal_lengths.append(len(life.journal))
    unheard += life.tally.waiting_labels
    if not life.journal:
        return [], unheard
    steps, receipts = to_steps(life.journal, timeline.task)
    cause = np.repeat(order, np.diff(journal_lengths))
    return [_Heard(steps, np.array(receipts, dtype=np.intp), when[cause], place[cause])], unheard
