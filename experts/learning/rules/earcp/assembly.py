"""Builds the three rules. `earcp` is one ensemble, or one in each group and one above; the topmost may be gated."""

import difflib
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np

from reweigh.experts.errors import UsageError
from reweigh.experts.learning.rules.earcp import gate
from reweigh.experts.learning.rules.earcp.corrected import Earcp
from reweigh.experts.learning.rules.earcp.hedge import Hedge
from reweigh.experts.learning.rules.earcp.settings import EarcpSettings, GateSettings
from reweigh.experts.learning.rules.earcp.updates import TINY
from reweigh.experts.learning.rules.earcp.weigher import Remembering
from reweigh.experts.learning.rules.earcp.whitepaper import Whitepaper
from reweigh.experts.learning.rules.member import Member, Run, serve_between
from reweigh.experts.learning.rules.rule import TOP, Rule
from reweigh.experts.learning.settings import LearnerSettings
from reweigh.experts.learning.steps import Floats
from reweigh.experts.learning.stored import State, places
from reweigh.experts.task import Task

UNDO_FADE = 0.999
"""A gate takes a label back by a step the other way, smaller by this for each label learned since."""


class Gated(Remembering):
    def __init__(self, inner: Earcp, settings: GateSettings, seed: int, half_life: float | None) -> None:
        self.memory, self._inner = inner.memory, inner
        self._rate, self._half_life = settings.rate, half_life or np.inf
        fields, units = len(settings.fields), settings.hidden
        memory = inner.memory.under(f"gate of {units} on {settings.fields}")
        start = np.random.default_rng(seed).normal(size=(units, fields + 1)) / np.sqrt(fields)
        self._pace = memory.shared("pace", np.zeros(2))
        self._network = gate.Network(
            fields=memory.shared("fields", np.zeros((fields, 3))),
            hidden=memory.shared("hidden", start),
            output=memory.per_expert("output", units + 1),
            mix=np.array([settings.share, max(inner.floor, TINY)]),
        )

    @property
    def kind(self) -> str:
        return self._inner.kind

    def run(self, run: Run, used: Floats, said: Floats) -> None:
        discount = np.exp2(-run.age / self._half_life) * np.where(run.weight < 0, UNDO_FADE**run.since, 1.0)
        gate.take_steps(self._network, self._pace, self._rate, run, discount, self._inner.follow(run), used, said)

    def publish(self) -> State:
        return self._inner.publish() | {f"gate {name}": array.copy() for name, array in self._network._asdict().items()}

    def vitals(self) -> tuple[Floats, Floats]:
        return self._inner.vitals()

    def trails(self) -> tuple[Floats, Floats]:
        return self._inner.trails()


class Group(Remembering):
    """An ensemble of some of the experts. The others get no weight from it, and it sleeps when all its own do."""

    def __init__(self, inner: Earcp, experts: tuple[str, ...]) -> None:
        self.memory, self._inner = inner.memory, inner
        self._columns, self._count = places(inner.memory.experts, experts), len(experts)

    def run(self, run: Run, used: Floats, said: Floats) -> None:
        history = self._inner.follow(run._replace(answers=run.answers.take(self._columns, axis=1)))
        serve_between(run, self._spread(history.T, 0.0).T, used, said)

    def publish(self) -> State:
        return {"weights": self._spread(self._inner.weights(), 0.0)}

    def vitals(self) -> tuple[Floats, Floats]:
        performance, coherence = self._inner.vitals()
        return self._spread(performance, np.nan), self._spread(coherence, np.nan)

    def trails(self) -> tuple[Floats, Floats]:
        performance, coherence = self._inner.trails()
        return self._spread(performance, np.nan), self._spread(coherence, np.nan)

    def _spread(self, own: Floats, elsewhere: float) -> Floats:
        everyone = np.full((self._count, *own.shape[1:]), elsewhere)
        everyone[self._columns] = own
        return everyone


def published_rule(task: Task, experts: tuple[str, ...], settings: LearnerSettings, folder: Path) -> Rule:
    try:
        if settings.rule == "whitepaper":
            return Rule({"whitepaper": Whitepaper(task, experts, settings.whitepaper, folder)}, on_arrival=True)
        if settings.rule == "hedge":
            return Rule({"hedge": Hedge(task, experts, settings.hedge, folder)})
        return Rule(_earcp(task, experts, settings.earcp, folder))
    except UsageError as error:
        raise UsageError(f"learner.{settings.rule}: {error}") from error.__cause__


def _earcp(task: Task, experts: tuple[str, ...], settings: EarcpSettings, folder: Path) -> dict[str, Member]:
    grouped = [name for group in settings.groups.values() for name in group]
    _require_known("groups", grouped, experts)
    _require_known("costs", settings.costs, experts)
    if "cost" in settings.shares and (unpriced := [name for name in experts if name not in settings.costs]):
        raise UsageError(f"costs: objectives.cost needs every expert's cost; add {unpriced[0]!r}")
    if not settings.groups:
        return {"earcp": _topmost(task, experts, settings, folder)}

    groups = {f"group {name}": group for name, group in settings.groups.items()}
    if rest := tuple(name for name in experts if name not in grouped):
        groups["the rest"] = rest
    costs = {name: fmean(settings.costs.get(expert, 0.0) for expert in group) for name, group in groups.items()}
    top = _topmost(task, tuple(groups), settings.model_copy(update={"costs": costs}), folder)
    members = {name: Group(Earcp(task, group, settings, folder), experts) for name, group in groups.items()}
    return {**members, TOP: top}


def _topmost(task: Task, experts: Sequence[str], settings: EarcpSettings, folder: Path) -> Member:
    ensemble = Earcp(task, experts, settings, folder)
    return Gated(ensemble, settings.gate, settings.seed, settings.delay_half_life) if settings.gate else ensemble


def _require_known(key: str, names: Iterable[str], experts: Sequence[str]) -> None:
    for name in names:
        if name not in experts:
            nearest = difflib.get_close_matches(name, experts, 1, 0)[0]
            raise UsageError(f"{key}: {name!r} is not an expert that can have weight; did you mean {nearest!r}?")
