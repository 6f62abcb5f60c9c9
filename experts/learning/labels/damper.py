"""Squared error lets one absurd answer or label outweigh all history, so such an outcome is given little weight.

With `worst` the largest squared error of any expert on it, and `bar` four times the fading peak of earlier ones, an
outcome's weight is multiplied by min(1, bar / worst)². Each outcome over the bar raises it, so large errors that keep
coming, as on a target with rare spikes, are soon learned in full.
"""

from typing import Annotated, NamedTuple

import numpy as np

from reweigh.experts.learning.compiled import kernel, routine
from reweigh.experts.learning.rules.rule import Run
from reweigh.experts.learning.steps import Floats, Step
from reweigh.experts.learning.stored import State, from_state, to_state

_HEADROOM = 4.0
_FADE = 0.5 ** (1 / 2000)
REMEMBERED = 1024


class DampedLabels(NamedTuple):
    """A ring of the latest damped labels, so that each can be undone at the weight at which it was learned."""

    label_id: Annotated[Floats, "remembered"]
    bar: Annotated[Floats, "remembered"]
    written: Annotated[Floats, "1"]

    @classmethod
    def empty(cls) -> "DampedLabels":
        return cls(np.full(REMEMBERED, -1.0), np.zeros(REMEMBERED), np.zeros(1))


class DamperState(NamedTuple):
    peak: Annotated[Floats, "1"]
    damped: DampedLabels


class OutlierDamper:
    def __init__(self) -> None:
        self._state = DamperState(np.zeros(1), DampedLabels.empty())

    def apply(self, run: Run) -> None:
        """Lighten `run.weight` in place."""
        _apply(run, self._state)

    def dump(self) -> State:
        return to_state(self._state)

    def load(self, state: State) -> None:
        self._state = from_state(DamperState, state, remembered=REMEMBERED)


@routine
def remember(damped: DampedLabels, label_id: float, bar: float) -> None:
    place = int(damped.written[0]) % REMEMBERED
    damped.label_id[place], damped.bar[place] = label_id, bar
    damped.written[0] += 1


@routine
def bar_when_learned(damped: DampedLabels, label_id: float, bar_now: float) -> float:
    """For a label that is not in the ring, the present bar: its undoing can then do no more than any one outcome."""
    for back in range(min(int(damped.written[0]), REMEMBERED)):
        place = (int(damped.written[0]) - 1 - back) % REMEMBERED
        if damped.label_id[place] == label_id:
            bar: float = damped.bar[place]
            return bar
    return bar_now


@kernel
def _apply(run: Run, state: DamperState) -> None:
    steps, experts, width = run.answers.shape
    peak = state.peak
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
        if run.weight[k] < 0:
            bar = bar_when_learned(state.damped, run.label_id[k], bar)
        else:
            peak[0] = max(peak[0] * (_FADE if worst > 0 else 1.0), min(worst, bar))
            if worst > bar:
                remember(state.damped, run.label_id[k], bar)
        if worst > bar:
            run.weight[k] *= (bar / worst) ** 2
