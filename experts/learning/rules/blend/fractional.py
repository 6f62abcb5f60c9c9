"""The best blend where only positives are reported: an event of age a counts as F(a) of a negative.

Every event adds its moments as a negative to its cohort when it is served, and a label adds the difference that it
makes. Scaling the first by F puts both on one footing at any age, so the blend neither waits for the ttl nor rewards
the alarmist. Ages are taken at the latest label, not the latest event, so while no label comes the weights hold.
"""

from typing import NamedTuple

import numpy as np

from reweigh.experts.learning.compiled import kernel, routine
from reweigh.experts.learning.rules.blend.cohorts import (
    EVENTS,
    FIRST,
    LABELS,
    MAX_COHORTS,
    MISSED,
    MOMENTS,
    POSITIVES,
    empty_cohorts,
    enrol,
    find,
    in_use,
)
from reweigh.experts.learning.rules.blend.delays import count_delay, empty_law, estimate, reported_by
from reweigh.experts.learning.rules.blend.moments import refit, refit_weights, triangle
from reweigh.experts.learning.rules.blend.simplex import descend, workspace
from reweigh.experts.learning.rules.member import FLOOR, IGNORED, Ints, Member, Run, blend_or_share
from reweigh.experts.learning.segments import blend_roughly, rough, segments_within_budget, with_room
from reweigh.experts.learning.steps import Floats, Step
from reweigh.experts.learning.stored import State

_SHORTEST_MEMORY = 64
"""In positives. A cohort's weight is 1 / (this + the positives due from younger ones): all memories at once."""
_SEGMENT_POSITIVES = 3
"""A segment's own blend sleeps until it has this many."""

# The entries of `notes`.
_NOW, _RIPE, _SOLVED_AT, _HEARD, _UNSOLVED, _DARK, _USUAL_RATE, _RATE, _MATURITY = range(9)


class Room(NamedTuple):
    errors: Floats
    pooled: Floats
    solver: Floats
    reported: Floats


class Fractional(Member):
    def __init__(self, experts: int) -> None:
        self.maturity = np.zeros(0)
        """At each step of the latest run, the mean of F over all events so far."""
        self.state = {
            "cohorts": empty_cohorts(triangle(experts)),
            "law": empty_law(),
            "notes": np.array([-np.inf] * 3 + [0.0] * 6),
            "weights": np.full(experts, 1 / experts),
        }

    def run(self, run: Run, used: Floats, said: Floats) -> None:
        self.maturity = np.empty(len(said))
        _run(run, used, said, self.maturity, _room(used.shape[1]), *self.state.values())

    def publish(self) -> State:
        return {"weights": self.state["weights"] + FLOOR}

    def adopt(self, state: State, source: Ints) -> None:
        old, former = state["cohorts"], len(state["weights"])
        cohorts = empty_cohorts(triangle(len(source)), len(old))
        moments = refit(old[:, MOMENTS:].reshape(len(old), 2, -1), source, np.full(former, 1 / former))
        cohorts[: len(old)] = np.hstack([old[:, :MOMENTS], moments.reshape(len(old), -1)])
        self.state = state | {"cohorts": cohorts, "weights": refit_weights(state["weights"], source)}


class SegmentFractional(Member):
    """The same for each segment, with no cohorts: its events are taken to be as mature as the whole stream's."""

    def __init__(self, experts: int, whole: Fractional) -> None:
        self._whole = whole
        self._limit = segments_within_budget(experts)
        self.state = {
            "moments": np.zeros((1, 2 * triangle(experts))),
            "weights": np.zeros((1, experts)),
            "positives": np.zeros(1),
        }

    def run(self, run: Run, used: Floats, said: Floats) -> None:
        rows = np.where(run.slot <= self._limit, run.slot, 0)
        self.state = {name: with_room(array, rows) for name, array in self.state.items()}
        _run_segments(run, used, said, rows, self._whole.maturity, _room(used.shape[1]), *self.state.values())

    def publish(self) -> State:
        return {"by_segment": rough(self.state["weights"], self.state["positives"] >= _SEGMENT_POSITIVES)}

    def adopt(self, state: State, source: Ints) -> None:
        moments, weights, positives = (state[name][: self._limit + 1] for name in self.state)
        moments = refit(moments.reshape(len(weights), 2, -1), source, np.full(weights.shape[1], 1 / weights.shape[1]))
        moments, weights = moments.reshape(len(weights), -1), refit_weights(weights, source)
        self.state = {"moments": moments, "weights": weights, "positives": positives}


