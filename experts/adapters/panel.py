"""All the experts of an ensemble, asked together."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reweigh.experts.adapters.answers import Checker
from reweigh.experts.adapters.calling.caller import Caller
from reweigh.experts.adapters.calling.shadow import ShadowCaller
from reweigh.experts.adapters.calling.thread import LocalModel, ModelThread
from reweigh.experts.adapters.fields import Event, column_getter
from reweigh.experts.adapters.health import Health, HealthTracker
from reweigh.experts.adapters.kinds.field import FieldSettings
from reweigh.experts.adapters.kinds.topic import TopicSettings
from reweigh.experts.adapters.model import LoadContext
from reweigh.experts.adapters.settings import ExpertSettings, ModelSettings
from reweigh.experts.errors import UsageError
from reweigh.experts.learning.steps import Floats
from reweigh.experts.task import Task


class _FieldExpert(NamedTuple):
    column: int
    read: Callable[[list[Event]], list[Any]]
    checker: Checker


class _CalledExpert(NamedTuple):
    name: str
    column: int
    caller: Caller
    checker: Checker


OnLateAnswers = Callable[[str, Floats], None]
"""Takes a shadow's name, and its answers to the events of an `ask` that has returned, of shape (events, width)."""


class Panel:
    """Use it from one event loop, by any number of tasks. Whatever an expert does, asking it does not raise.

    With `shadow_wait`, a shadow is waited for about that many seconds at most, and misses the events that it cannot
    keep up with. Without, it is asked like any other expert, as suits a replay.
    """

    def __init__(
        self, task: Task, experts: Mapping[str, ExpertSettings], folder: Path, shadow_wait: float | None = None
    ) -> None:
        self._shadow_wait = shadow_wait
        self._shape = (len(experts), task.width)
        self.versions: dict[str, str] = {}
        """For each expert that has either: its `version`, then the fingerprint of the model that was loaded."""
        self._trackers: dict[str, HealthTracker] = {}
        self._checkers: dict[str, Checker] = {}
        self._fields: list[_FieldExpert] = []
        self._models: list[_CalledExpert] = []
        self._on_topics: list[tuple[int, HealthTracker]] = []
        self._threads: defaultdict[str, ModelThread] = defaultdict(ModelThread)
        for name, settings in experts.items():
            try:
                self._add(name, settings, task, folder)
            except UsageError as error:
                raise UsageError(f"experts.{name}: {error}") from error.__cause__

    @property
    def calls_models(self) -> bool:
        """If not, `read` gives all that `ask` would, without the event loop."""
        return bool(self._models)

    def read(self, events: list[Event]) -> Floats:
        """Return the answers that the events hold, of shape (events, experts, width), with NaN for all others."""
        if len(events) == 1:  # as in most requests, where numpy would cost more than it saves
            row = [[math.nan] * self._shape[1]] * self._shape[0]
            for column, read, checker in self._fields:
                row[column] = checker.check_one(read(events)[0])
            return np.array([row])
        answers = np.empty((len(events), *self._shape))
        answers.fill(np.nan)
        for column, read, checker in self._fields:
            answers[:, column] = checker.check(read(events))
        return answers

    async def ask(
        self, events: list[Event], deadline: float | None = None, late: OnLateAnswers | None = None
    ) -> Floats:
        """Like `read`, with the models' answers too. One that has not answered after `deadline` seconds sleeps.

        Tasks that ask at the same time share calls to the models.
        """
        answers = self.read(events)
        if self._models and events:
            replies = await asyncio.gather(*(self._ask_one(model, events, deadline, late) for model in self._models))
            for model, values in zip(self._models, replies, strict=True):
                if values is not None:
                    answers[:, model.column] = model.checker.check(values)
        return answers

    def observe(self, answers: Floats) -> None:
        """Show it the answers that events were predicted with, from which it sees a topic expert fall silent."""
        for column, tracker in self._on_topics:
            tracker.attended(len(answers), int(np.count_nonzero(~np.isnan(answers[:, column, 0]))))

    def accept(self, name: str, values: list[Any]) -> Floats:
        """Check and scale answers that came on a topic. Returns shape (values, width)."""
        return self._checkers[name].check(values)

    def health(self) -> dict[str, Health]:
        return {name: tracker.health() for name, tracker in self._trackers.items()}

    async def close(self) -> None:
        for model in self._models:
            await model.caller.close()

    async def _ask_one(
        self, model: _CalledExpert, events: list[Event], deadline: float | None, late: OnLateAnswers | None
    ) -> list[Any] | None:
        if not isinstance(model.caller, ShadowCaller):
            return await model.caller.ask(events, deadline)

        def hand_over(values: list[Any]) -> None:
            answers = model.checker.check(values)
            if late:
                late(model.name, answers)

        return await model.caller.ask_briefly(events, hand_over)

    def _add(self, name: str, settings: ExpertSettings, task: Task, folder: Path) -> None:
        column, on_topic = len(self._trackers), isinstance(settings, TopicSettings)
        error_text = isinstance(settings, ModelSettings) and settings.error_text
        tracker = self._trackers[name] = HealthTracker(name, error_text, sees_events=not on_topic)
        checker = self._checkers[name] = Checker(task, settings, tracker)
        context = LoadContext(task, folder, tracker)
        if isinstance(settings, FieldSettings):
            self._fields.append(_FieldExpert(column, column_getter(settings.field), checker))
        elif isinstance(settings, ModelSettings):
            self._models.append(_CalledExpert(name, column, self._caller(name, settings, context), checker))
        elif not settings.shadow:  # a shadow's answers mostly come after the predictions
            self._on_topics.append((column, tracker))
        if version := " ".join(filter(None, (settings.version, context.fingerprint))):
            self.versions[name] = version

    def _caller(self, name: str, settings: ModelSettings, context: LoadContext) -> Caller:
        model = settings.load(context)
        if callable(model):
            model = LocalModel(model, self._threads[settings.shared_object or name], context.tracker)
        if settings.shadow and self._shadow_wait is not None:
            return ShadowCaller(model, settings, context.tracker, self._shadow_wait)
        return Caller(model, settings, context.tracker)
