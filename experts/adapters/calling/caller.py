"""Calling a model so that nothing it does can hold up the stream.

| the model | the caller |
|---|---|
| is slow | cuts the batch into calls that fit the time limit |
| raises, or returns the wrong shape | halves the call until the events at fault stand alone |
| times out, is unreachable, or fails on every event | rests it, for twice as long each time |
| has rested | tries one event, and waits only briefly for it |
"""

import asyncio
import time
from dataclasses import dataclass, field, replace
from typing import Any

from reweigh.experts.adapters.fields import Event
from reweigh.experts.adapters.health import Failure, HealthTracker
from reweigh.experts.adapters.model import AsyncModel, CallFailed
from reweigh.experts.adapters.settings import ModelSettings

FIRST_REST = 0.25
LONGEST_REST = 10.0
TRIAL_WAIT = 0.1
HOPELESS_EVENTS = 20
"""A model that fails on this many events in a row is rested."""
TICKS = 8
TOO_LATE = Failure("timeout", "it had not answered by the request's deadline")


@dataclass
class Question:
    """The events of one `ask`, and the values found for them so far."""

    events: list[Event]
    finished: asyncio.Future[None]
    values: list[Any] = field(default_factory=list)
    asked_at: float = field(default_factory=time.monotonic)

    def unanswered(self, most: int) -> list[Event]:
        return self.events[len(self.values) : len(self.values) + most]

    def filled(self, failure: Failure) -> list[Any]:
        """A value for every event, with this failure for those not answered."""
        return self.values + [failure] * (len(self.events) - len(self.values))


class Pace:
    """Finds how many events a model can take in one call, well within its time limit."""

    def __init__(self, timeout: float, most: int) -> None:
        self.size = 1
        self._timeout = timeout
        self._most = most
        self._overhead = 0.0

    def took(self, events: int, seconds: float) -> None:
        if events == 1:
            self._overhead = seconds
        # Some models spend their time on the call and not on its events, and smaller calls would only slow them.
        used = (seconds - self._overhead) / max(self._timeout - self._overhead, 1e-9)
        if used > 1 / 3:
            self.size = max(events // 2, 1)
        elif used < 1 / 8:
            growth = 8 if seconds < self._timeout / 32 else 2
            self.size = min(max(self.size, events * growth), self._most)


class Caller:
    """Asks one model, one call at a time, however many tasks are asking."""

    def __init__(self, model: AsyncModel, settings: ModelSettings, tracker: HealthTracker) -> None:
        self._model = model
        self._timeout = settings.timeout
        self._tracker = tracker
        self._pace = Pace(settings.timeout, settings.batch)
        self._questions: list[Question] = []
        self._worker: asyncio.Task[None] | None = None
        self._outage: Failure | None = None
        self._rest = FIRST_REST
        self._rest_ends = 0.0
        self._trial: asyncio.Task[list[Any]] | None = None
        self._failed_events = 0
        self._wasted = 0.0

    async def ask(self, events: list[Event], deadline: float | None = None) -> list[Any]:
        """Return one value for each event: the model's raw answer, or a `Failure`.

        After `deadline` seconds no more calls are made for these events. One that is under way runs to its end.
        """
        if not events:
            return []
        question = self._submit(events)
        try:
            await asyncio.wait([question.finished], timeout=deadline)
        finally:
            question.finished.cancel()
        return question.filled(TOO_LATE)

    async def close(self) -> None:
        for task in (self._worker, self._trial):
            if task and not task.done():
                task.cancel()
                await asyncio.wait([task])
        for question in self._questions:
            question.finished.cancel()
        await self._model.close()

    def _submit(self, events: list[Event]) -> Question:
        question = Question(events, asyncio.get_running_loop().create_future())
        self._questions.append(question)
        if not self._worker or self._worker.done():
            self._worker = asyncio.create_task(self._answer_questions())
        return question

    async def _take_questions(self) -> list[Question]:
        """Return those that the next call may serve."""
        self._questions = [question for question in self._questions if not question.finished.done()]
        return self._questions.copy()

    async def _answer_questions(self) -> None:
        """Fill each call with the events that have waited longest, whoever asked about them."""
        while questions := await self._take_questions():
            events: list[Event] = []
            for question in questions:
                events += question.unanswered(self._pace.size - len(events))
            values = await (self._try_again(events[0]) if self._outage else self._isolate(events))
            used = 0
            for question in questions:
                missing = len(question.events) - len(question.values)
                question.values += values[used : used + missing]
                used += missing
                if self._outage:
                    question.values = question.filled(self._outage)
                if len(question.values) == len(question.events) and not question.finished.done():
                    question.finished.set_result(None)

    async def _isolate(self, events: list[Event]) -> list[Any]:
        """Call the model, and if that fails, call it on each half, so that only the events at fault lose answers."""
        if self._outage:
            return [self._outage] * len(events)
        started = time.monotonic()
        try:
            return await self._call(events)
        except CallFailed as error:
            failure = error.failure
        self._wasted += time.monotonic() - started
        if failure.reason in ("timeout", "unavailable"):
            self._suspend(failure)
        elif len(events) > 1:
            half = len(events) // 2
            values = await self._isolate(events[:half])
            return values if len(values) < half else values + await self._isolate(events[half:])
        else:
            self._failed_events += 1
            if self._failed_events >= HOPELESS_EVENTS and self._wasted > self._timeout / 2:
                self._suspend(failure)
        return [failure] * len(events)

    async def _try_again(self, event: Event) -> list[Any]:
        if time.monotonic() < self._rest_ends or (self._trial and not self._trial.done()):
            return []
        self._trial = asyncio.create_task(self._run_trial(event))
        await asyncio.wait([self._trial], timeout=TRIAL_WAIT)
        return self._trial.result() if self._trial.done() else []

    async def _run_trial(self, event: Event) -> list[Any]:
        try:
            values = await self._call([event])
        except CallFailed as error:
            self._rest = min(2 * self._rest, LONGEST_REST)
            self._suspend(error.failure)
            return [error.failure]
        self._outage = None
        self._tracker.alert("calls", None)
        return values

    def _suspend(self, failure: Failure) -> None:
        now = time.monotonic()
        if now - self._rest_ends > LONGEST_REST and not self._outage:
            self._rest = FIRST_REST
        elif not self._outage:  # it passed its trial and failed again soon after
            self._rest = min(2 * self._rest, LONGEST_REST)
        self._outage = replace(failure, reason="unavailable")
        self._rest_ends = now + self._rest
        self._pace.size = 1
        self._tracker.alert("calls", f"sleeps: {self._tracker.explain(failure)}")

    async def _call(self, events: list[Event]) -> list[Any]:
        started = time.monotonic()
        call = asyncio.create_task(self._model.call(events))
        try:
            # The limit passes in ticks, so that a pause of this whole process is not blamed on the model.
            for _ in range(TICKS):
                await asyncio.wait([call], timeout=self._timeout / TICKS)
                if call.done():
                    break
            else:
                raise CallFailed("timeout", f"it took longer than its timeout of {self._timeout:g}s")
        finally:
            call.cancel()
            seconds = time.monotonic() - started
            self._tracker.called(seconds)
        if call.cancelled():
            raise CallFailed("error", "its call was cancelled")
        if (error := call.exception()) and not isinstance(error, CallFailed):
            raise CallFailed("error", f"calling it raised {type(error).__name__}")
        values = call.result()
        if not 0 < len(values) <= len(events):
            raise CallFailed("invalid", "it did not return one answer for each event")
        self._pace.took(len(values), seconds)
        self._failed_events, self._wasted = 0, 0.0
        return values
