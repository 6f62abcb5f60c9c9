"""MLpol: trust each expert by how much following it would have helped.

With ŷ the prediction that was served and pᵢ an expert's answer, a label gives the regret rᵢ = ∇loss(ŷ)·(ŷ − pᵢ), and

    wᵢ ∝ max(Σ rᵢ, 0) / (Σ rᵢ² + max r²)

Source: Gaillard, Stoltz and van Erven, "A second-order bound with excess losses", COLT 2014.
"""

from typing import Annotated, NamedTuple

import numpy as np

from reweigh.experts.learning.compiled import kernel
from reweigh.experts.learning.rules.member import FLOOR, Member, MemberOutput, blend
from reweigh.experts.learning.rules.mixture import Mixture
from reweigh.experts.learning.rules.rule import Run
from reweigh.experts.learning.steps import Floats
from reweigh.experts.learning.stored import ExpertMap, State, from_state, to_state


class MLpolRule(Mixture):
    def build_members(self) -> dict[str, Member]:
        return {"mlpol": MLpol(len(self.setup.experts))}


class MLpolState(NamedTuple):
    regret: Annotated[Floats, "experts"]
    """Σ r."""
    variance: Annotated[Floats, "experts"]
    """Σ r²."""
    peak: Annotated[Floats, "1"]
    """The largest r² of any expert."""


class MLpol(Member):
    def __init__(self, experts: int) -> None:
        self._state = MLpolState(np.zeros(experts), np.zeros(experts), np.zeros(1))

    def run(self, run: Run, out: MemberOutput) -> None:
        _run(run, out, self._state, self._weights(), np.empty(run.label.shape[1]))

    def publish(self) -> State:
        return {"weights": self._weights()}

    def dump(self) -> State:
        return to_state(self._state)

    def load(self, state: State, experts: ExpertMap) -> None:
        stored = from_state(MLpolState, state, experts=experts.former)
        # With no variance of its own, a newcomer's first lucky answer would outweigh the others' whole history.
        self._state.variance[:] = stored.variance.mean()
        experts.carry(stored.regret, self._state.regret)
        experts.carry(stored.variance, self._state.variance)
        self._state.peak[:] = stored.peak

    def _weights(self) -> Floats:
        weights = np.empty_like(self._state.regret)
        _weigh(self._state, weights)
        return weights


@kernel
def _weigh(state: MLpolState, weights: Floats) -> None:
    regret, variance, peak = state.regret, state.variance, state.peak[0]
    for i in range(len(weights)):
        weights[i] = FLOOR + (regret[i] / (variance[i] + peak) if regret[i] > 0 and peak > 0 else 0.0)


@kernel
def _run(run: Run, out: MemberOutput, state: MLpolState, weights: Floats, present: Floats) -> None:
    steps, experts, width = run.answers.shape
    for k in range(steps):
        if run.serve[k]:
            blend(weights, run.answers[k], out.weights[k], out.predictions[k])
        if not run.teach[k]:
            continue
        served = out.predictions[run.origin[k]]
        if np.isnan(served[0]):
            blend(weights, run.answers[k], out.weights[k], served)
        if run.outdated[k]:  # A backlog of gradients, all taken at the same old weights, would overshoot.
            served = present
            blend(weights, run.answers[k], out.weights[k], served)
        for i in range(experts):
            if np.isnan(run.answers[k, i, 0]):
                continue
            r = 0.0
            for d in range(width):
                error, gap = served[d] - run.label[k, d], served[d] - run.answers[k, i, d]
                # The rule has no scale of its own, so it would take a rounding error for evidence.
                if abs(gap) > 1e-13 * abs(served[d]) + 1e-9 * abs(error):
                    r += 2 * run.weight[k] * error * gap
            state.regret[i] += r
            if run.weight[k] > 0:
                state.variance[i] += r * r
                state.peak[0] = max(state.peak[0], r * r)
            else:
                state.variance[i] = max(state.variance[i] - r * r, 0.0)
        _weigh(state, weights)
