"""Notices an expert that used to answer and no longer does, and predictions that are all null.

Many experts skip events by design, so each is judged against its own longest recent run of skipped events.
"""

from typing import Annotated, NamedTuple

import numpy as np

from reweigh.experts.learning.compiled import kernel, routine
from reweigh.experts.learning.measures.scores import ScoredSteps
from reweigh.experts.learning.steps import Records, Step
from reweigh.experts.learning.stored import ExpertMap, State, from_state, record_type, to_state

ANSWERS_TO_JUDGE = 20
"""An expert "used to answer" once it has given this many answers."""
SHORTEST_SILENCE = 50
"""In events. A silence must also be `_USUAL_GAPS` times the expert's usual gap."""
_USUAL_GAPS = 4.0
_FADE = 1 - 1e-5

PRESENCE = record_type(
    answers=int,
    gap=int,  # events since its last answer
    usual_gap=float,  # the fading peak of its earlier gaps
)


class AttendanceState(NamedTuple):
    ensemble: Annotated[Records, "1", PRESENCE]
    experts: Annotated[Records, "experts", PRESENCE]


class AttendanceTracker:
    def __init__(self, experts: int) -> None:
        self.state = AttendanceState(np.zeros(1, PRESENCE), np.zeros(experts, PRESENCE))

    @property
    def all_null(self) -> bool:
        return _is_overdue(self.state.ensemble[0])

    def is_silent(self, expert: int) -> bool:
        presence = self.state.experts[expert]
        return bool(presence["answers"] >= ANSWERS_TO_JUDGE) and _is_overdue(presence)

    def add(self, steps: ScoredSteps) -> None:
        _add(steps, self.state)

    def dump(self) -> State:
        return to_state(self.state)

    def load(self, state: State, experts: ExpertMap) -> None:
        stored = from_state(AttendanceState, state, experts=experts.former)
        self.state.ensemble[:] = stored.ensemble
        experts.carry(stored.experts, self.state.experts)


def _is_overdue(presence: np.void) -> bool:
    return bool(presence["gap"] >= _allowed_gap(presence["usual_gap"]))


@kernel
def _allowed_gap(usual_gap: float) -> float:
    return max(_USUAL_GAPS * usual_gap, SHORTEST_SILENCE)


@routine
def _count(presence: np.void, answer: float) -> None:
    if np.isnan(answer):
        presence["gap"] += 1
        return
    # One outage must not hide the next, so a gap raises the usual one only as far as was allowed.
    usual = presence["usual_gap"]
    presence["usual_gap"] = max(_FADE * usual, min(presence["gap"], _allowed_gap(usual)))
    presence["answers"] += 1
    presence["gap"] = 0


@kernel
def _add(steps: ScoredSteps, state: AttendanceState) -> None:
    for k in range(len(steps.step)):
        if steps.step[k] == Step.SERVED:
            _count(state.ensemble[0], steps.prediction[k, 0])
            for i in range(len(state.experts)):
                _count(state.experts[i], steps.answers[k, i, 0])
