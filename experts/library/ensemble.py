"""The learner as a library: predict now, learn later by id, with no Kafka."""

import math
import os
import time as clock
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, Literal, Self, get_args

import msgspec
import numpy as np
from pydantic import ValidationError

from reweigh.experts.errors import UsageError
from reweigh.experts.formats import Format
from reweigh.experts.learning.learner import Learner
from reweigh.experts.learning.receipts import read_receipt
from reweigh.experts.learning.settings import LearnerSettings
from reweigh.experts.learning.steps import Events, Receipts, Step, Steps
from reweigh.experts.library.values import LocalExpert, context_of, is_number, label_of, text_of, value_of
from reweigh.experts.segment import segment_hash
from reweigh.experts.settings import parse_duration
from reweigh.experts.task import Task, TaskKind
from reweigh.experts.usercode import describe

Id = str | int
Time = float | datetime | None


class _Event(msgspec.Struct, array_like=True):
    served_at: float
    layout: int
    receipt: bytes
    label: list[float] | None = None
    weight: float = 1.0
    labelled_at: float = 0.0
    withdrawn: bool = False


class _Saved(msgspec.Struct):
    learner: bytes
    layouts: list[bytes]
    events: dict[str, _Event]
    latest: float | None


SAVED = Format[_Saved]("a saved ensemble", b"rwB", _Saved, first_named=b"ensemble")


class Ensemble:
    """Blends several models' answers, and reweighs the models as labels come. Not for several threads at once.

    >>> ensemble = Ensemble({"low": lambda x: x - 4, "high": lambda x: x + 2}, task="regression")
    >>> ensemble.predict(10, id="monday")
    9.0
    >>> ensemble.learn("monday", 12)
    >>> ensemble.weights["high"] > 0.5
    True

    `experts` are objects with `predict(x)`, functions of x, or names of fields of x: in a dict, by name, or in a list.
    `ttl` and `silence` are those of the config's `[labels]`, and other keywords those of its `[learner]`.
    The latest `keep` events can be labelled or corrected.
    """

    def __init__(
        self,
        experts: Mapping[str, Any] | Sequence[Any],
        task: TaskKind,
        *,
        classes: Sequence[Any] = (),
        outputs: int = 1,
        ttl: str | None = None,
        silence: Literal["unknown", "negative"] = "unknown",
        keep: int = 1_000_000,
        **learner: Any,
    ) -> None:
        self._classes = [name.item() if isinstance(name, np.generic) else name for name in classes]
        self._task = _task(task, tuple(map(text_of, self._classes)), outputs)
        self._ttl = math.inf if ttl is None else parse_duration(ttl)
        if silence != "unknown" and (silence, task, ttl is None) != ("negative", "binary", False):
            raise UsageError('silence is "unknown", or "negative" for a binary task with a ttl, as in ttl="90d"')
        if not isinstance(keep, int) or keep < 1 or not self._ttl:
            raise UsageError("keep and ttl must be above 0, or no event could ever be labelled")
        self._silence, self._keep = silence, keep
        self._experts = {name: LocalExpert(name, model, self._task) for name, model in _named(experts).items()}
        self._settings = _settings(learner)
        self._folder = Path.cwd()
        self._learner = self._new_learner()
        self._events: OrderedDict[str, _Event] = OrderedDict()
        self._layouts: list[bytes] = []
        self._latest: float | None = None
        """The latest time that the user gave. Until there is one, the wall clock runs."""

    def predict(self, x: Any, id: Id | None = None, *, segment: Any = None, time: Time = None) -> Any:
        """Return the blend of the experts' answers to one event, or None if none answers.

        Give an `id` to learn from the event later. A repeated id gets its first prediction again.
        """
        key, now = None if id is None else _key(id), self._now(time)
        if key and key in self._events and now <= self._events[key].served_at + self._ttl:
            return self.explain(key)["prediction"]
        answers, errors = zip(*(expert.ask(x) for expert in self._experts.values()), strict=True)
        if all(errors):
            raise UsageError(f"every expert failed on this x; the first with {describe(errors[0])}") from errors[0]
        context = context_of(x, self._settings.context_fields)
        hashed = segment_hash(segment)
        if key is not None:
            self._advance(now, time)
        served = self._learner.weights().serve(
            Events(np.array([answers]), np.array([hashed], np.uint64), context[None])
        )
        if key is not None:
            if served.receipts.layout not in self._layouts:
                self._layouts.append(served.receipts.layout)
            event = _Event(now, self._layouts.index(served.receipts.layout), served.receipts.rows.tobytes())
            self._tell(Step.SERVED, event, now)
            self._events[key] = event
            while len(self._events) > self._keep:
                self._events.popitem(last=False)
        return value_of(served.prediction[0].tolist(), self._classes)

    def learn(self, id: Id, label: Any, *, weight: float = 1.0, time: Time = None) -> None:
        """Learn an event's label. The same again changes nothing, another corrects it, and None withdraws it."""
        vector, now = None if label is None else label_of(label, self._task), self._now(time)
        event = self._find(id)
        if now > event.served_at + self._ttl:
            raise UsageError(f"the ttl of event {id!r} has ended; raise ttl to learn from labels this late")
        if not is_number(weight) or weight < 0:
            raise UsageError(f"weight {weight!r} is not a finite number from 0 up")
        self._advance(now, time)
        if (event.label, event.weight) == (vector, weight) if vector else event.withdrawn:
            return
        if event.label:
            self._tell(Step.UNDONE, event, event.labelled_at)
        event.label, event.weight, event.labelled_at = None, 1.0, max(now, event.served_at)
        if event.withdrawn:
            self._tell(Step.REINSTATED, event, event.labelled_at)
        event.label, event.weight, event.withdrawn = vector, float(weight), vector is None
        self._tell(Step.LABELLED if vector else Step.WITHDRAWN, event, event.labelled_at)

    @property
    def weights(self) -> dict[str, float]:
        """For an event with no segment that every expert answers."""
        return {name: expert.weight for name, expert in self._learner.diagnostics().experts.items()}

    def diagnostics(self) -> dict[str, Any]:
        """Counts, losses, entropy, and each expert's weight, performance and coherence, as in `status --json`."""
        return msgspec.to_builtins(self._learner.diagnostics())

    def explain(self, id: Id) -> dict[str, Any]:
        """How an event was served, and its label."""
        event = self._find(id)
        served = read_receipt(self._layouts[event.layout], event.receipt)
        label = self._classes[event.label.index(1)] if self._classes and event.label else value_of(event.label, ())
        return served | {
            "prediction": value_of(served["prediction"], self._classes),
            "experts": {name: value_of(answer, self._classes) for name, answer in served["experts"].items()},
            "label": label,
        }

    def save(self, path: str | Path) -> None:
        """Write what was learned, and the events that can still be labelled. The models themselves are not saved."""
        data = SAVED.encode(_Saved(self._learner.dump(), self._layouts, self._events, self._latest))
        with NamedTemporaryFile(dir=Path(path).parent, prefix=Path(path).name, delete=False) as file:
            try:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
                os.replace(file.name, path)
            finally:
                Path(file.name).unlink(missing_ok=True)

    def load(self, path: str | Path) -> Self:
        """Take over a saved state, fitted by name to this ensemble's experts. If it fails, nothing changes."""
        saved, learner = SAVED.decode(Path(path).read_bytes()), self._new_learner()
        learner.load(saved.learner)
        self._learner, self._layouts, self._latest = learner, saved.layouts, saved.latest
        self._events = OrderedDict(saved.events)
        return self

    def __repr__(self) -> str:
        weights = ", ".join(f"{name} {weight:.3f}" for name, weight in self.weights.items())
        return f"<Ensemble, {self._task.kind} by {self._settings.rule}: {weights}>"

    def _new_learner(self) -> Learner:
        names = list(self._experts)
        return Learner(self._task, names, self._settings, silence=self._silence, ttl=self._ttl, folder=self._folder)

    def _find(self, id: Id) -> _Event:
        if event := self._events.get(_key(id)):
            return event
        raise UsageError(f"no event has id {id!r}: call predict(x, id) first, or raise ttl or keep if it is forgotten")

    def _now(self, time: Time) -> float:
        if time is None:
            return clock.time() if self._latest is None else self._latest
        if not isinstance(time, datetime) and not is_number(time):
            raise UsageError(f"time {time!r} is neither a datetime nor a number of seconds")
        return time.timestamp() if isinstance(time, datetime) else float(time)

    def _advance(self, now: float, given: Time) -> None:
        """Forget the events whose ttl has ended."""
        if given is not None:
            self._latest = now if self._latest is None else max(now, self._latest)
        while self._events and next(iter(self._events.values())).served_at + self._ttl < now:
            _, event = self._events.popitem(last=False)
            if self._silence == "negative" and event.label:
                self._tell(Step.SETTLED, event, event.labelled_at)
            elif self._silence == "negative" and not event.withdrawn:
                self._tell(Step.SILENT, event, event.served_at + self._ttl)

    def _tell(self, step: Step, event: _Event, at: float) -> None:
        label = np.array([event.label or [0.0] * self._task.width])
        steps = Steps(
            np.array([step], np.uint8), np.array([at]), np.array([event.served_at]), label, np.array([event.weight])
        )
        self._learner.learn(
            steps, Receipts(self._layouts[event.layout], np.frombuffer(event.receipt, np.uint8)[None].copy())
        )


