"""Predicts from the stack's model, and says how much each expert counts.

The prediction is Σ trustₘ · memberₘ. One member is the blend; each other is link(c + θ·features) for its filter's θ.

An expert's weight is its share of the slopes ∂score / ∂answer: its own coefficients, its part in the blend, and its
part in the median on an average event. For classes each slope is multiplied by the standard deviation of the expert's
log-odds, so that a model's scale does not matter and a constant counts for nothing. A negative slope counts as 0.
"""

import numpy as np

from reweigh.experts.learning.compiled import kernel, routine
from reweigh.experts.learning.rules.stack.features import (
    Frame,
    add_memories,
    credit,
    expit,
    frame_classes,
    frame_numbers,
    recall,
)
from reweigh.experts.learning.rules.stack.model import (
    BLEND,
    EVIDENCE,
    FAST,
    PLAIN,
    PREDICTION,
    RECALLED,
    SLOW,
    FeatureBlocks,
    Model,
)
from reweigh.experts.learning.steps import Floats, Ints

_ORDINARY_DEVIATIONS = 3.0
_MOST_LIFT = 4.0
"""In mean predictions."""
_USUAL_EVENTS = 2000
"""The mean prediction is over about this many."""
_LABELS_FOR_A_SIGN = 10
"""With fewer labels than this, and none negative, a prediction is negative only if the median answer is."""


@routine
def rows_of(model: Model, slot: int) -> tuple[int, int]:
    """A segment's row among the memories, and among the filters."""
    segment = slot if slot < len(model.known) and model.known[slot] else 0
    return segment, segment if segment < len(model.fast) else 0


@routine
def note_served(model: Model, prediction: float, alarm: float) -> None:
    """Follow the mean prediction. One that may be the alarm's floor counts as 0, or the floor would raise itself."""
    summary = model.summary[0]
    lifted = alarm > _ORDINARY_DEVIATIONS and prediction < (_MOST_LIFT + 1) * summary["mean_prediction"]
    if not np.isnan(prediction):
        prediction = 0.0 if lifted else prediction
        summary["served"] += 1
        summary["mean_prediction"] += (prediction - summary["mean_prediction"]) / min(summary["served"], _USUAL_EVENTS)


@routine
def _alarm_floor(model: Model, alarm: float) -> float:
    """The least prediction for an event on which one expert is `alarm` deviations above what the others suggest.

    Labels cannot have taught what a new kind of attack looks like, so it ranks above ordinary events whatever that
    expert's coefficient. The floor is low enough to cost little if the alarm is false.
    """
    summary = model.summary[0]
    if alarm <= _ORDINARY_DEVIATIONS or summary["served"] < _USUAL_EVENTS / 10:
        return 0.0
    highest = 0.5 - 0.4 * credit(summary["evidence"])
    return min(min(2 * (alarm - _ORDINARY_DEVIATIONS), _MOST_LIFT) * summary["mean_prediction"], highest)


@routine
def frame_event(
    answers: Floats, record: Floats, model: Model, segment: int, columns: FeatureBlocks, frame: Frame
) -> None:
    believed = credit(record[EVIDENCE, 0])
    if columns.numeric:
        frame_numbers(answers, record[BLEND], believed, model, segment, columns, frame)
    else:
        frame_classes(answers, record[BLEND], believed, columns, frame)


@routine
def _apply(coefficients: Floats, numeric: bool, frame: Frame, out: Floats) -> None:
    total = 0.0
    for d in range(len(out)):
        score = 0.0
        for j in range(len(coefficients)):
            score += np.float32(coefficients[j]) * frame.features[d, j]
        if numeric:
            out[d] = frame.centre[d] + frame.unit[d] * score
        else:
            out[d] = expit(frame.centre[d] + score) if score else frame.middle[d]
        total += out[d]
    for d in range(len(out) if len(out) > 1 and not numeric else 0):
        out[d] = out[d] / total if total > 0 else 1 / len(out)


