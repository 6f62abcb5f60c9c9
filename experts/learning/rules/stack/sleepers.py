"""Stands in for a binary task's sleeping experts, so that a missing answer does not shift the score. Needs no labels.

The experts' log-odds x are taken to be jointly normal, with a fading mean μ and precision Λ. The sleepers S say their
mean given those awake A, which is the least-squares prediction: Λ_SS (x_S − μ_S) = −Λ_SA (x_A − μ_A). An event with
sleepers updates the moments with their stand-ins and conditional variances, as in online EM (Cappé and Moulines, 2009).
Nothing is learned while the guard suspects an expert, or its stand-in would be as broken as it is.

The same model gives an event's *alarm*: the most that any expert is above what the others suggest, in standard
deviations, which is (Λ(x − μ))ᵢ / √Λᵢᵢ.
"""

from typing import Annotated, NamedTuple

import numpy as np

from reweigh.experts.learning.compiled import kernel, routine
from reweigh.experts.learning.rules.rule import Run
from reweigh.experts.learning.rules.stack.features import expit, logit
from reweigh.experts.learning.steps import Flags, Floats, Ints, Step

_MEMORY = 20_000
"""In events."""
_RIDGE = 0.01
_UNKNOWN = 25.0
"""A newcomer's variance about the others, so wide that its first answers raise no alarm."""
_REFRESH = 64
"""The precision is worked out again after this many events."""


class StandIns(NamedTuple):
    """What is published. With no experts in it, sleepers are left as they are."""

    mean: Annotated[Floats, "modelled"]
    precision: Annotated[Floats, "modelled modelled"]
    ready: Annotated[Flags, "1"]
    """They rest on events, not on the prior alone. Until then sleepers get no stand-in, and there is no alarm."""


class Moments(NamedTuple):
    mean: Annotated[Floats, "modelled"]
    covariance: Annotated[Floats, "modelled modelled"]
    events: Annotated[Ints, "1"]


class _Scratch(NamedTuple):
    deviations: Floats
    sleepers: Ints
    system: Floats


def first_moments(experts: int) -> tuple[StandIns, Moments]:
    """Until events say otherwise, experts say the same but for noise, so a sleeper says the mean of the others."""
    covariance = 10.0 + np.eye(experts)
    stand_ins = StandIns(np.zeros(experts), np.linalg.inv(covariance).astype(np.float64), np.zeros(1, np.bool_))
    return stand_ins, Moments(np.zeros(experts), covariance, np.zeros(1, np.int64))


def refit(moments: Moments, source: Ints) -> tuple[StandIns, Moments]:
    """For other experts, each at `source` among the former. A newcomer starts as their mean, and is soon learned."""
    former, new = len(moments.mean), source < 0
    mixing = np.where(new[:, None], 1 / former, np.eye(former)[source])
    mean, covariance = mixing @ moments.mean, mixing @ moments.covariance @ mixing.T + np.diag(new * _UNKNOWN)
    precision = np.linalg.inv(covariance + _RIDGE * np.eye(len(source)))
    count = np.minimum(moments.events, _REFRESH) if new.any() else moments.events
    return StandIns(mean.copy(), precision, moments.events >= _REFRESH), Moments(mean, covariance, count)


def regress(moments: Moments, kept: Ints) -> tuple[Floats, Floats]:
    """The intercepts, and the (experts, kept) slopes, that predict every expert's log-odds from those kept."""
    among = moments.covariance[np.ix_(kept, kept)] + _RIDGE * np.eye(len(kept))
    slopes = np.linalg.solve(among, moments.covariance[kept]).T.astype(np.float64)
    return moments.mean - slopes @ moments.mean[kept], slopes


def fill(stand_ins: StandIns, answers: Floats) -> tuple[Floats, Floats]:
    """Return the answers with stand-ins for sleepers, and each event's alarm."""
    alarm = np.zeros(len(answers))
    if len(stand_ins.mean):
        answers = answers.copy()
        _fill_all(stand_ins, answers, alarm, _room(len(stand_ins.mean)))
    return answers, alarm


def fill_and_learn(stand_ins: StandIns, moments: Moments, run: Run, alarm: Floats) -> Floats:
    """The same for a run, learning from each event once it is served. Sets those events' `alarm`."""
    filled = run.answers.copy()
    _run(run, stand_ins, moments, filled, alarm, _room(len(stand_ins.mean)))
    return filled


def _room(experts: int) -> _Scratch:
    return _Scratch(np.empty(experts), np.empty(experts, np.int64), np.empty((experts, 2 * experts + 1)))


