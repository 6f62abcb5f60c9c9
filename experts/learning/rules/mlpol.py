"""MLpol (Gaillard, Stoltz and van Erven, 2014): trust each expert by how much following it would have helped."""

import numpy as np

from reweigh.experts.learning.compiled import kernel
from reweigh.experts.learning.rules.member import FLOOR, Ints, Member, Run, blend
from reweigh.experts.learning.steps import Floats
from reweigh.experts.learning.stored import State, carry


class MLpol(Member):
    """With r = ∇loss(ŷ)·(ŷ − p) for the ŷ that was served, w ∝ max(Σr, 0) / (Σr² + max r²)."""

    def __init__(self, experts: int) -> None:
        self.state = {"regret": np.zeros(experts), "variance": np.zeros(experts), "peak": np.zeros(1)}

    def run(self, run: Run, used: Floats, said: Floats) -> None:
        _run(run, used, said, self.state["regret"], self.state["variance"], self.state["peak"], self._now())

    def publish(self) -> State:
        return {"weights": self._now()}

    def adopt(self, state: State, source: Ints) -> None:
        # With no variance of its own, a newcomer's first lucky answer would outweigh the others' whole history.
        self.state["variance"][:] = state["variance"].mean()
        for name in ("regret", "variance"):
            carry(state[name], self.state[name], source)
        self.state["peak"] = state["peak"]

    def _now(self) -> Floats:
        weights = np.empty_like(self.state["regret"])
        _weigh(self.state["regret"], self.state["variance"], self.state["peak"], weights)
        return weights


@kernel
def _weigh(regret: Floats, variance: Floats, peak: Floats, weights: Floats) -> None:
    for i in range(len(weights)):
        weights[i] = FLOOR + (regret[i] / (variance[i] + peak[0]) if regret[i] > 0 and peak[0] > 0 else 0.0)


@kernel
def _run(run: Run, used: Floats, said: Floats, regret: Floats, variance: Floats, peak: Floats, weights: Floats) -> None:
    steps, experts, width = run.answers.shape
    for k in range(steps):
        if run.serve[k]:
            blend(weights, run.answers[k], used[k], said[k])
        if not run.teach[k]:
            continue
        served = said[run.origin[k]]
        if np.isnan(served[0]):
            blend(weights, run.answers[k], used[k], served)
        for i in range(experts):
            if np.isnan(run.answers[k, i, 0]):
                continue
            r = 0.0
            for d in range(width):
                error, gap = served[d] - run.label[k, d], served[d] - run.answers[k, i, d]
                # The rule has no scale of its own, so it would take a rounding error for evidence.
                if abs(gap) > 1e-13 * abs(served[d]) + 1e-9 * abs(error):
                    r += 2 * run.weight[k] * error * gap
            regret[i] += r
            if run.weight[k] > 0:
                variance[i] += r * r
                peak[0] = max(peak[0], r * r)
            else:
                variance[i] = max(variance[i] - r * r, 0.0)
        _weigh(regret, variance, peak, weights)