def _room(experts: int) -> Room:
    return Room(np.empty(experts), np.empty(triangle(experts)), workspace(experts), np.empty(MAX_COHORTS))


@routine
def _post(run: Run, k: int, moments: Floats, answers: Floats) -> bool:
    """Add step k to moments as negatives, or to the labels' corrections after them. Sleepers say the row's mean."""
    total, count = 0.0, 0
    for i in range(len(answers)):
        if not np.isnan(run.answers[k, i, 0]):
            total += run.answers[k, i, 0]
            count += 1
    if count == 0:
        return False
    for i in range(len(answers)):
        answers[i] = total / count if np.isnan(run.answers[k, i, 0]) else run.answers[k, i, 0]
    step, label = run.step[k], run.label[k, 0]
    if step == Step.LABELLED or step == Step.UNDONE:
        cell, as_labelled, as_negative = len(moments) // 2, run.weight[k], 1.0 if step == Step.UNDONE else -1.0
    else:
        cell, as_labelled, as_negative = 0, 0.0, -1.0 if step == Step.WITHDRAWN else 1.0
    for i in range(len(answers)):
        labelled, negative = as_labelled * (answers[i] - label), as_negative * answers[i]
        for j in range(i + 1):
            moments[cell] += labelled * (answers[j] - label) + negative * answers[j]
            cell += 1
    return True


@routine
def _lost_share(cohorts: Floats, reported: Floats, usual_rate: float) -> float:
    """Of the labels that were due while the feed was dark, how many never came? None, if it has caught up since."""
    missed, short = 0.0, 0.0
    for index in range(in_use(cohorts)):
        if cohorts[index, MISSED] > 0:
            missed += usual_rate * cohorts[index, MISSED]
            short += usual_rate * cohorts[index, EVENTS] * reported[index] - cohorts[index, POSITIVES]
    return min(max(short / missed, 0.0), 1.0) if missed > 0 else 0.0


@routine
def _solve(cohorts: Floats, law: Floats, notes: Floats, weights: Floats, room: Room) -> None:
    now, count, pooled = notes[_NOW], in_use(cohorts), room.pooled
    rate = estimate(law, cohorts, now)
    for index in range(count):
        room.reported[index] = reported_by(law, cohorts[index], now, notes[_RIPE])
        if notes[_DARK]:
            then = reported_by(law, cohorts[index], notes[_SOLVED_AT], -np.inf)
            cohorts[index, MISSED] += max(room.reported[index] - then, 0.0) * cohorts[index, EVENTS]
    if notes[_DARK]:
        notes[_USUAL_RATE] = notes[_RATE]
    lost = _lost_share(cohorts, room.reported, notes[_USUAL_RATE])

    for cell in range(len(pooled)):
        pooled[cell] = 0.0
    younger, events = 0.0, 0.0
    for index in range(count - 1, -1, -1):
        cohort = cohorts[index]
        if cohort[EVENTS] <= 0:
            continue
        # The positives still to come cannot outnumber the events that have no label.
        unlabelled = max(cohort[EVENTS] - cohort[LABELS], 0.0)
        least = cohort[POSITIVES] / (cohort[POSITIVES] + unlabelled) if unlabelled else 1.0
        share = max(room.reported[index] - lost * cohort[MISSED] / cohort[EVENTS], least)
        exposure = share * cohort[EVENTS]
        weight = 1 / (_SHORTEST_MEMORY + max(rate, 1e-4) * (younger + exposure / 2))
        younger, events = younger + exposure, events + cohort[EVENTS]
        for cell in range(len(pooled)):
            pooled[cell] += weight * (share * cohort[MOMENTS + cell] + cohort[MOMENTS + len(pooled) + cell])
    if younger == 0:
        for i in range(len(weights)):
            weights[i] = 1 / len(weights)
    else:
        descend(pooled, weights, room.solver, 24)
    notes[_SOLVED_AT], notes[_UNSOLVED], notes[_DARK] = now, 0.0, 0.0
    notes[_RATE], notes[_MATURITY] = rate, younger / max(events, 1.0)


