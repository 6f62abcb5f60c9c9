"""The three rules. `earcp` is one ensemble, or one in each group and one above; the topmost may be gated."""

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
from reweigh.experts.learning.rules.earcp.weigher import MemoryMember
from reweigh.experts.learning.rules.earcp.whitepaper import Whitepaper
from reweigh.experts.learning.rules.member import Member, MemberOutput, serve_between
from reweigh.experts.learning.rules.mixture import TOP, Mixture
from reweigh.experts.learning.rules.rule import ExpertScores, RuleInput, Run
from reweigh.experts.learning.steps import Floats, Ints
from reweigh.experts.learning.stored import State, places, to_state
from reweigh.experts.task import Task

UNDO_FADE = 0.999
"""A gate takes a label back by a step the other way, smaller by this for each label learned since."""


class WhitepaperRule(Mixture):
    learns_on_arrival = True

    def build_members(self) -> dict[str, Member]:
        setup = self.setup
        return {"whitepaper": Whitepaper(setup.task, setup.experts, setup.settings.of_rule, setup.folder)}


class HedgeRule(Mixture):
    def build_members(self) -> dict[str, Member]:
        setup = self.setup
        return {"hedge": Hedge(setup.task, setup.experts, setup.settings.of_rule, setup.folder)}


class EarcpRule(Mixture):
    def build_members(self) -> dict[str, Member]:
        setup = self.setup
        return _earcp(setup.task, setup.experts, setup.settings.of_rule, setup.folder)

    @classmethod
    def propose(cls, member: State, events: RuleInput) -> tuple[Floats, Ints]:
        if gate.is_gated(member):
            return gate.propose(member, events.context), np.arange(len(events.slot))
        return super().propose(member, events)

    @classmethod
    def check_member(cls, member: State, experts: int, context_fields: int) -> None:
        if gate.is_gated(member):
            gate.check_gate(member, experts, context_fields)
        else:
            super().check_member(member, experts, context_fields)


class Gated(MemoryMember):
    def __init__(self, inner: Earcp, settings: GateSettings, seed: int, half_life: float | None) -> None:
        self.memory, self._inner, self._half_life = inner.memory, inner, half_life or np.inf
        fields, units = len(settings.fields), settings.hidden
        memory = inner.memory.under(f"gate of {units} on {settings.fields}")
        start = np.random.default_rng(seed).normal(size=(units, fields + 1)) / np.sqrt(fields)
        self._optimiser = gate.Optimiser(
            settings.rate, memory.shared("step_count", np.zeros(1)), memory.shared("step_square", np.zeros(1))
        )
        self._network = gate.Network(
            field_count=memory.shared("field_count", np.zeros(fields)),
            field_mean=memory.shared("field_mean", np.zeros(fields)),
            field_variance=memory.shared("field_variance", np.zeros(fields)),
            hidden=memory.shared("hidden", start),
            output=memory.per_expert("output", units + 1),
            share=np.array([settings.share]),
            floor=np.array([max(inner.floor, TINY)]),
        )

    @property
    def kind(self) -> str:
        return self._inner.kind

    def run(self, run: Run, out: MemberOutput) -> None:
        discount = np.exp2(-run.age / self._half_life) * np.where(run.weight < 0, UNDO_FADE**run.since, 1.0)
        discounted = run._replace(weight=run.weight * discount)
        gate.take_steps(self._network, self._optimiser, discounted, self._inner.follow(run), out)

    def publish(self) -> State:
        network = gate.Network._make(array.copy() for array in self._network)
        return to_state(gate.PublishedGate(self._inner.weights(), network))

    def expert_scores(self) -> ExpertScores:
        return self._inner.expert_scores()


class ExpertGroup(MemoryMember):
    """An ensemble of some of the experts. The others get no weight from it, and it sleeps when all its own do."""

    def __init__(self, inner: Earcp, experts: tuple[str, ...]) -> None:
        self.memory, self._inner = inner.memory, inner
        self._columns, self._count = places(inner.memory.experts, experts), len(experts)

    @property
    def kind(self) -> str:
        return "Group"

    def run(self, run: Run, out: MemberOutput) -> None:
        history = self._inner.follow(run._replace(answers=run.answers.take(self._columns, axis=1)))
        serve_between(run, self._spread(history.T, 0.0).T, out)

    def publish(self) -> State:
        return {"weights": self._spread(self._inner.weights(), 0.0)}

    def expert_scores(self) -> ExpertScores:
        return ExpertScores._make(self._spread(values, np.nan) for values in self._inner.expert_scores())

    def _spread(self, own: Floats, elsewhere: float) -> Floats:
        everyone = np.full((self._count, *own.shape[1:]), elsewhere)
        everyone[self._columns] = own
        return everyone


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
    members = {name: ExpertGroup(Earcp(task, group, settings, folder), experts) for name, group in groups.items()}
    return {**members, TOP: top}


def _topmost(task: Task, experts: Sequence[str], settings: EarcpSettings, folder: Path) -> Member:
    ensemble = Earcp(task, experts, settings, folder)
    return Gated(ensemble, settings.gate, settings.seed, settings.delay_half_life) if settings.gate else ensemble


def _require_known(key: str, names: Iterable[str], experts: Sequence[str]) -> None:
    for name in names:
        if name not in experts:
            nearest = difflib.get_close_matches(name, experts, 1, 0)[0]
            raise UsageError(f"{key}: {name!r} is not an expert that can have weight; did you mean {nearest!r}?")
