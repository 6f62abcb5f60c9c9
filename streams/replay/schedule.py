"""Ordering a log into the steps that the service's learner would have received, had there been no lag.

A row gives up to three inputs: its event, its label, and the end of its ttl. They run in time order. At one instant,
labels come before events, and each kind keeps the rows' order. A label that comes before its event, or with it, waits
until the event has been served. So it can change every later row's prediction, and never its own.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, fields
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from reweigh.experts.learning.steps import Floats, Step, Steps
from reweigh.experts.lifecycle import TRANSITIONS, EventState, JoinState, Label, Lifecycle, News, to_steps
from reweigh.experts.tally import Tally
from reweigh.experts.task import Task
from reweigh.streams.files.log import Log
from reweigh.streams.files.table import Positions

DECIMALS = 6
"""Inputs are ordered to the microsecond, so that 0.1 s + 0.2 s ties with 0.3 s."""


class TieOrder(IntEnum):
    """The order of inputs at one instant."""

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
class _TimedSteps:
    """Unsorted steps, each with its event's row in the log, its time, and its place among those at that time."""

    steps: Steps
    rows: Positions
    when: Floats
    place: Positions


@dataclass(frozen=True)
class _Arrivals:
    log: Log
    task: Task
    arrival: Floats
    ttl: float
    silence: str
    rank: Positions

    def place(self, kind: TieOrder, rows: Positions) -> Positions:
        return kind * len(self.rank) + self.rank[rows]


def schedule(log: Log, task: Task, delay: float = 0.0, ttl: float = math.inf, silence: str = "unknown") -> Schedule:
    """Order the whole log, and then every label and expiry that is still due. `delay` is for labels with no time."""
    arrival = np.where(np.isnan(log.label_time), log.time + delay, log.label_time)
    timeline = _Arrivals(log, task, arrival, ttl, silence, np.argsort(log.in_time_order()))
    single = log.is_event & ~_repeated(log.ids)
    parts = _single_rows(timeline, np.flatnonzero(single))
    unmatched = int(np.count_nonzero(log.has_label & single & ~_in_time(timeline)))
    if not single.all():
        related, orphans = _related_rows(timeline, np.flatnonzero(~single))
        parts, unmatched = parts + related, unmatched + orphans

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


def _in_time(timeline: _Arrivals) -> NDArray[np.bool_]:
    time, arrival = timeline.log.time, timeline.arrival
    return (arrival <= time + timeline.ttl) & (time <= arrival + timeline.ttl)


def _single_rows(timeline: _Arrivals, rows: Positions) -> list[_TimedSteps]:
    """An id on one row has at most one label, so its transitions are looked up for all such rows at once."""
    log, task = timeline.log, timeline.task
    labelled_at = np.maximum(timeline.arrival, log.time)

    def timed(step: Step, rows: Positions, when: Floats, place: Positions) -> _TimedSteps:
        at, label, weight = when, np.zeros((len(rows), task.width)), np.ones(len(rows))
        if step in (Step.LABELLED, Step.SETTLED):
            label[:] = log.label[rows] == np.arange(task.width) if task.classes else log.label[rows]
            at, weight = labelled_at[rows], log.label_weight[rows]
        return _TimedSteps(
            Steps(np.full(len(rows), step, np.uint8), at, log.time[rows], label, weight), rows, when, place
        )

    parts = [timed(Step.SERVED, rows, log.time[rows], timeline.place(TieOrder.EVENT, rows))]
    labelled, withdrawn = (log.has_label & _in_time(timeline))[rows], log.withdrawn[rows]
    groups: list[tuple[Positions, News | None, EventState]] = [
        (rows[~labelled], None, "open"),
        (rows[labelled & ~withdrawn], "label", "labelled"),
        (rows[labelled & withdrawn], "null", "withdrawn"),
    ]
    for chosen, news, state in groups:
        if news:
            when = labelled_at[chosen]
            waited = when.round(DECIMALS) == log.time[chosen].round(DECIMALS)
            place = np.where(waited, timeline.place(TieOrder.EVENT, chosen), timeline.place(TieOrder.LABEL, chosen))
            parts += [timed(step, chosen, when, place) for step in TRANSITIONS["open", news]]
        if math.isfinite(timeline.ttl):
            when, place = log.time[chosen] + timeline.ttl, timeline.place(TieOrder.EXPIRY, chosen)
            steps = TRANSITIONS[state, "ttl, negative" if timeline.silence == "negative" else "ttl, unknown"]
            parts += [timed(step, chosen, when, place) for step in steps]
    return parts


def _related_rows(timeline: _Arrivals, rows: Positions) -> tuple[list[_TimedSteps], int]:
    """Take ids with several rows, or with no event, through `Lifecycle`. Return also how many labels found no event."""
    log = timeline.log
    labels, events = rows[log.has_label[rows]], rows[log.is_event[rows]]
    kinds = [(TieOrder.LABEL, labels, timeline.arrival[labels]), (TieOrder.EVENT, events, log.time[events])]
    if math.isfinite(timeline.ttl):
        kinds.append((TieOrder.EXPIRY_OF_REPEATED_ID, events, log.time[events] + timeline.ttl))
    about = np.concatenate([chosen for _, chosen, _ in kinds])
    when = np.concatenate([times for _, _, times in kinds])
    place = np.concatenate([timeline.place(kind, chosen) for kind, chosen, _ in kinds])
    order = np.lexsort((place, when.round(DECIMALS)))

    lifecycle = Lifecycle(timeline.ttl, timeline.silence, Tally())
    states: dict[str, JoinState] = defaultdict(JoinState)
    times, arrivals, weights = log.time.tolist(), timeline.arrival.tolist(), log.label_weight.tolist()
    values = (log.label if timeline.task.outputs > 1 else log.label[:, 0]).tolist()
    orphans, journal_lengths = 0, [0]
    for kind, row in zip((place[order] // len(log.ids)).tolist(), about[order].tolist(), strict=True):
        state = states[log.ids[row]]
        if kind == TieOrder.EVENT:
            lifecycle.event(state, times[row], row)
        elif kind == TieOrder.LABEL:
            lifecycle.label(
                state, Label(arrivals[row], None if log.withdrawn[row] else values[row], None, weights[row])
            )
        else:
            orphans += len(lifecycle.expire(state, times[row]))
        journal_lengths.append(len(lifecycle.journal))
    orphans += lifecycle.tally.waiting_labels
    if not lifecycle.journal:
        return [], orphans
    steps, receipts = to_steps(lifecycle.journal, timeline.task)
    cause = np.repeat(order, np.diff(journal_lengths))
    return [_TimedSteps(steps, np.array(receipts, dtype=np.intp), when[cause], place[cause])], orphans
