"""Calling a shadow so that no prediction waits for it.

Its answers are waited for briefly, and only while it has been quick enough for that. Otherwise they are handed over
when they come. Events that it has not reached within its `timeout` are missed.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from reweigh.experts.adapters.calling.caller import Caller, Pace, Question
from reweigh.experts.adapters.calling.thread import LocalModel
from reweigh.experts.adapters.fields import Event
from reweigh.experts.adapters.health import Failure, HealthTracker
from reweigh.experts.adapters.model import AsyncModel
from reweigh.experts.adapters.settings import ModelSettings

MISSED = Failure("missed", "it is a shadow, and could not keep up")
MOST_WAITING_EVENTS = 20_000
WAIT_PER_EVENT = 0.001
"""Each event of a batch lengthens the wait by this share of it."""

# Python code on another thread takes turns with the event loop at the interpreter lock, which slows the loop many
# times over. So a shadow in this process gets short calls, and a limited share of the time.
LOCAL_CALL_LIMIT = 0.1
CPU_SHARE = 0.25
CPU_BURST = 0.05
"""Seconds of computing that a rested shadow may use at once."""


class ShadowCaller(Caller):
    def __init__(self, model: AsyncModel, settings: ModelSettings, tracker: HealthTracker, wait: float) -> None:
        super().__init__(model, settings, tracker)
        self._wait = wait
        self._is_quick = True
        self._cpu_seen = self._next_call_at = 0.0
        if isinstance(model, LocalModel):
            self._pace = Pace(min(settings.timeout, LOCAL_CALL_LIMIT), settings.batch)

    async def ask_briefly(self, events: list[Event], late: Callable[[list[Any]], None]) -> list[Any] | None:
        """Return a value for each event; or None, and call `late` with them when they are there."""
        if sum(len(question.events) for question in self._questions) > MOST_WAITING_EVENTS:
            return [MISSED] * len(events)
        question, wait = self._submit(events), self._wait * (1 + WAIT_PER_EVENT * len(events))
        started = self._clock()
        if self._is_quick and wait:
            await asyncio.wait([question.finished], timeout=wait)
        if question.finished.done():
            return question.filled(MISSED)
        self._is_quick = False

        def hand_over(_: object) -> None:
            self._is_quick = self._clock() - started < wait and len(question.values) == len(events)
            late(question.filled(MISSED))

        question.finished.add_done_callback(hand_over)
        return None

    def _clock(self) -> float:
        """A local model is timed on its own thread, so that a busy event loop does not make it look slow."""
        return self._model.seconds if isinstance(self._model, LocalModel) else time.monotonic()

    async def _take_questions(self) -> list[Question]:
        if isinstance(self._model, LocalModel):
            used, self._cpu_seen = self._model.cpu_seconds - self._cpu_seen, self._model.cpu_seconds
            now = time.monotonic()
            rested = now - used - CPU_BURST / CPU_SHARE
            self._next_call_at = max(self._next_call_at, rested) + used / CPU_SHARE
            if self._next_call_at > now:
                await asyncio.sleep(min(self._next_call_at - now, self._timeout))
        for question in self._questions:
            if time.monotonic() - question.asked_at > self._timeout:
                question.finished.cancel()
        return await super()._take_questions()
