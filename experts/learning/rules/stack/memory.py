"""What the stack remembers beside its coefficients: fading means for each segment, and how each expert behaves.

A fading mean moves by max(1/n, 1 − 2^(−1/half-life)) of the way to its n-th value, so it starts as a plain mean.
"""

import numpy as np

from reweigh.experts.learning.compiled import routine
from reweigh.experts.learning.rules.stack.features import Frame, magnitude
from reweigh.experts.learning.rules.stack.model import (
    LABEL_HALF_LIVES,
    MAGNITUDE,
    MEMORIES,
    RESIDUAL_HALF_LIVES,
    UNIT,
    WILD,
    Model,
)
from reweigh.experts.learning.steps import Floats

_UNIT_HALF_LIFE, _MAGNITUDE_HALF_LIFE = 64, 16
_PACES = tuple(
    1 - 0.5 ** (1 / life) if life else 1.0
    for life in (*RESIDUAL_HALF_LIVES, *LABEL_HALF_LIVES, _UNIT_HALF_LIFE, _MAGNITUDE_HALF_LIFE)
)
_RESIDUALS = len(RESIDUAL_HALF_LIVES)
_RESIDUAL_LIMIT = 3.0
"""In units."""
_STRANGERS = 3
"""After this many labels in a row for answers of an unfamiliar size, a segment's memories start again."""
_LARGEST = 1e38
"""Memories are kept in single precision."""


@routine
def _fade(memory: Floats, field: int, value: float, count: float) -> None:
    memory[field] += max(1 / count, _PACES[field]) * (min(max(value, -_LARGEST), _LARGEST) - memory[field])


@routine
def remember_classes(model: Model, slot: int, counts: Floats, frame: Frame, label: Floats) -> None:
    for d in range(len(label)):
        counts[d] += 1
        for field in range(MEMORIES):
            _fade(model.memory[slot, d], field, label[d] - (frame.blend[d] if field < _RESIDUALS else 0.0), counts[d])


@routine
def remember_numbers(
    model: Model, slot: int, counts: Floats, strangers: Floats, frame: Frame, label: Floats, pace: float
) -> None:
    """`counts` and `strangers` are the segment's, by output. `pace` is that of the means over the whole stream."""
    summary = model.summary[0]
    for d in range(len(label)):
        memory, size = model.memory[slot, d], magnitude(frame, d)
        strangers[d] = 0 if frame.familiar[d] else strangers[d] + 1
        if strangers[d] >= _STRANGERS or counts[d] == 0:
            counts[d] = strangers[d] = memory[UNIT] = 0
            memory[MAGNITUDE] = np.nan
        elif strangers[d]:
            continue
        counts[d] += 1
        if np.isnan(memory[MAGNITUDE]):
            memory[MAGNITUDE] = size
        elif not np.isnan(size):
            summary["magnitude_variance"] += pace * ((size - memory[MAGNITUDE]) ** 2 - summary["magnitude_variance"])
            _fade(memory, MAGNITUDE, size, counts[d])

        # The first label may be the absurd one, so until there is a unit the answers set the limit.
        unit = memory[UNIT] or frame.spread[d] or abs(frame.centre[d]) or np.inf
        residual = min(max(label[d] - frame.blend[d], -WILD * unit), WILD * unit)
        limited = min(max(residual, -_RESIDUAL_LIMIT * unit), _RESIDUAL_LIMIT * unit)
        for field in range(MEMORIES):
            _fade(memory, field, limited if field < _RESIDUALS else frame.blend[d] + residual, counts[d])
        # Where the blend is nearly perfect, its distance from the median must still fit within `WILD` units.
        error = max(abs(residual), min(abs(frame.blend[d] - frame.centre[d]) / 10, WILD * unit))
        _fade(memory, UNIT, error, counts[d])


@routine
def forget(model: Model, slot: int, since: float, numeric: bool, frame: Frame, label: Floats) -> None:
    """Put what was expected in the place of a label that came at most `since` labels ago."""
    for d in range(len(label)):
        unit = model.memory[slot, d, UNIT] if numeric else 1.0
        for field in range(MEMORIES):
            residual = field < _RESIDUALS
            limit = (_RESIDUAL_LIMIT if residual else WILD) * unit
            surprise = label[d] - (frame.blend[d] if residual or numeric else model.base_rate[d])
            share = _PACES[field] * (1 - _PACES[field]) ** since
            kept = model.memory[slot, d, field] - share * min(max(surprise, -limit), limit)
            model.memory[slot, d, field] = min(max(kept, -_LARGEST), _LARGEST)


@routine
def review_absurd(model: Model, frame: Frame, label: Floats) -> None:
    """Tolerate more from an expert whose far answer proved right, and less again after one that did not."""
    for d in range(len(label)):
        usual, miss = frame.usual_gap[d], label[d] - frame.centre[d]
        for i in range(len(model.tolerance)):
            gap = frame.gaps[d, i]
            if usual > 0 and abs(gap) > WILD * usual:
                right = abs(gap - miss) < abs(miss) / 2
                wanted = 2 * abs(gap) / usual if right else WILD
                model.tolerance[i] = max(wanted, model.tolerance[i] / (1 if right else 2))


@routine
def profile_experts(model: Model, means: Floats, numeric: bool, frame: Frame, pace: float) -> None:
    """Follow whose answer is the median, and for classes the mean and variance of each expert's log-odds."""
    width, experts = frame.gaps.shape
    pace /= width
    for d in range(width):
        gaps, nearest, ties = frame.gaps[d], np.inf, 0
        for i in range(experts):
            nearest = abs(gaps[i]) if abs(gaps[i]) < nearest else nearest
        nearest += 1e-9 * nearest + 1e-14 * abs(frame.centre[d])
        for i in range(experts):
            ties += abs(gaps[i]) <= nearest
        for i in range(experts):
            if np.isnan(gaps[i]):
                continue
            model.median_share[i] += pace * ((abs(gaps[i]) <= nearest) / ties - model.median_share[i])
            if not numeric:
                value = frame.centre[d] + gaps[i]
                deviation = 0.0 if np.isnan(means[i]) else value - means[i]
                means[i] = value - (1 - pace) * deviation
                model.variance[i] += pace * (deviation**2 - model.variance[i])
