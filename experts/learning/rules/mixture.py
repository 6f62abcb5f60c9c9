"""A rule made of members that each weigh the experts, and a top member that weighs them as if they were experts.

With wⱼᵢ the weight that member j gives expert i, and tⱼ the top's weight for member j, expert i counts Σⱼ tⱼ wⱼᵢ.
Each member's prediction is recorded in the receipt, so that the top learns from what was really served.
"""

from abc import abstractmethod
from collections.abc import Iterator
from itertools import takewhile

import numpy as np

from reweigh.experts.learning.compiled import kernel
from reweigh.experts.learning.rules.member import Member, MemberOutput, PublishedWeights, blend_rows
from reweigh.experts.learning.rules.rule import ExpertScores, Forecast, Rule, RuleInput, RuleSetup, Run
from reweigh.experts.learning.steps import Flags, Floats, Ints
from reweigh.experts.learning.stored import ExpertMap, State, StoredPart, from_state, require
from reweigh.experts.task import Task

TOP = "top"


class Mixture(Rule):
    def __init__(self, setup: RuleSetup) -> None:
        super().__init__(setup)
        self.members = self.build_members()
        self.recorded = tuple(self.members)

    @abstractmethod
    def build_members(self) -> dict[str, Member]:
        """Return one member, or several and then one named `TOP`, whose experts are the others."""

    @classmethod
    def propose(cls, member: State, events: RuleInput) -> tuple[Floats, Ints]:
        """From what one member published, return a table of weights and the row of it that each event uses."""
        return member["weights"][None], np.zeros(len(events.slot), np.int64)

    @classmethod
    def check_member(cls, member: State, experts: int, context_fields: int) -> None:
        from_state(PublishedWeights, member, experts=experts)

    def run(self, run: Run, recorded: Floats) -> Forecast:
        outputs = _Outputs(run.answers, recorded)
        for index, (name, member) in enumerate(self.members.items()):
            if name == TOP:
                member.run(run._replace(answers=outputs.as_answers(run.origin)), outputs.of_top())
            else:
                member.run(run, outputs.of_member(index))
        return outputs.forecast(run.serve)

    def publish(self) -> dict[str, State]:
        return {name: member.publish() for name, member in self.members.items()}

    @classmethod
    def serve(cls, published: dict[str, State], events: RuleInput, recorded: Floats) -> Forecast:
        require(len(recorded) == len(published), "a mixture's receipts do not name its members")
        serve, outputs = np.ones(len(events.slot), np.bool_), _Outputs(events.answers, recorded)
        for index, (name, member) in enumerate(published.items()):
            table, row = cls.propose(member, events)
            if name == TOP:
                blend_rows(table, row, serve, outputs.as_answers(slice(None)), outputs.of_top())
            else:
                blend_rows(table, row, serve, events.answers, outputs.of_member(index))
        return outputs.forecast(serve)

    @classmethod
    def check_published(cls, published: dict[str, State], task: Task, experts: int, context_fields: int) -> None:
        require(published and (len(published) > 1) == (list(published)[-1] == TOP), "a mixture has no top")
        for name, member in published.items():
            cls.check_member(member, len(published) - 1 if name == TOP else experts, context_fields)

    def dump(self) -> dict[str, StoredPart]:
        return {name: StoredPart(member.kind, member.dump()) for name, member in self.members.items()}

    def load(self, parts: dict[str, StoredPart], experts: tuple[str, ...]) -> None:
        """Take over what members of the same name and kind learned; the others start afresh."""
        of_experts = ExpertMap.between(experts, self.setup.experts)
        of_members = ExpertMap.between(list(takewhile(TOP.__ne__, parts)), list(self.members)[:-1])
        for name, member in self.members.items():
            if name in parts and parts[name].kind == member.kind:
                member.load(parts[name].state, of_members if name == TOP else of_experts)

    def expert_scores(self) -> Iterator[ExpertScores]:
        return filter(None, (member.expert_scores() for name, member in self.members.items() if name != TOP))


class _Outputs:
    """Room for what the members and the top make of some events. `predictions` is (members, events, width)."""

    def __init__(self, answers: Floats, predictions: Floats) -> None:
        lower = max(len(predictions) - 1, 1)
        self._predictions = predictions
        self._weights = np.empty((lower, *answers.shape[:2]))
        self._top_weights = np.ones((len(answers), lower))

    def of_member(self, index: int) -> MemberOutput:
        return MemberOutput(self._weights[index], self._predictions[index])

    def of_top(self) -> MemberOutput:
        return MemberOutput(self._top_weights, self._predictions[-1])

    def as_answers(self, steps: Ints | slice) -> Floats:
        """The members' predictions, laid out as the top's answers."""
        return np.ascontiguousarray(self._predictions[:-1].transpose(1, 0, 2)[steps])

    def forecast(self, serve: Flags) -> Forecast:
        weights = np.zeros(self._weights.shape[1:])
        _multiply(self._top_weights, self._weights, serve, weights)
        return Forecast(weights)


@kernel
def _multiply(top_weights: Floats, member_weights: Floats, serve: Flags, weights: Floats) -> None:
    members, steps, experts = member_weights.shape
    for k in range(steps):
        if serve[k]:
            for j in range(members):
                if top_weights[k, j] > 0:  # A member that sleeps leaves its weights unwritten.
                    for i in range(experts):
                        weights[k, i] += top_weights[k, j] * member_weights[j, k, i]
