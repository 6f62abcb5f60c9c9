"""Notices when positive labels stop coming. Where silence means negative, a dead feed looks like a world without fraud.

Time is cut into spells. A spell ends well when a few positives have come, and badly if five times as many were due
first, going both by the clock and by the number of events.
"""

import numpy as np
from numpy.typing import NDArray

from reweigh.experts.learning.compiled import kernel
from reweigh.experts.learning.rules.member import Flags
from reweigh.experts.learning.steps import Floats, Step, Steps
from reweigh.experts.learning.stored import State

_ENOUGH = 6
_OVERDUE = 30
_FADE = 0.999

# `spell` and `usual` count these; `usual` is the fading sum of past spells.
_POSITIVES, _NEGATIVES, _EVENTS, _SECONDS = range(4)
# `watch` holds these. The last two are the lengths of the latest two bad spells.
_BEGAN, _STALLED, _GAP, _GAP_BEFORE = range(4)


class StallDetector:
    def __init__(self) -> None:
        self.state: State = {"spell": np.zeros(4), "usual": np.zeros(4), "watch": np.array([np.nan, 0.0, 0.0, 0.0])}

    @property
    def stalled(self) -> bool:
        return bool(self.state["watch"][_STALLED])

    def watch(self, steps: Steps) -> Flags:
        """Return whether the feed was stalled at each step."""
        stalled = np.empty(len(steps.step), np.bool_)
        _watch(steps.step, steps.at, steps.label, stalled, *self.state.values())
        return stalled


@kernel
def _watch(
    step: NDArray[np.uint8], at: Floats, label: Floats, stalled: Flags, spell: Floats, usual: Floats, watch: Floats
) -> None:
    for k in range(len(step)):
        if step[k] == Step.SERVED or step[k] == Step.LABELLED:
            if np.isnan(watch[_BEGAN]):
                watch[_BEGAN] = at[k]
            spell[_EVENTS if step[k] == Step.SERVED else _POSITIVES if label[k, 0] > 0 else _NEGATIVES] += 1
            spell[_SECONDS] = max(at[k] - watch[_BEGAN], 0.0)
            due = usual[_POSITIVES] * min(spell[_EVENTS] / usual[_EVENTS], spell[_SECONDS] / usual[_SECONDS])
            overdue = usual[_POSITIVES] >= 4 * _ENOUGH and due >= _OVERDUE
            # Labels that come in a daily or weekly file leave such gaps every time; two make a habit.
            habitual = spell[_SECONDS] < 1.5 * min(watch[_GAP], watch[_GAP_BEFORE])
            # While most events get a label of some kind, little is left to silence.
            if 2 * spell[_NEGATIVES] > spell[_EVENTS] > 0:
                watch[_STALLED] = 0
            elif overdue and not habitual:
                watch[_STALLED] = 1
            if spell[_POSITIVES] >= _ENOUGH:
                trickle = overdue and watch[_STALLED] > 0
                if overdue:
                    watch[_GAP], watch[_GAP_BEFORE] = spell[_SECONDS], watch[_GAP]
                for j in range(len(spell)):
                    usual[j] = usual[j] if trickle else _FADE * usual[j] + spell[j]
                    spell[j] = 0.0
                watch[_BEGAN], watch[_STALLED] = at[k], trickle
        stalled[k] = watch[_STALLED] > 0