@routine
def _mixed(model: Model, row: int, feature: int) -> float:
    """A feature's coefficient, summed over the filters by their trust."""
    plain = np.float32(model.plain[row, feature]) if feature < model.plain.shape[1] else 0.0
    fast = np.float32(model.fast[row, feature])
    return float(model.trust[SLOW] * model.slow[feature] + model.trust[FAST] * fast + model.trust[PLAIN] * plain)


@routine
def _weigh(model: Model, row: int, columns: FeatureBlocks, frame: Frame, weights: Floats) -> None:
    """Turn the blend's weights into the stack's, in place."""
    believed = credit(model.summary[0]["evidence"])
    on_blend = believed * (model.trust[BLEND] + _mixed(model, row, columns.lead))
    on_median = 1 - on_blend + (0.0 if columns.numeric else _mixed(model, row, columns.centre))
    for i in range(len(weights)):
        weights[i] *= on_blend
    for i in range(columns.gaps):
        own = _mixed(model, row, i)
        on_median -= own
        # A tail's slope is the answer itself, here taken at even odds.
        weights[i] += own if columns.numeric else own + _mixed(model, row, columns.tails + i) / 2
    for i in range(len(weights)):
        deviation = np.sqrt(1.001 - believed + believed * model.variance[i])
        weights[i] = max(weights[i] + on_median * model.median_share[i], 1e-12) * deviation
        for d in range(len(frame.centre)):
            weights[i] *= 1e-30 if frame.absurd[d, i] else 1.0


@routine
def predict(
    answers: Floats,
    alarm: float,
    slot: int,
    model: Model,
    columns: FeatureBlocks,
    frame: Frame,
    record: Floats,
    weights: Floats,
) -> None:
    """Fill in an event's record, which starts with the blend's prediction, and replace the blend's weights.

    The weights are in proportion, and take no account of who sleeps.
    """
    segment, row = rows_of(model, slot)
    for d in range(record.shape[1]):
        record[EVIDENCE, d] = model.summary[0]["evidence"]
    frame_event(answers, record, model, segment, columns, frame)
    if np.isnan(frame.centre[0]):
        return
    recalled = record[RECALLED:]
    recall(model, segment, columns.numeric, frame, recalled)
    add_memories(recalled, columns, frame)
    _apply(model.slow, columns.numeric, frame, record[SLOW])
    _apply(model.fast[row], columns.numeric, frame, record[FAST])
    _apply(model.plain[row], columns.numeric, frame, record[PLAIN])
    for d in range(record.shape[1]):
        prediction = frame.blend[d]
        for member in range(SLOW, PLAIN + 1):
            record[member, d] = frame.blend[d] if frame.extreme[d] else record[member, d]
            prediction += model.trust[member] * (record[member, d] - frame.blend[d])
        never_negative = model.signs[0, d] == 0 and (model.signs[1, d] >= _LABELS_FOR_A_SIGN or frame.centre[d] >= 0)
        if not columns.numeric:
            prediction = min(max(prediction, _alarm_floor(model, alarm)), 1.0)
        record[PREDICTION, d] = max(prediction, 0.0) if never_negative else prediction
    _weigh(model, row, columns, frame, weights)


@kernel
def predict_all(
    answers: Floats,
    alarm: Floats,
    slot: Ints,
    model: Model,
    columns: FeatureBlocks,
    frame: Frame,
    recorded: Floats,
    weights: Floats,
) -> None:
    for k in range(len(slot)):
        predict(answers[k], alarm[k], slot[k], model, columns, frame, recorded[:, k], weights[k])


@kernel
def share_out(answers: Floats, weights: Floats) -> None:
    """Give sleepers no weight, and make each event's weights sum to 1."""
    for k in range(len(weights)):
        total = 0.0
        for i in range(weights.shape[1]):
            weights[k, i] = 0.0 if np.isnan(answers[k, i, 0]) else weights[k, i]
            total += weights[k, i]
        for i in range(weights.shape[1] if total > 0 else 0):
            weights[k, i] = weights[k, i] / total if weights[k, i] > 1e-15 * total else 0.0
