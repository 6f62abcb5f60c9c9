"""Turns an event's answers into the features of the stack's regressions.

Answers are measured from their median c: in log-odds for classes, and for numbers in *units* of the segment's recent
error. With every coefficient at 0 the prediction is c, which no single expert can move far. The features are

    gaps        each answer less c; 0 for a sleeper, and for an absurd answer
    intercept   1
    centre      c itself, which sets the slope of the calibration (classes only)
    lead        the blend less c
    tails       −log(1 − p) for each answer p, as in beta calibration (Kull, Silva Filho and Flach, 2017; classes only)
    memories    the segment's fading means of the blend's residuals, and of its labels
"""

from typing import NamedTuple

import numpy as np

from reweigh.experts.learning.compiled import routine
from reweigh.experts.learning.rules.stack.model import (
    MAGNITUDE,
    MEMORIES,
    RESIDUAL_HALF_LIVES,
    UNIT,
    WILD,
    FeatureBlocks,
    Model,
)
from reweigh.experts.learning.steps import Flags, Floats

EDGE = 1e-6
"""Probabilities are kept this far from 0 and 1."""
_HALF_BELIEVED = 4.0
"""The evidence at which the blend is half believed."""
_RESIDUALS = len(RESIDUAL_HALF_LIVES)


class Frame(NamedTuple):
    """One event as the regressions see it. Each array has a row for each output, but for `ordered`."""

    features: Floats
    gaps: Floats
    """Each answer less the centre; NaN for a sleeper."""
    absurd: Flags
    centre: Floats
    middle: Floats
    """For classes, the centre as a probability."""
    spread: Floats
    """The median size of the gaps."""
    unit: Floats
    """0 if nothing gives a scale."""
    usual_gap: Floats
    """What an absurd answer is measured against."""
    extreme: Flags
    """An answer is that far out, but from an expert that has been right so before. Only the blend can follow it."""
    familiar: Flags
    """The answers are of the size that the segment's memories were made at."""
    blend: Floats
    """The blend's prediction, drawn towards the median while there is little evidence."""
    ordered: Floats


def empty_frame(columns: FeatureBlocks, experts: int, width: int) -> Frame:
    return Frame(
        features=np.zeros((width, columns.size)),
        gaps=np.zeros((width, experts)),
        absurd=np.zeros((width, experts), np.bool_),
        centre=np.zeros(width),
        middle=np.zeros(width),
        spread=np.zeros(width),
        unit=np.ones(width),
        usual_gap=np.zeros(width),
        extreme=np.zeros(width, np.bool_),
        familiar=np.ones(width, np.bool_),
        blend=np.zeros(width),
        ordered=np.zeros(experts),
    )


@routine
def logit(probability: float) -> float:
    kept = min(max(probability, EDGE), 1 - EDGE)
    return np.log(kept / (1 - kept))


@routine
def expit(log_odds: float) -> float:
    return 1 / (1 + np.exp(-log_odds))


@routine
def credit(evidence: float) -> float:
    """How far the blend is believed, as one label can give an expert all its weight. NaN: another rule served."""
    return 1.0 if np.isnan(evidence) else evidence**2 / (evidence**2 + _HALF_BELIEVED**2)


