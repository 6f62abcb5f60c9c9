"""Cutting a replay's steps into batches."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from reweigh.experts.learning.steps import Flags, Ints, Step, Steps

_STEPS_WHEN_BLOCKING = 1024


class ReplayBatch(NamedTuple):
    steps: Steps
    rows: Ints
    """Each step's event."""
    done: int
    """How many of the replay's steps have been taken, with these."""


def plain_batches(steps: Steps, rows: Ints, size: int) -> Iterator[ReplayBatch]:
    for start in range(0, len(rows), size):
        part = slice(start, start + size)
        yield ReplayBatch(steps.take(part), rows[part], min(start + size, len(rows)))


def blocking_batches(steps: Steps, rows: Ints, blocked: Flags) -> Iterator[ReplayBatch]:
    """Give the steps that the ledger would, if it withdrew blocked events.

    Which those are depends on what has been learned, so the caller fills in `blocked` for each batch's events before
    it asks for the next. An event that has its label by then is left alone, as the label would have reinstated it.
    """
    withdrawn, start = np.zeros_like(blocked), 0
    while start < len(rows):
        part = slice(start, _end_of_batch(steps, rows, start))
        some, row, start = steps.take(part), rows[part], part.stop
        yield ReplayBatch(*_after_withdrawals(some, row, withdrawn), start)
        _, first, count = np.unique(row, return_index=True, return_counts=True)
        alone = np.sort(first[count == 1])
        if len(stopped := alone[(some.step[alone] == Step.SERVED) & blocked[row[alone]]]):
            withdrawn[row[stopped]] = True
            withdrawals = some.take(stopped)
            withdrawals.step[:] = Step.WITHDRAWN
            yield ReplayBatch(withdrawals, row[stopped], start)


def _end_of_batch(steps: Steps, rows: Ints, start: int) -> int:
    """A batch stops short of the silence of any event that it serves."""
    part = slice(start, start + _STEPS_WHEN_BLOCKING)
    step, row = steps.step[part], rows[part]
    too_soon = (step == Step.SILENT) & np.isin(row, row[step == Step.SERVED])
    return start + (int(too_soon.argmax()) if too_soon.any() else len(row))


def _after_withdrawals(steps: Steps, rows: Ints, withdrawn: Flags) -> tuple[Steps, Ints]:
    """Mend the next step of each withdrawn event: a label first reinstates it, and anything else is dropped."""
    concerned = np.flatnonzero(withdrawn[rows])
    following = concerned[np.unique(rows[concerned], return_index=True)[1]]
    withdrawn[rows[following]] = False
    copies = np.ones(len(rows), np.int64)
    copies[following] = np.where(steps.step[following] == Step.LABELLED, 2, 0)
    order = np.arange(len(rows)).repeat(copies)
    mended, added = steps.take(order), np.flatnonzero(np.diff(order) == 0)
    mended.step[added], mended.label[added], mended.weight[added] = Step.REINSTATED, 0.0, 1.0
    return mended, rows[order]
