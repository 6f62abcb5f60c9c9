"""Learns the stack's model one label at a time, where an event with no label says nothing.

Three filters learn from each label. The *slow* one is for the whole stream. The *fast* one is for the event's segment,
and drifts back to the slow one within about a hundred labels. The *plain* one is for the segment too, sees only the
answers, and never forgets. A segment's first label teaches the filters of row 0, which serve the segments with no label
yet. For classes its own then start from those, as a model that is miscalibrated is so in every segment.
"""

from typing import Annotated, NamedTuple

import numpy as np

from reweigh.experts.learning.compiled import kernel, routine
from reweigh.experts.learning.rules.rule import Run
from reweigh.experts.learning.rules.stack.features import Frame, add_memories, expit
from reweigh.experts.learning.rules.stack.filters import Observation, update
from reweigh.experts.learning.rules.stack.memory import (
    forget,
    profile_experts,
    remember_classes,
    remember_numbers,
    review_absurd,
)
from reweigh.experts.learning.rules.stack.model import (
    EVIDENCE,
    PREDICTION,
    RECALLED,
    FeatureBlocks,
    Model,
    prior_variances,
)
from reweigh.experts.learning.rules.stack.predict import frame_event, note_served, predict, rows_of
from reweigh.experts.learning.rules.stack.top import Regrets, judge, share_trust
from reweigh.experts.learning.steps import Floats, Records, Step
from reweigh.experts.learning.stored import record_type

_SLOW_DRIFT, _FAST_DRIFT, _UNDO_DRIFT = 1e-5, 1e-2, 0.1
"""The share of the prior that returns with each fully informative label."""
_HEAVIEST = 100.0
"""No label counts as more than this many of the mean weight."""
_STREAM_MEMORY = 2000
"""In labels, for the means over the whole stream."""
_POSITIVES_PER_NEGATIVE, _COVERED, _SAME_ERA = 20, 0.75, 10

TOTALS = record_type(labels=float, positives=float, passed_over=float, passed_until=float, mean_weight=float)


class Beliefs(NamedTuple):
    """What learning needs beside the model."""

    totals: Annotated[Records, "1", TOTALS]
    slow: Annotated[Floats, "features features"]
    """The filters' covariances."""
    fast: Annotated[Floats, "filters features features"]
    plain: Annotated[Floats, "filters plain plain"]
    counts: Annotated[Floats, "segments width"]
    """The labels behind each segment's memories."""
    strangers: Annotated[Floats, "segments width"]
    """How many labels in a row were for answers of an unfamiliar size."""
    served_with: Annotated[Floats, "2"]
    """The evidence with which the latest negative, and the latest positive, were served."""
    means: Annotated[Floats, "experts"]
    """Of each expert's log-odds."""


class Room(NamedTuple):
    """What the kernel works with, beside the state."""

    frame: Frame
    prior: Floats
    """The coefficients' prior variances."""
    gain: Floats


def first_beliefs(columns: FeatureBlocks, experts: int, width: int) -> Beliefs:
    covariance = np.diag(prior_variances(columns))
    return Beliefs(
        totals=np.zeros(1, TOTALS),
        slow=covariance,
        fast=covariance[None].copy(),
        plain=covariance[None, : columns.lead, : columns.lead].copy(),
        counts=np.zeros((1, width)),
        strangers=np.zeros((1, width)),
        served_with=np.zeros(2),
        means=np.full(experts, np.nan),
    )


@routine
def _ahead_of_negatives(totals: Records, undoing: bool, at: float, served: float) -> bool:
    """Count a positive, and pass over it if nearly all labels are positive while most events have none.

    Then the negatives are merely slower, and learning the positives would teach that every event is one.
    """
    total = totals[0]
    if undoing:
        passed_over = total["passed_over"] > 0 and at <= total["passed_until"]
    else:
        lopsided = total["positives"] >= _POSITIVES_PER_NEGATIVE * (total["labels"] - total["positives"])
        passed_over = lopsided and total["labels"] + total["passed_over"] + 1 < _COVERED * served
        if passed_over:
            total["passed_until"] = at
    if passed_over:
        total["passed_over"] += -1 if undoing else 1
    else:
        total["positives"] += -1 if undoing else 1
    return bool(passed_over)


@routine
def _from_other_eras(served_with: Floats, positive: bool, evidence: float) -> bool:
    """Note a label, and say whether the two classes now come from events that were served with very unlike evidence.

    The features that depend on labels would then tell the classes apart by the learner's age alone.
    """
    if not np.isnan(evidence):
        served_with[int(positive)] = evidence
    return bool(max(served_with[0], served_with[1]) > 2 * min(served_with[0], served_with[1]) + _SAME_ERA)


@routine
def _relative_weight(totals: Records, weight: float) -> float:
    """A label's weight in mean weights, so that their units do not matter."""
    total = totals[0]
    if weight > 0:
        mean, pace = total["mean_weight"], 1 / min(total["labels"], _STREAM_MEMORY)
        total["mean_weight"] = mean + pace * (min(weight, _HEAVIEST * mean) - mean) if mean else weight
    return min(max(weight / total["mean_weight"], -_HEAVIEST), _HEAVIEST) if total["mean_weight"] else 0.0


