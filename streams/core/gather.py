"""Holding an event until the experts that answer on topics have answered, or their deadlines have passed."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from msgspec import Struct, msgpack

from reweigh.streams.config import Config
from reweigh.streams.core.clock import Clock
from reweigh.streams.core.parcels import AnswerRow, Columns, EventRow
from reweigh.streams.core.shelves import Agenda, Changes, Shelf, Store
from reweigh.streams.core.status import Tally

DUE_PER_BATCH = 20_000


class Held(Struct, array_like=True):
    row: EventRow
    columns: Columns


class Gathering(Struct, array_like=True):
    events: list[Held] = []
    answers: list[AnswerRow] = []


def align(rows: Sequence[EventRow], written: Columns, wanted: Columns, width: int) -> None:
    """Rewrite rows' numbers under other names. An expert that a row does not name sleeps."""
    if written == wanted:
        return
    names, wanted_names = (
        [*((expert, part) for expert in columns.experts for part in range(width)), *columns.context]
        for columns in (written, wanted)
    )
    positions = {name: position for position, name in enumerate(names)}
    picks = [positions.get(name, len(names)) for name in wanted_names]
    for row in rows:
        row.numbers = np.append(np.frombuffer(row.numbers, "<f8"), np.nan)[picks].tobytes()


class Gatherer:
    """An answer counts if it is stamped by its event's deadline, whenever either was read."""

    def __init__(self, config: Config, columns: Columns, store: Store, clock: Clock, tally: Tally) -> None:
        self.deadlines = {name: config.experts[name].deadline or 0.0 for name in config.answer_topics}
        self._topics = list(config.answer_topics.values())
        self._ttl = config.labels.ttl
        self._width = config.target.width
        self._columns, self._clock, self._tally = columns, clock, tally
        self._shelf = Shelf(store, b"g", Gathering, msgpack.Decoder(Gathering).decode)
        self._waits = Agenda(store, b"D", width=0.01)
        self._unclaimed = Agenda(store, b"G", width=1.0)
        self.agendas = (self._waits, self._unclaimed)

    @property
    def released_to(self) -> float:
        """Every event stamped before this has left."""
        return min(self._clock.read_to(self._topics), self._waits.earliest) - max(self.deadlines.values(), default=0)

    def is_due(self, horizon: float) -> bool:
        return math.inf > self._waits.earliest <= self._clock.read_to(self._topics) or (
            self._unclaimed.earliest <= horizon
        )

    def gather(
        self,
        events: list[EventRow],
        answers: list[AnswerRow],
        predicted: Callable[[list[AnswerRow]], list[bool]],
        changes: Changes,
    ) -> list[EventRow]:
        """Take a batch, and return the events that are now ready, with their answers filled in."""
        now = self._clock.read_to(self._topics)
        due = self._waits.due(now, DUE_PER_BATCH, changes)
        if not (self.deadlines or due):
            return events
        with self._shelf.edit([*due, *(row.key for row in events), *(row.key for row in answers)]) as gatherings:
            for answer, late in zip(answers, predicted(answers), strict=True):
                self._hear(gatherings[answer.key], answer, late)
            for row in events:
                held = gatherings[row.key].events
                if any(abs(other.row.stamp - row.stamp) <= self._ttl for other in held):
                    self._tally.repeats += 1
                else:
                    held.append(Held(row, self._columns))
            return [row for key, gathering in gatherings.items() for row in self._release(key, gathering, now)]

    def forget(self, horizon: float, changes: Changes) -> None:
        """Drop the answers whose events never came."""
        if keys := self._unclaimed.due(horizon, DUE_PER_BATCH, changes):
            with self._shelf.edit(keys) as gatherings:
                for gathering in gatherings.values():
                    gathering.answers = [answer for answer in gathering.answers if answer.stamp > horizon]

    def put_back(self, changes: Changes) -> None:
        self._shelf.put_back(changes)

    def _hear(self, gathering: Gathering, answer: AnswerRow, late: bool) -> None:
        if late:
            self._tally.late_answers += 1
        elif not any(
            other.expert == answer.expert and abs(other.stamp - answer.stamp) <= self._ttl
            for other in gathering.answers
        ):
            gathering.answers.append(answer)
            self._unclaimed.add(answer.stamp, answer.key)

    def _release(self, key: bytes, gathering: Gathering, now: float) -> list[EventRow]:
        ready = []
        for held in list(gathering.events):
            row = held.row
            own = [answer for answer in gathering.answers if abs(answer.stamp - row.stamp) <= self._ttl]
            heard = {answer.expert for answer in own}
            wait = max((row.stamp + limit for name, limit in self.deadlines.items() if name not in heard), default=None)
            if wait is not None and wait > now:
                self._waits.add(wait, key)
                continue
            gathering.events.remove(held)
            gathering.answers = [answer for answer in gathering.answers if answer not in own]
            align([row], held.columns, self._columns, self._width)
            for answer in own:
                self._fill(row, answer)
            ready.append(row)
        return ready

    def _fill(self, row: EventRow, answer: AnswerRow) -> None:
        if answer.expert not in self._columns.experts:
            return
        if answer.stamp > row.stamp + self.deadlines.get(answer.expert, 0.0) + 1e-4:  # stamps are whole milliseconds
            self._tally.late_answers += 1
            return
        start = self._columns.experts.index(answer.expert) * len(answer.numbers)
        row.numbers = row.numbers[:start] + answer.numbers + row.numbers[start + len(answer.numbers) :]
