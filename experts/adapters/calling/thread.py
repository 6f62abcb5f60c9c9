"""Runs a model that lives in this process, off the event loop."""

import asyncio
import threading
import time
import warnings
from concurrent.futures import Future
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from reweigh.experts.adapters.fields import Event
from reweigh.experts.adapters.health import HealthTracker
from reweigh.experts.adapters.model import CallFailed, Score
from reweigh.experts.usercode import describe, text_of_error

_running: ContextVar[HealthTracker | None] = ContextVar("running", default=None)
"""On a model's thread, the tracker of the expert that is being called."""


class ModelThread:
    """A model is always called from one thread, so it need not be thread-safe, and if it hangs, threads do not pile up.

    It is a daemon, unlike an executor's threads, for which the process would wait at exit.
    """

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Score, list[Event], Future[list[Any]]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._work, name="reweigh-expert", daemon=True)
        self._abandoned: Future[list[Any]] | None = None

    async def run(self, score: Score, events: list[Event]) -> list[Any]:
        if self._abandoned and not self._abandoned.done():
            raise CallFailed("unavailable", "a call to it has not returned; if it never does, restart the worker")
        if self._thread.ident is None:
            self._thread.start()
        result: Future[list[Any]] = Future()
        self._jobs.put((score, events, result))
        try:
            return await asyncio.wrap_future(result)
        finally:
            if result.running():
                self._abandoned = result

    def stop(self) -> None:
        self._jobs.put(None)

    def _work(self) -> None:
        while job := self._jobs.get():
            score, events, result = job
            if result.set_running_or_notify_cancel():
                try:
                    result.set_result(score(events))
                except CallFailed as error:
                    result.set_exception(error)
                except BaseException as error:  # even sys.exit() in a model must not end its thread
                    result.set_exception(CallFailed("error", describe(error), text_of_error(error)))


class LocalModel:
    """A scoring function and the thread that it runs on."""

    def __init__(self, score: Score, thread: ModelThread, tracker: HealthTracker) -> None:
        self.seconds = self.cpu_seconds = 0.0
        """Spent in the function so far."""
        self._score = score
        self._thread = thread
        self._tracker = tracker
        if getattr(warnings.showwarning, "func", None) is not _show_warning:
            warnings.showwarning = partial(_show_warning, warnings.showwarning)

    async def call(self, events: list[Event]) -> list[Any]:
        return await self._thread.run(self._run, events)

    async def close(self) -> None:
        self._thread.stop()

    def _run(self, events: list[Event]) -> list[Any]:
        _running.set(self._tracker)
        started, cpu_started = time.monotonic(), time.thread_time()
        try:
            return self._score(events)
        finally:
            self.seconds += time.monotonic() - started
            self.cpu_seconds += time.thread_time() - cpu_started


def _show_warning(show: Any, message: Any, category: type[Warning], filename: str, line: int, *rest: Any) -> None:
    """A model's warnings may quote an event, as its errors may, so they too go through its tracker."""
    if tracker := _running.get():
        tracker.warned(f"{category.__name__} ({Path(filename).name}, line {line})", str(message))
    else:
        show(message, category, filename, line, *rest)
