"""The live page: when it is recorded and when it is drawn."""

import asyncio
import math
import time

from reweigh.streams.config import Config
from reweigh.streams.monitor.history import SAMPLE_EVERY_S, SampleHistory, VitalsSample
from reweigh.streams.monitor.problems import ProblemLog
from reweigh.streams.monitor.view import View
from reweigh.streams.monitor.vitals import Vitals

FRESH_FOR_S = 1.5


class LivePage:
    """Drawn only when asked for, off the event loop, and once for everyone who is watching."""

    def __init__(self, vitals: Vitals, config: Config) -> None:
        self._vitals = vitals
        self._history = SampleHistory()
        self._problems = ProblemLog()
        self._view = View(config)
        self._drawing = asyncio.Lock()
        self._drawn_at = -math.inf
        self._html = ""

    async def record(self) -> None:
        while True:
            self._history.add(self._sample())
            await asyncio.sleep(SAMPLE_EVERY_S)

    async def html(self) -> str:
        async with self._drawing:
            if time.monotonic() - self._drawn_at > FRESH_FOR_S:
                now = self._sample()
                samples, recent = self._history.samples() or [now], [*self._history.recent, now]
                self._html = await asyncio.to_thread(self._view.draw, samples, recent, self._problems.episodes())
                self._drawn_at = time.monotonic()
            return self._html

    def _sample(self) -> VitalsSample:
        sample = VitalsSample.of(self._vitals)
        self._problems.update(self._vitals, sample.time)
        return sample
