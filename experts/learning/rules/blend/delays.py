"""The delay law: F(a), the share of positives that are reported by age a, estimated from the stream itself.

Delays are counted in bins that widen with the delay. Each bin's count is divided by the number of events old enough
to have been reported in it, so young cohorts do not make delays look short.
"""

import numpy as np

from reweigh.experts.learning.compiled import routine
from reweigh.experts.learning.rules.blend.cohorts import EVENTS, FIRST, LAST, in_use
from reweigh.experts.learning.steps import Floats

_PER_OCTAVE = 6
_BINS = 40 * _PER_OCTAVE  # from a millisecond to 35 years
# A bin is one row: its count, its shortest and longest delay, then F before it and after it.
_COUNT, _SHORTEST, _LONGEST, _BEFORE, _AFTER = range(5)


def empty_law() -> Floats:
    return np.zeros((_BINS, 5))


@routine
def _bin(seconds: float) -> int:
    return int(min(np.log2(1 + 1000 * max(seconds, 0.0)) * _PER_OCTAVE, _BINS - 1))


@routine
def count_delay(law: Floats, delay: float, sign: float) -> None:
    row = law[_bin(delay)]
    if sign > 0:
        row[_SHORTEST] = min(row[_SHORTEST], delay) if row[_COUNT] else delay
        row[_LONGEST] = max(row[_LONGEST], delay) if row[_COUNT] else delay
    row[_COUNT] = max(row[_COUNT] + sign, 0.0)


@routine
def estimate(law: Floats, cohorts: Floats, now: float) -> float:
    """Bring F up to date, and return the share of events that end as positives."""
    count = in_use(cohorts)
    older, index = 0.0, 0
    for row in range(_BINS - 1, -1, -1):
        law[row, _AFTER] = 0.0
        if law[row, _COUNT]:
            born_by = now - (law[row, _SHORTEST] + law[row, _LONGEST]) / 2
            while index < count and cohorts[index, LAST] <= born_by:
                older += cohorts[index, EVENTS]
                index += 1
            law[row, _AFTER] = older
            if index < count and cohorts[index, FIRST] <= born_by:
                first, last = cohorts[index, FIRST], cohorts[index, LAST]
                law[row, _AFTER] += cohorts[index, EVENTS] * (born_by - first) / (last - first)
    rate, reported = 0.0, 0.0
    for row in range(_BINS):
        law[row, _BEFORE] = rate
        if law[row, _COUNT]:
            # The longest delays rest on the few oldest events; one of those must not rescale the whole law.
            exposed = max(law[row, _AFTER], 0.25 * reported / rate if rate else 0.0, law[row, _COUNT])
            rate += law[row, _COUNT] / exposed
            reported += law[row, _COUNT]
        law[row, _AFTER] = rate
    if rate:
        for row in range(_BINS):
            law[row, _BEFORE] /= rate
            law[row, _AFTER] /= rate
    return rate


@routine
def reported_by(law: Floats, cohort: Floats, now: float, ripe: float) -> float:
    """The mean of F over a cohort's events. Those served by `ripe` have seen their ttl end."""
    total = 0.0
    for quarter in range(4):
        served_at = cohort[FIRST] + (cohort[LAST] - cohort[FIRST]) * (quarter + 0.5) / 4
        age = now - served_at
        row = law[_bin(age)]
        if served_at <= ripe:
            total += 1.0
        elif age >= row[_LONGEST]:
            total += row[_AFTER]
        elif age >= 0:
            within = max(age - row[_SHORTEST], 0.0) / max(row[_LONGEST] - row[_SHORTEST], 1e-9)
            total += row[_BEFORE] + within * (row[_AFTER] - row[_BEFORE])
    return total / 4
