"""A rule: members that each weigh the experts, and a top member that weighs them as if they were experts."""

from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from reweigh.experts.learning.compiled import kernel
from reweigh.experts.learning.rules.earcp import gate
from reweigh.experts.learning.rules.member import Flags, Ints, Member, Run, blend_rows
from reweigh.experts.learning.steps import Floats
from reweigh.experts.learning.stored import State, places

TOP = "top"


class Published(Struct):
    """A rule's weights at one moment. The top member, if there is one, comes last."""

    members: dict[str, State]

    def serve(self, answers: Floats, slot: Ints, context: Floats) -> tuple[Floats, Floats]:
        """Return each event's weights, and what each member said."""
        serve = np.ones(len(slot), np.bool_)
        layers = Layers(len(self.members), answers, np.full((len(self.members), len(slot), answers.shape[2]), np.nan))
        for index, (name, member) in enumerate(self.members.items()):
            table, row = self.propose(member, slot, context)
            if name == TOP:
                blend_rows(table, row, serve, layers.below(slice(None)), layers.trust, layers.said[index])
            else:
                blend_rows(table, row, serve, answers, layers.used[index], layers.said[index])
        return layers.weights(serve), layers.said

    @staticmethod
    def propose(member: State, slot: Ints, context: Floats) -> tuple[Floats, Ints]:
        """Return a table of weights, and the row of it that each event uses."""
        if "by_segment" in member:
            return member["by_segment"].take(slot, axis=0, mode="clip").astype(np.float64), np.arange(len(slot))
        if "gate mix" in member:
            return gate.propose(member, context), np.arange(len(slot))
        return member["weights"][None], np.zeros(len(slot), np.int64)


class Stored(Struct):
    kind: str
    state: State


@dataclass
class Rule:
    members: dict[str, Member]
    """Several need a last one named `TOP`, whose experts are the others."""
    on_arrival: bool = False
    """Learn a label as it comes even where silence means negative, though that rewards the alarmist."""
    tempered: bool = False
    """Learn little from an error far larger than any before it."""

    def run(self, run: Run, said: Floats) -> Floats:
        """Take the steps, and return the weights of those served. `said` is (members, steps, width)."""
        layers = Layers(len(self.members), run.answers, said)
        for index, (name, member) in enumerate(self.members.items()):
            if name == TOP:
                member.run(run._replace(answers=layers.below(run.origin)), layers.trust, said[index])
            else:
                member.run(run, layers.used[index], said[index])
        return layers.weights(run.serve)

    def publish(self) -> Published:
        return Published({name: member.publish() for name, member in self.members.items()})

    def dump(self) -> dict[str, Stored]:
        return {name: Stored(member.kind, member.state) for name, member in self.members.items()}

    def adopt(self, stored: dict[str, Stored], experts: tuple[str, ...], former: tuple[str, ...]) -> None:
        """Take over what members of the same name and kind learned; the others start afresh."""
        for name, member in self.members.items():
            if name not in stored or stored[name].kind != member.kind:
                continue
            now, then = (tuple(self.members)[:-1], tuple(stored)[:-1]) if name == TOP else (experts, former)
            if now == then:
                member.state = stored[name].state
            else:
                member.adopt(stored[name].state, places(now, then))


class Layers:
    """Room for what the members and the top make of some events."""

    def __init__(self, members: int, answers: Floats, said: Floats) -> None:
        lower = max(members - 1, 1)
        self.said = said
        self.used = np.empty((lower, *answers.shape[:2]))
        self.trust = np.ones((len(answers), lower))

    def below(self, steps: Ints | slice) -> Floats:
        """The members' predictions, laid out as the top's answers."""
        return np.ascontiguousarray(self.said[:-1].transpose(1, 0, 2)[steps])

    def weights(self, serve: Flags) -> Floats:
        weights = np.zeros(self.used.shape[1:])
        _multiply(self.trust, self.used, serve, weights)
        return weights


@kernel
def _multiply(trust: Floats, used: Floats, serve: Flags, weights: Floats) -> None:
    members, steps, experts = used.shape
    for k in range(steps):
        if serve[k]:
            for j in range(members):
                for i in range(experts if trust[k, j] > 0 else 0):  # A member that sleeps leaves `used` unwritten.
                    weights[k, i] += trust[k, j] * used[j, k, i]
