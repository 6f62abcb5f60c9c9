"""A member is one way of weighing experts. A rule is one member, or several with another member weighing them."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reweigh.experts.learning.compiled import kernel, routine
from reweigh.experts.learning.steps import Floats
from reweigh.experts.learning.stored import State, carry

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]

FLOOR = 1e-200
"""Added to weights that may all be zero, so that whoever is awake then shares equally."""


class Run(NamedTuple):
    """Consecutive steps as a member sees them. Every field has one entry per step; kernels take it whole."""

    serve: Flags
    """Weigh this event's experts now. Only in a replay: the service serves from published weights."""
    teach: Flags
    """Learn from this label. Freezes, stalls and waiting for the ttl are already allowed for."""
    answers: Floats
    """Shape (steps, experts, width); NaN where an expert was silent or benched when the event was served."""
    label: Floats
    weight: Floats
    """The label's weight. Negative: take back an earlier lesson."""
    since: Floats
    """How many lessons came after the one being taken back; else 0."""
    age: Floats
    """Seconds from the event to its label."""
    context: Floats
    slot: Ints
    """The segment's number, from 1; 0 for none, or for one past the limit."""
    origin: Ints
    """Where `said` holds this event's value: its own step, or the earlier step in this run that served it."""
    step: NDArray[np.uint8]
    """For members that count silence as it ages: the `Step`, or `IGNORED`."""
    at: Floats
    served_at: Floats
    stalled: Flags
    """Labels are missing or being ignored, so silence means nothing."""


IGNORED = 255


class Member(ABC):
    """Its state must not depend on how steps are cut into runs, nor on whether events are served on the way."""

    state: State
    """Read it afresh in each call: loading replaces the arrays."""

    @property
    def kind(self) -> str:
        """Stored state is adopted only from a member of the same name and kind, so name whatever shapes the state."""
        return type(self).__name__

    @abstractmethod
    def run(self, run: Run, used: Floats, said: Floats) -> None:
        """Take the steps in order, learning where `teach`, and filling `used` and `said` through `blend` where `serve`.

        `used` is (steps, experts) and `said` is (steps, width). What this member predicted for the event of step k is
        `said[run.origin[k]]`, or NaN if it was asleep or not yet configured.
        """

    @abstractmethod
    def publish(self) -> State:
        """Return copies of what `Published.propose` serves with: usually `{"weights": (experts,)}`."""

    def adopt(self, state: State, source: Ints) -> None:
        """Take over a state with other experts; `source` is each expert's place there, or -1 for a new one.

        This default suits arrays whose last axis runs over experts: a new expert keeps its initial values.
        """
        self.state = {name: carry(state[name], array, source) for name, array in self.state.items()}

    def vitals(self) -> tuple[Floats, Floats] | None:
        """Performance and coherence per expert, if this member has its own. NaN for experts that it leaves out."""
        return None

    def trails(self) -> tuple[Floats, Floats] | None:
        """Their latest values, each (experts, values), oldest first; NaN where there is none."""
        return None


@kernel
def blend(weights: Floats, answers: Floats, used: Floats, said: Floats) -> None:
    """Share one event among the experts that are awake. If none of them has any weight, say NaN."""
    experts, width = answers.shape
    total = 0.0
    for i in range(experts):
        used[i] = 0.0 if np.isnan(answers[i, 0]) else weights[i]
        total += used[i]
    for d in range(width):
        said[d] = 0.0 if total > 0 else np.nan
    for i in range(experts):
        if used[i] > 0:
            used[i] /= total
            for d in range(width):
                said[d] += used[i] * answers[i, d]


@routine
def blend_or_share(weights: Floats, answers: Floats, used: Floats, said: Floats) -> None:
    """Like `blend`, but if no expert that is awake has any weight, they share equally."""
    for i in range(len(weights)):
        used[i] = weights[i] + FLOOR
    blend(used, answers, used, said)


@kernel
def blend_rows(table: Floats, row: Ints, serve: Flags, answers: Floats, used: Floats, said: Floats) -> None:
    """Blend each event k that is to be served with the weights `table[row[k]]`."""
    for k in range(len(row)):
        if serve[k]:
            blend(table[row[k]], answers[k], used[k], said[k])


def serve_between(run: Run, history: Floats, used: Floats, said: Floats) -> None:
    """Serve a run from `history`: the weights before its first lesson, then after each one."""
    blend_rows(np.ascontiguousarray(history), np.cumsum(run.teach), run.serve, run.answers, used, said)
