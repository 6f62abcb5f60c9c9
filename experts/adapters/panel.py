"""All the experts of an ensemble, asked together."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from reweigh.experts.adapters import onnx, python, scikit
from reweigh.experts.adapters.answers import Checker
from reweigh.experts.adapters.caller import Caller, Model
from reweigh.experts.adapters.fields import Event, column_getter
from reweigh.experts.adapters.health import Health, HealthTracker
from reweigh.experts.adapters.settings import ExpertSettings
from reweigh.experts.adapters.thread import LocalModel, ModelThread
from reweigh.experts.errors import UsageError
from reweigh.experts.learning.steps import Floats
from reweigh.experts.task import Task

LOADERS = {"python": python.load, "sklearn": scikit.load, "onnx": onnx.load}


class Panel:
    """Use it from one event loop, by any number of tasks. Whatever an expert does, `ask` and `accept` do not raise."""

    def __init__(self, task: Task, experts: Mapping[str, ExpertSettings], folder: Path) -> None:
        self._shape = (len(experts), task.width)
        self._trackers = {name: HealthTracker(name) for name in experts}
        self._checkers: dict[str, Checker] = {}
        self._fields: list[tuple[int, Callable[[list[Event]], list[Any]], Checker]] = []
        self._models: list[tuple[int, Caller, Checker]] = []
        threads: defaultdict[str, ModelThread] = defaultdict(ModelThread)
        for place, (name, settings) in enumerate(experts.items()):
            tracker = self._trackers[name]
            try:
                checker = self._checkers[name] = Checker(task, settings, tracker)
                if settings.field:
                    self._fields.append((place, column_getter(settings.field), checker))
                elif not settings.topic:
                    # Experts that name the same Python object share its thread.
                    model = _load(task, settings, folder, tracker, threads[settings.python or name])
                    self._models.append((place, Caller(model, settings, tracker), checker))
            except UsageError as error:
                raise UsageError(f"experts.{name}: {error}") from error.__cause__

    async def ask(self, events: list[Event]) -> Floats:
        """Return answers of shape (events, experts, width), with NaN where an expert sleeps or answers on a topic."""
        answers = np.empty((len(events), *self._shape))
        answers.fill(np.nan)
        for place, read, checker in self._fields:
            answers[:, place] = checker.check(read(events))
        if self._models:
            said = await asyncio.gather(*(caller.ask(events) for _, caller, _ in self._models))
            for (place, _, checker), values in zip(self._models, said, strict=True):
                answers[:, place] = checker.check(values)
        return answers

    def accept(self, name: str, values: list[Any]) -> Floats:
        """Check and scale answers that came on a topic. Returns shape (values, width)."""
        return self._checkers[name].check(values)

    def health(self) -> dict[str, Health]:
        return {name: tracker.health() for name, tracker in self._trackers.items()}

    async def close(self) -> None:
        for _, caller, _ in self._models:
            await caller.close()


def _load(task: Task, settings: ExpertSettings, folder: Path, tracker: HealthTracker, thread: ModelThread) -> Model:
    if settings.http:
        from reweigh.experts.adapters.http import RemoteModel  # aiohttp is slow to import

        return RemoteModel(task, settings, tracker)
    return LocalModel(LOADERS[settings.kind](task, settings, folder, tracker), thread)
