"""Squared error lets one absurd answer or label outweigh all history, so such an outcome is given little weight.

What counts as absurd is relative to the largest recent error, and each such outcome raises the bar. Large errors that
keep coming, as on a target with rare spikes, are therefore soon learned in full.
"""

import numpy as np

from reweigh.experts.learning.compiled import kernel
from reweigh.experts.learning.labels.history import EXACT_LABELS
from reweigh.experts.learning.rules.member import Ints, Run
from reweigh.experts.learning.steps import Floats, Step
from reweigh.experts.learning.stored import State

_HEADROOM = 4.0
_FADE = 0.5 ** (1 / 2000)


class OutlierDamper:
    def __init__(self) -> None:
        self.state: State = {"peak": np.zeros(1), "count": np.zeros(1, np.int64), "factors": np.ones(EXACT_LABELS)}

    def apply(self, run: Run) -> None:
        """Lighten `run.weight` in place. An undoing is lightened as its lesson was."""
        _apply(run, *self.state.values())


@kernel
def _apply(run: Run, peak: Floats, count: Ints, factors: Floats) -> None:
    steps, experts, width = run.answers.shape
    for k in range(steps):
        if not run.teach[k] and run.step[k] != Step.LABELLED:
            continue
        worst, best, spread = 0.0, np.inf, 0.0
        for i in range(experts):
            loss = 0.0
            for d in range(width):
                loss += (run.answers[k, i, d] - run.label[k, d]) ** 2
            if loss > 0:
                spread = max(spread, (loss**0.5 - worst**0.5) ** 2) if worst and not peak[0] else spread
                worst, best = max(worst, loss), min(best, loss)
        if peak[0] == 0 and worst > 0:
            # The first outcome may be the absurd one: in one answer, or in the label, which all then miss alike.
            peak[0] = min(worst, 1e4 * best, 1e4 * spread if spread > 1e-28 * worst else worst)
        bar = _HEADROOM * peak[0]
        factor = (bar / worst) ** 2 if worst > bar else 1.0
        if run.weight[k] >= 0:
            peak[0] = max(peak[0] * (_FADE if worst > 0 else 1.0), min(worst, bar))
            factors[count[0] % EXACT_LABELS] = factor
            count[0] += 1
        elif run.since[k] < min(count[0], EXACT_LABELS):
            factor = factors[(count[0] - 1 - int(run.since[k])) % EXACT_LABELS]
        run.weight[k] *= factor