@kernel
def _run(
    run: Run,
    used: Floats,
    said: Floats,
    maturity: Floats,
    room: Room,
    cohorts: Floats,
    law: Floats,
    notes: Floats,
    weights: Floats,
) -> None:
    for k in range(len(said)):
        if run.serve[k]:
            blend_or_share(weights, run.answers[k], used[k], said[k])
        step = run.step[k]
        notes[_DARK] = max(notes[_DARK], run.stalled[k])
        heard = ended = step == Step.SILENT or step == Step.SETTLED
        if step != IGNORED and not ended:
            index = enrol(cohorts, run.served_at[k]) if step == Step.SERVED else find(cohorts, run.served_at[k])
            if index >= 0 and _post(run, k, cohorts[index, MOMENTS:], room.errors):
                sign = -1.0 if step == Step.UNDONE or step == Step.WITHDRAWN else 1.0
                heard = step != Step.SERVED
                if step != Step.LABELLED and step != Step.UNDONE:
                    cohorts[index, EVENTS] += sign
                else:
                    cohorts[index, LABELS] += sign
                    if run.label[k, 0] > 0:
                        cohorts[index, POSITIVES] += sign
                        count_delay(law, run.age[k], sign)
        if heard and not run.stalled[k]:
            if ended:
                notes[_RIPE] = max(notes[_RIPE], run.served_at[k])
            notes[_NOW] = run.at[k] if step == Step.LABELLED else max(notes[_NOW], notes[_RIPE])
            notes[_HEARD] += 1
            notes[_UNSOLVED] += 1 if ended or run.label[k, 0] == 0 else 16
            # Solving reads every cohort, so it waits until there is something new to speak of.
            aged = notes[_NOW] - notes[_SOLVED_AT] > (notes[_NOW] - cohorts[0, FIRST]) / 500
            if aged or notes[_UNSOLVED] > min(notes[_HEARD] / 100, 256):
                _solve(cohorts, law, notes, weights, room)
        maturity[k] = notes[_MATURITY]


@kernel
def _run_segments(
    run: Run,
    used: Floats,
    said: Floats,
    rows: Ints,
    maturity: Floats,
    room: Room,
    moments: Floats,
    weights: Floats,
    positives: Floats,
) -> None:
    for k in range(len(rows)):
        row, step = rows[k], run.step[k]
        if row == 0 or step == Step.SILENT or step == Step.SETTLED:
            continue
        if run.serve[k] and positives[row] >= _SEGMENT_POSITIVES:
            blend_roughly(weights[row], run.answers[k], used[k], said[k])
        if step == IGNORED or not _post(run, k, moments[row], room.errors) or run.label[k, 0] == 0:
            continue
        if positives[row] == 0:
            for i in range(weights.shape[1]):
                weights[row, i] = 1 / weights.shape[1]
        positives[row] = max(positives[row] + (-1 if step == Step.UNDONE else 1), 0)
        if not run.stalled[k]:
            for cell in range(len(room.pooled)):
                room.pooled[cell] = maturity[k] * moments[row, cell] + moments[row, len(room.pooled) + cell]
            descend(room.pooled, weights[row], room.solver, 4)