@routine
def _solve(system: Floats, size: int, columns: int) -> None:
    """Gauss-Jordan elimination of a positive definite matrix, which leaves the solutions in the columns after it."""
    for pivot in range(size):
        scale = 1 / system[pivot, pivot]
        for column in range(pivot, columns):
            system[pivot, column] *= scale
        for row in range(size):
            factor = system[row, pivot]
            for column in range(pivot, columns if row != pivot else 0):
                system[row, column] -= factor * system[pivot, column]


@routine
def _stand_in(stand_ins: StandIns, answers: Floats, room: _Scratch) -> int:
    """Fill one event's answers in place, unless all sleep. Return the number of sleepers, listed in `room`."""
    experts, asleep = len(stand_ins.mean), 0
    for i in range(experts):
        if np.isnan(answers[i, 0]):
            room.sleepers[asleep] = i
            asleep += 1
    if asleep == 0 or asleep == experts:
        return asleep
    for i in range(experts):
        room.deviations[i] = 0.0 if np.isnan(answers[i, 0]) else logit(answers[i, 0]) - stand_ins.mean[i]
    for a in range(asleep):
        precision, pull = stand_ins.precision[room.sleepers[a]], 0.0
        for i in range(experts):
            pull -= precision[i] * room.deviations[i]
        for b in range(asleep):
            room.system[a, b] = precision[room.sleepers[b]]
        room.system[a, asleep] = pull
    _solve(room.system, asleep, asleep + 1)
    for a in range(asleep):
        answers[room.sleepers[a], 0] = expit(stand_ins.mean[room.sleepers[a]] + room.system[a, asleep])
    return asleep


@routine
def _alarm(stand_ins: StandIns, filled: Floats, deviations: Floats) -> float:
    experts, alarm = len(stand_ins.mean), 0.0
    for i in range(experts):
        deviations[i] = logit(filled[i, 0]) - stand_ins.mean[i]
    for i in range(experts):
        excess = 0.0
        for j in range(experts):
            excess += stand_ins.precision[i, j] * deviations[j]
        if excess > 0 and deviations[i] > 0:
            alarm = max(alarm, excess**2 / stand_ins.precision[i, i])
    return float(np.sqrt(alarm))


@kernel
def _fill_all(stand_ins: StandIns, answers: Floats, alarm: Floats, room: _Scratch) -> None:
    for k in range(len(answers) if stand_ins.ready[0] else 0):  # tested here, so that warming up compiles this
        if _stand_in(stand_ins, answers[k], room) < len(stand_ins.mean):
            alarm[k] = _alarm(stand_ins, answers[k], room.deviations)


@kernel
def _run(run: Run, stand_ins: StandIns, moments: Moments, filled: Floats, alarm: Floats, room: _Scratch) -> None:
    experts, covariance, deviations = len(stand_ins.mean), moments.covariance, room.deviations
    for k in range(len(filled)):
        asleep = _stand_in(stand_ins, filled[k], room)
        if run.step[k] == Step.SERVED or run.serve[k]:
            alarm[k] = _alarm(stand_ins, filled[k], deviations) if asleep < experts and stand_ins.ready[0] else 0.0
        learning = run.step[k] == Step.SERVED and not (run.stalled[k] or run.suspect[k]) and asleep < experts
        for i in range(experts if learning else 0):
            deviations[i] = logit(filled[k, i, 0]) - moments.mean[i]
        for i in room.sleepers[: 0 if stand_ins.ready[0] else asleep]:
            filled[k, i, 0] = np.nan
        if not learning:
            continue
        moments.events[0] += 1
        pace = 1 / min(moments.events[0] + 1, _MEMORY)
        for i in range(experts):
            moments.mean[i] += pace * deviations[i]
        for i in range(experts):
            for j in range(experts):
                covariance[i, j] = (1 - pace) * (covariance[i, j] + pace * (deviations[i] * deviations[j]))
        for i in room.sleepers[:asleep]:
            covariance[i, i] += pace * max(1 / stand_ins.precision[i, i] - _RIDGE, 0.0)
        if moments.events[0] % _REFRESH == 0:
            for i in range(experts):
                for j in range(experts):
                    room.system[i, j], room.system[i, experts + j] = covariance[i, j] + _RIDGE * (i == j), i == j
            _solve(room.system, experts, 2 * experts)
            stand_ins.ready[0] = True
            for i in range(experts):
                stand_ins.mean[i] = moments.mean[i]
                for j in range(experts):
                    stand_ins.precision[i, j] = room.system[i, experts + j]
