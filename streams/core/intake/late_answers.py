"""The answers that shadows give after their events have gone on to the ledger."""

from collections.abc import Iterator

import numpy as np

from reweigh.experts.learning.steps import Floats
from reweigh.streams.core.intake.router import partitions_of
from reweigh.streams.core.rows import AnswerRows, EventColumns
from reweigh.streams.core.topics.routed import SHADOWS, RoutedBatch, Section


class LateAnswers:
    """They are sent at most once, and must follow their events. A crash costs a shadow a few scores, and no more."""

    def __init__(self, columns: EventColumns, partitions: int) -> None:
        self._columns, self._partitions = columns, partitions
        self._held: list[AnswerRows] = []

    def add(self, keys: list[bytes], stamps: Floats, expert: str, answers: Floats) -> None:
        """`keys` and `stamps` are the events'."""
        no_source = np.zeros(len(keys), np.int64)
        rows = AnswerRows(no_source, no_source, stamps, keys, [expert] * len(keys), answers)
        if given := rows.where(~np.isnan(answers[:, 0])):
            self._held.append(given)

    def take(self) -> Iterator[tuple[int, RoutedBatch]]:
        """Yield a batch for each ledger partition that has any."""
        if not self._held:
            return
        rows, self._held = AnswerRows.join(self._held), []
        partitions = partitions_of(rows.key, self._partitions)
        for number in np.unique(partitions).tolist():
            yield number, RoutedBatch(self._columns, [Section(SHADOWS, [], rows.where(partitions == number))], [])
