"""Serves what the blend published. One kernel runs all its members, as a call costs more than an event's arithmetic."""

import numpy as np

from reweigh.experts.learning.compiled import kernel
from reweigh.experts.learning.rules.member import blend
from reweigh.experts.learning.rules.rule import Forecast, RuleInput
from reweigh.experts.learning.steps import Floats, Ints
from reweigh.experts.learning.stored import State, require


class BlendServer:
    def __init__(self, published: dict[str, State]) -> None:
        *members, top = (
            member["by_segment"] if "by_segment" in member else member["weights"][None] for member in published.values()
        )
        self._weights = np.concatenate(members, dtype=np.float64)
        """Each member's rows in turn: one for each slot, of which the last stands for all later slots."""
        self._ends = np.cumsum([0, *map(len, members)])
        self._top = np.array(top[0], np.float64)

    def __call__(self, events: RuleInput, recorded: Floats) -> Forecast:
        count, experts, _ = events.answers.shape
        members = len(self._top)
        require(len(recorded) == members + 1, "the blend's receipts do not name its members")
        weights, shares = np.zeros((count, experts)), np.empty((members + 1, max(experts, members)))
        _serve(self._weights, self._ends, self._top, events.answers, events.slot, shares, recorded, weights)
        return Forecast(weights)


@kernel
def _serve(
    table: Floats,
    ends: Ints,
    top: Floats,
    answers: Floats,
    slot: Ints,
    shares: Floats,
    recorded: Floats,
    weights: Floats,
) -> None:
    members, experts = len(top), answers.shape[1]
    for k in range(len(slot)):
        for j in range(members):
            blend(table[min(ends[j] + slot[k], ends[j + 1] - 1)], answers[k], shares[j], recorded[j, k])
        blend(top, recorded[:members, k], shares[members], recorded[members, k])
        for j in range(members):
            if shares[members, j] > 0:
                for i in range(experts):
                    weights[k, i] += shares[members, j] * shares[j, i]
