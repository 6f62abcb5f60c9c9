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
from typing import Any, Protocol

from reweigh.experts.adapters.fields import Event
from reweigh.experts.adapters.health import Failure, HealthTracker, Reason
from reweigh.experts.adapters.settings import ExpertSettings

FIRST_REST = 0.25
LONGEST_REST = 10.0
TRIAL_WAIT = 0.1
HOPELESS_EVENTS = 20
TICKS = 8


class CallFailed(Exception):
    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail)
        self.failure = Failure(reason, detail)


class Model(Protocol):
    async def call(self, events: list[Event]) -> list[Any]:
        """Return one value for each event, or raise `CallFailed`. A model that never raises may stop early."""

    async def close(self) -> None: ...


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

    def __init__(self, model: Model, settings: ExpertSettings, tracker: HealthTracker) -> None:
        self._model = model
        self._timeout = settings.timeout
        self._tracker = tracker
        self._pace = Pace(settings.timeout, settings.batch)
        self._turn = asyncio.Lock()
        self._outage: Failure | None = None
        self._rest = FIRST_REST
        self._rest_ends = 0.0
        self._trial: asyncio.Task[list[Any]] | None = None
        self._failed_events = 0
        self._wasted = 0.0

    async def ask(self, events: list[Event]) -> list[Any]:
        """Return one value for each event: what the model said, or a `Failure`."""
        values: list[Any] = []
        while len(values) < len(events):
            async with self._turn:
                if not self._outage:
                    values += await self._isolate(events[len(values) : len(values) + self._pace.size])
                elif not values:
                    values += await self._try_again(events[0])
                if self._outage:
                    values += [self._outage] * (len(events) - len(values))
        return values

    async def close(self) -> None:
        if self._trial and not self._trial.done():
            self._trial.cancel()
            await asyncio.wait([self._trial])
        await self._model.close()

    async def _isolate(self, events: list[Event]) -> list[Any]:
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
            return await self._isolate(events[:half]) + await self._isolate(events[half:])
        else:
            self._failed_events += 1
            if self._failed_events >= HOPELESS_EVENTS and self._wasted > self._timeout / 2:
                self._suspend(failure)
        return [failure] * len(events)

    async def _try_again(self, event: Event) -> list[Any]:
        if time.monotonic() < self._rest_ends or (self._trial and not self._trial.done()):
            return []
        self._trial = asyncio.create_task(self._stand_trial(event))
        await asyncio.wait([self._trial], timeout=TRIAL_WAIT)
        return self._trial.result() if self._trial.done() else []

    async def _stand_trial(self, event: Event) -> list[Any]:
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
        elif not self._outage:  # a relapse: it passes trials and fails real calls
            self._rest = min(2 * self._rest, LONGEST_REST)
        self._outage = Failure("unavailable", failure.detail)
        self._rest_ends = now + self._rest
        self._pace.size = 1
        self._tracker.alert("calls", f"sleeps: {failure.detail}")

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
        if (error := call.exception()) and not isinstance(error, CallFailed):
            raise CallFailed("error", f"calling it raised {type(error).__name__}")
        values = call.result()
        self._pace.took(len(values), seconds)
        self._failed_events, self._wasted = 0, 0.0
        return values