@routine
def median(values: Floats, ordered: Floats) -> float:
    """Of those that are not NaN, or NaN if all are. `ordered` is room to sort in, and may be `values` itself."""
    count = 0
    for i in range(len(values)):
        value, place = values[i], count
        if np.isnan(value):
            continue
        while place and ordered[place - 1] > value:
            ordered[place] = ordered[place - 1]
            place -= 1
        ordered[place] = value
        count += 1
    return (ordered[(count - 1) // 2] + ordered[count // 2]) / 2 if count else np.nan


@routine
def magnitude(frame: Frame, output: int) -> float:
    """The logarithm of the size of the event's answers; NaN if most are 0. Their spread keeps it steady near 0."""
    size = abs(frame.centre[output]) + 10 * frame.spread[output]
    return np.log(size) if size > 0 else np.nan


@routine
def frame_classes(answers: Floats, blend: Floats, believed: float, columns: FeatureBlocks, frame: Frame) -> None:
    """Fill in all of the frame but the memories."""
    (experts, width), total = answers.shape, 0.0
    for d in range(width):
        gaps, features = frame.gaps[d], frame.features[d]
        for i in range(experts):
            gaps[i] = np.nan if np.isnan(answers[i, d]) else logit(answers[i, d])
        centre = frame.centre[d] = median(gaps, frame.ordered)
        middle = expit(centre)
        for i in range(experts):
            gaps[i] -= centre
            middle = answers[i, d] if gaps[i] == 0 else middle
        frame.middle[d] = middle
        for i in range(columns.gaps):
            asleep = np.isnan(gaps[i])
            features[i] = 0.0 if asleep else gaps[i]
            features[columns.tails + i] = -np.log(max(1 - (middle if asleep else answers[i, d]), EDGE))
        frame.blend[d] = middle if np.isnan(blend[d]) else middle + believed * (blend[d] - middle)
        features[columns.gaps + d % columns.intercepts] = 1.0
        features[columns.centre] = centre
        features[columns.lead] = logit(frame.blend[d]) - centre
        total += frame.blend[d]
    for d in range(width if width > 1 else 0):
        frame.blend[d] = frame.blend[d] / total if total > 0 else 1 / width


@routine
def frame_numbers(
    answers: Floats, blend: Floats, believed: float, model: Model, segment: int, columns: FeatureBlocks, frame: Frame
) -> None:
    """Fill in all of the frame but the memories. `segment` is the row of `model.memory` that gives the unit."""
    experts, width = answers.shape
    for d in range(width):
        gaps, features = frame.gaps[d], frame.features[d]
        for i in range(experts):
            gaps[i] = answers[i, d]
        centre = frame.centre[d] = median(gaps, frame.ordered)
        for i in range(experts):
            gaps[i] -= centre
            frame.ordered[i] = abs(gaps[i])
        spread = frame.spread[d] = median(frame.ordered, frame.ordered)

        # Answers of a size that the segment has not seen are taken for a change of units.
        unit = 1.0 * model.memory[segment, d, UNIT]
        shift = magnitude(frame, d) - model.memory[segment, d, MAGNITUDE]
        frame.familiar[d] = not (unit > 0 and shift**2 > 0.5 + 9 * model.summary[0]["magnitude_variance"])
        unit *= 1.0 if frame.familiar[d] else np.exp(shift)
        usual_gap = max(spread, unit if unit > 0 else abs(centre) / (2 * WILD))
        frame.usual_gap[d] = usual_gap
        unit = frame.unit[d] = unit if unit > 0 else spread

        lowest, highest, screened = 0.0, 0.0, False
        for i in range(experts):
            frame.absurd[d, i] = abs(gaps[i]) > model.tolerance[i] * usual_gap
            screened |= frame.absurd[d, i]
            gap = 0.0 if frame.absurd[d, i] or np.isnan(gaps[i]) else gaps[i]
            lowest, highest = min(lowest, gap), max(highest, gap)
            if i < columns.gaps:
                features[i] = in_units(gap, unit)
        frame.extreme[d] = max(highest, -lowest) > WILD * usual_gap
        lead = blend[d] - centre
        lead = 0.0 if np.isnan(lead) or (screened and not lowest <= lead <= highest) else believed * lead
        frame.blend[d] = centre + lead
        features[columns.gaps + d % columns.intercepts] = frame.familiar[d]
        features[columns.lead] = in_units(lead, unit)


@routine
def in_units(value: float, unit: float) -> float:
    return min(max(value / unit, -WILD), WILD) if unit > 0 else 0.0


@routine
def recall(model: Model, segment: int, numeric: bool, frame: Frame, recalled: Floats) -> None:
    """Write the segment's memories to `recalled`, which is (memories, width). Means of labels are centred."""
    for d in range(len(frame.centre)):
        expected = frame.blend[d] if numeric else model.base_rate[d]
        usable = model.known[segment] and frame.familiar[d]
        for m in range(MEMORIES):
            recalled[m, d] = model.memory[segment, d, m] - (0.0 if m < _RESIDUALS else expected) if usable else 0.0


@routine
def add_memories(recalled: Floats, columns: FeatureBlocks, frame: Frame) -> None:
    for d in range(len(frame.centre)):
        for m in range(MEMORIES):
            value = 0.0 if np.isnan(recalled[m, d]) else recalled[m, d]
            frame.features[d, columns.memories + m] = in_units(value, frame.unit[d])