@routine
def _start_segment(model: Model, beliefs: Beliefs, slot: int, numeric: bool, prior: Floats) -> None:
    model.known[slot] = True
    if not 0 < slot < len(model.fast):
        return
    for mean, covariance in ((model.fast, beliefs.fast), (model.plain, beliefs.plain)):
        for a in range(mean.shape[1]):
            mean[slot, a] = 0.0 if numeric else mean[0, a]
            for b in range(mean.shape[1]):
                covariance[slot, a, b] = prior[a] if a == b else 0.0


@routine
def _teach_filters(
    model: Model, beliefs: Beliefs, row: int, label: Floats, weight: float, since: float, numeric: bool, room: Room
) -> None:
    frame = room.frame
    # The fast filter has partly forgotten an undone label, so it cannot invert that step. It forgets more instead.
    fast_share, fast_drift = (1.0, _FAST_DRIFT) if weight > 0 else (0.0, _UNDO_DRIFT * (1 - _FAST_DRIFT) ** since)
    for d in range(len(label)):
        offset, target = (0.0, (label[d] - frame.centre[d]) / frame.unit[d]) if numeric else (frame.centre[d], label[d])
        if not abs(target) < 1e100:  # There is no unit yet.
            continue
        for mean, covariance, share, drift in (
            (model.slow, beliefs.slow, 1.0, _SLOW_DRIFT),
            (model.fast[row], beliefs.fast[row], fast_share, fast_drift),
            (model.plain[row], beliefs.plain[row], 1.0, 0.0),
        ):
            observed = Observation(frame.features[d], offset, target, share * weight, numeric)
            update(mean, covariance, observed, drift, model.slow, room.prior, room.gain)


@routine
def _count(model: Model, labels: float, label: Floats, sign: float, numeric: bool, frame: Frame) -> None:
    """Add a label to the model's counts, or take it back. One that the median foresaw is little evidence."""
    surprise = 1.0 if numeric else 0.0
    for d in range(len(label)):
        if numeric:
            model.signs[int(label[d] >= 0), d] = max(model.signs[int(label[d] >= 0), d] + sign, 0.0)
        else:
            model.base_rate[d] += sign * (label[d] - model.base_rate[d]) / max(labels, 1.0)
            surprise += 4 * (label[d] - expit(frame.centre[d])) ** 2
    summary = model.summary[0]
    summary["evidence"] = max(summary["evidence"] + sign * min(surprise, 1.0), 0.0)


@kernel
def run_online(
    run: Run,
    alarm: Floats,
    recorded: Floats,
    weights: Floats,
    model: Model,
    beliefs: Beliefs,
    regrets: Regrets,
    columns: FeatureBlocks,
    room: Room,
) -> None:
    """Take a run. `recorded` holds the events' records, and `weights` the blend's, which become the stack's."""
    numeric, width, frame = columns.numeric, run.label.shape[1], room.frame
    summary, totals, binary = model.summary[0], beliefs.totals[0], width == 1 and not numeric
    for k in range(len(run.slot)):
        slot = run.slot[k]
        if run.reassigned[k]:
            model.known[slot] = False
            for d in range(width):
                beliefs.counts[slot, d] = 0
        if run.serve[k]:
            predict(run.answers[k], alarm[k], slot, model, columns, frame, recorded[:, k], weights[k])
        if run.step[k] == Step.SERVED and not run.stalled[k]:
            note_served(model, recorded[PREDICTION, k, 0], alarm[k])
        if not run.teach[k]:
            continue

        record, label, sign = recorded[:, run.origin[k]], run.label[k], np.sign(run.weight[k])
        segment, row = rows_of(model, slot)
        frame_event(run.answers[k], record, model, segment, columns, frame)
        if np.isnan(frame.centre[0]) or sign == 0:
            continue
        positive = binary and label[0] > 0
        if positive and _ahead_of_negatives(beliefs.totals, sign < 0, run.at[k], summary["served"]):
            continue
        add_memories(record[RECALLED:], columns, frame)
        if binary and _from_other_eras(beliefs.served_with, positive, record[EVIDENCE, 0]):
            frame.features[0, columns.lead] = 0.0
            for j in range(columns.memories, columns.size):
                frame.features[0, j] = 0.0
        totals["labels"] = max(totals["labels"] + sign, 0.0)
        pace = 1 / min(totals["labels"] + 1, _STREAM_MEMORY)

        if not np.isnan(record[PREDICTION, 0]):
            freshness = min((record[EVIDENCE, 0] + 1) / (summary["evidence"] + 1), 1.0) ** 2
            judge(regrets, record, frame.blend, label, run.weight[k], freshness, numeric)
            share_trust(regrets, model.trust)
        weight = _relative_weight(beliefs.totals, run.weight[k])
        _teach_filters(model, beliefs, row, label, weight, run.since[k], numeric, room)
        _count(model, totals["labels"], label, sign, numeric, frame)
        if sign < 0:
            if model.known[slot]:
                forget(model, slot, run.since[k], numeric, frame, label)
            continue

        if numeric:
            review_absurd(model, frame, label)
            remember_numbers(model, slot, beliefs.counts[slot], beliefs.strangers[slot], frame, label, pace)
        else:
            remember_classes(model, slot, beliefs.counts[slot], frame, label)
        profile_experts(model, beliefs.means, numeric, frame, pace)
        if not model.known[slot]:
            _start_segment(model, beliefs, slot, numeric, room.prior)
