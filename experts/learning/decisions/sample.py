"""The latest events, as they were served."""

from typing import Annotated, NamedTuple

import numpy as np

from reweigh.experts.learning.steps import Events, Floats, Hashes, Ints
from reweigh.experts.learning.stored import ExpertMap

MOST_EVENTS = 50_000
_MOST_NUMBERS = 1_000_000


class SampleRows(NamedTuple):
    score: Annotated[Floats, "events"]
    """The prediction that was served."""
    version: Annotated[Ints, "events"]
    """The learner's, when it took the event in."""
    segment: Annotated[Hashes, "events"]
    answers: Annotated[Floats, "events experts"]
    context: Annotated[Floats, "events fields"]

    def part(self, rows: slice) -> "SampleRows":
        return SampleRows._make(column[rows] for column in self)

    def events(self) -> Events:
        return Events(self.answers[:, :, None], self.segment, self.context)


class RecentSample:
    """Rows are appended to arrays of twice the capacity, and moved to the front when those are full."""

    def __init__(self, experts: int, fields: int) -> None:
        self.capacity = min(MOST_EVENTS, _MOST_NUMBERS // (experts + fields))
        room, self._end = 2 * self.capacity, 0
        self._rows = SampleRows(
            score=np.empty(room),
            version=np.empty(room, np.int64),
            segment=np.empty(room, np.uint64),
            answers=np.empty((room, experts)),
            context=np.empty((room, fields)),
        )

    def __len__(self) -> int:
        return min(self._end, self.capacity)

    def latest(self, count: int) -> SampleRows:
        """Oldest first. The arrays are views, which the next `add` may change."""
        return self._rows.part(slice(self._end - min(count, len(self)), self._end))

    def add(self, rows: SampleRows) -> None:
        count = min(len(rows.score), self.capacity)
        if self._end + count > len(self._rows.score):
            for column, kept in zip(self._rows, self.latest(self.capacity), strict=True):
                column[: self.capacity] = kept
            self._end = self.capacity
        for column, new in zip(self._rows, rows, strict=True):
            column[self._end : self._end + count] = new[len(new) - count :]
        self._end += count

    def load(self, rows: SampleRows, experts: ExpertMap) -> None:
        """A new expert is taken to have slept through these events."""
        count, fields = len(rows.score), self._rows.context.shape[1]
        answers = np.full((count, len(experts.source)), np.nan)
        experts.carry(rows.answers, answers)
        context = rows.context if rows.context.shape[1] == fields else np.full((count, fields), np.nan)
        self.add(rows._replace(answers=answers, context=context))
