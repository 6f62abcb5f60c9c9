"""Holding an event until the experts that answer on topics have answered, or their deadlines have passed."""

import math
from collections.abc import Callable

import numpy as np
from msgspec import Struct, msgpack

from reweigh.experts.tally import Tally
from reweigh.streams.config import Config
from reweigh.streams.core.ledger.clock import Clock
from reweigh.streams.core.ledger.keyed_state import Changes, KeyedState, Store, TimerIndex
from reweigh.streams.core.topics.routed import ANSWERS, FURTHER, STAMP, Columns, Rows, align

DUE_PER_BATCH = 20_000


class Held(Struct, array_like=True):
    stamp: float
    echo: bytes
    numbers: list[float]
    columns: Columns


class Answer(Struct, array_like=True):
    stamp: float
    expert: str
    numbers: list[float]


class Gathering(Struct, array_like=True):
    events: list[Held] = []
    answers: list[Answer] = []


class Gatherer:
    """An answer counts if it is stamped by its event's deadline, whenever either was read."""

    def __init__(self, config: Config, columns: Columns, store: Store, clock: Clock, tally: Tally) -> None:
        self.deadlines = {name: config.experts[name].deadline or 0.0 for name in config.answer_topics}
        self._topics = list(config.answer_topics.values())
        self._ttl = config.labels.ttl
        self._width = config.target.width
        self._columns, self._clock, self._tally = columns, clock, tally
        self._shelf = KeyedState(store, b"g", Gathering, msgpack.Decoder(Gathering).decode)
        self._waits = TimerIndex(store, b"D", width=0.01)
        self._unclaimed = TimerIndex(store, b"G", width=1.0)
        self.timers = (self._waits, self._unclaimed)

    @property
    def released_to(self) -> float:
        """Every event stamped before this has left."""
        return min(self._clock.read_to(self._topics), self._waits.earliest) - max(self.deadlines.values(), default=0)

    def is_due(self, horizon: float) -> bool:
        return math.inf > self._waits.earliest <= self._clock.read_to(self._topics) or (
            self._unclaimed.earliest <= horizon
        )

    def gather(self, events: Rows, answers: Rows, predicted: Callable[[Rows], list[bool]], changes: Changes) -> Rows:
        """Take a batch, and return the events that are now ready, with their answers filled in."""
        now = self._clock.read_to(self._topics)
        due = self._waits.due(now, DUE_PER_BATCH, changes)
        if not (self.deadlines or due):
            return events
        with self._shelf.edit([*due, *events.keys, *answers.keys]) as gatherings:
            for (key, expert, numbers), late in zip(answers.each(), predicted(answers), strict=True):
                self._hear(key, gatherings[key], Answer(numbers[STAMP], expert.decode(), numbers[FURTHER:]), late)
            for key, echo, numbers in events.each():
                held = gatherings[key].events
                if any(abs(other.stamp - numbers[STAMP]) <= self._ttl for other in held):
                    self._tally.repeats += 1
                else:
                    held.append(Held(numbers[STAMP], echo, numbers, self._columns))
            ready = [
                (key, held) for key, gathering in gatherings.items() for held in self._release(key, gathering, now)
            ]
        table = np.array([held.numbers for _, held in ready])
        return Rows([key for key, _ in ready], [held.echo for _, held in ready], table)

    def forget(self, horizon: float, changes: Changes) -> None:
        """Drop the answers whose events never came."""
        if keys := self._unclaimed.due(horizon, DUE_PER_BATCH, changes):
            with self._shelf.edit(keys) as gatherings:
                for gathering in gatherings.values():
                    gathering.answers = [answer for answer in gathering.answers if answer.stamp > horizon]

    def put_back(self, changes: Changes) -> None:
        self._shelf.put_back(changes)

    def _hear(self, key: bytes, gathering: Gathering, answer: Answer, late: bool) -> None:
        if late:
            self._tally.late_answers += 1
        elif not any(
            other.expert == answer.expert and abs(other.stamp - answer.stamp) <= self._ttl
            for other in gathering.answers
        ):
            gathering.answers.append(answer)
            self._unclaimed.add(answer.stamp, key)

    def _release(self, key: bytes, gathering: Gathering, now: float) -> list[Held]:
        ready, waiting = [], []
        for held in gathering.events:
            own = [answer for answer in gathering.answers if abs(answer.stamp - held.stamp) <= self._ttl]
            heard = {answer.expert for answer in own}
            ends = [held.stamp + limit for name, limit in self.deadlines.items() if name not in heard]
            if ends and max(ends) > now:
                self._waits.add(max(ends), key)
                waiting.append(held)
                continue
            gathering.answers = [answer for answer in gathering.answers if answer not in own]
            if held.columns != self._columns:
                (held.numbers,) = align(np.array([held.numbers]), held.columns, self._columns, self._width).tolist()
            for answer in own:
                self._fill(held, answer)
            ready.append(held)
        gathering.events = waiting
        return ready

    def _fill(self, held: Held, answer: Answer) -> None:
        if answer.expert not in self._columns.experts:
            return
        if answer.stamp > held.stamp + self.deadlines.get(answer.expert, 0.0) + 1e-4:  # stamps are whole milliseconds
            self._tally.late_answers += 1
            return
        start = ANSWERS + self._columns.experts.index(answer.expert) * self._width
        held.numbers[start : start + self._width] = answer.numbers