def _key(id: object) -> str:
    if not isinstance(id, str | int | np.integer) or id == "":
        raise UsageError(f"id {id!r} is neither text nor an integer")
    return text_of(id)


def _named(experts: Mapping[str, Any] | Sequence[Any]) -> dict[str, Any]:
    if not isinstance(experts, Mapping | list | tuple) or not experts:
        raise UsageError('experts must be a dict or a list of one or more models, as in {"forest": forest}')
    if isinstance(experts, Mapping):
        return {str(name): model for name, model in experts.items()}
    names = [model if isinstance(model, str) else getattr(model, "__name__", type(model).__name__) for model in experts]
    numbered = [name if names.count(name) == 1 else f"{name}-{place}" for place, name in enumerate(names)]
    return dict(zip(numbered, experts, strict=True))


def _task(kind: TaskKind, classes: tuple[str, ...], outputs: int) -> Task:
    if kind not in get_args(TaskKind):
        raise UsageError(f'task {kind!r} is not "binary", "multiclass" or "regression"')
    if not 2 <= len(set(classes)) == len(classes) if kind == "multiclass" else classes:
        raise UsageError('classes are two or more distinct names, for task="multiclass" and no other')
    if not isinstance(outputs, int) or outputs < 1 or (outputs > 1 and kind != "regression"):
        raise UsageError('outputs is the length of the target, from 1 up, for task="regression" and no other')
    return Task(kind, classes, outputs)


def _settings(keywords: dict[str, Any]) -> LearnerSettings:
    try:
        return LearnerSettings.model_validate(keywords)
    except ValidationError as error:
        problem = error.errors()[0]
        unknown = problem["type"] == "extra_forbidden"
        message = "there is no such setting; see [learner] in the config reference" if unknown else problem["msg"]
        key = ".".join(map(str, problem["loc"])) or "learner"
        raise UsageError(f"{key}: {message.removeprefix('Value error, ')}") from None
