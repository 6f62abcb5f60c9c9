"""Runs a model that lives in this process, off the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

from reweigh.experts.adapters.caller import CallFailed
from reweigh.experts.adapters.fields import Event
from reweigh.experts.usercode import describe

Score = Callable[[list[Event]], list[Any]]
"""A `Model.call` that blocks. It leaves the events as they are."""


class ModelThread:
    """One thread for life, so a model need not be thread-safe and one that hangs cannot pile threads up.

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
                    result.set_exception(CallFailed("error", describe(error)))


class LocalModel:
    """A scoring function and the thread that it runs on."""

    def __init__(self, score: Score, thread: ModelThread) -> None:
        self._score = score
        self._thread = thread

    async def call(self, events: list[Event]) -> list[Any]:
        return await self._thread.run(self._score, events)

    async def close(self) -> None:
        self._thread.stop()
