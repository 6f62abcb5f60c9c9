"""The live page: when it is recorded and when it is drawn."""

import asyncio
import math
import time

from reweigh.streams.config import Config
from reweigh.streams.monitor.history import READ_EVERY_S, History, Reading
from reweigh.streams.monitor.vitals import Vitals

FRESH_FOR_S = 2.0


class LivePage:
    """Drawn only when asked for, off the event loop, and once for everyone who is watching."""

    def __init__(self, vitals: Vitals, config: Config) -> None:
        self._vitals = vitals
        self._config = config
        self._history = History()
        self._drawing = asyncio.Lock()
        self._drawn_at = -math.inf
        self._html = ""

    async def record(self) -> None:
        while True:
            self._history.add(Reading.of(self._vitals))
            await asyncio.sleep(READ_EVERY_S)

    async def html(self) -> str:
        async with self._drawing:
            if time.monotonic() - self._drawn_at > FRESH_FOR_S:
                now = Reading.of(self._vitals)
                readings, recent = self._history.readings() or [now], [*self._history.recent, now]
                alerts = {name: seen.alert for name, seen in self._vitals.expert_health().items() if seen.alert}
                self._html = await asyncio.to_thread(self._draw, readings, recent, alerts)
                self._drawn_at = time.monotonic()
            return self._html

    def _draw(self, readings: list[Reading], recent: list[Reading], alerts: dict[str, str]) -> str:
        from reweigh.streams.monitor.view import draw  # a worker that nobody looks at never loads the plotting

        return draw(self._config, readings, recent, alerts)
