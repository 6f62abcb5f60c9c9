"""Events grouped by when they were served, in a fixed number of cohorts: narrow ones when young, wide when old."""

import numpy as np

from reweigh.experts.learning.compiled import routine
from reweigh.experts.learning.steps import Floats

# A cohort is one row: these columns, then the moments of its events as negatives, then what its labels add to those.
FIRST, LAST, EVENTS, POSITIVES, LABELS, MISSED, MOMENTS = range(7)
MAX_COHORTS = 128
_SMALLEST = 32


def empty_cohorts(cells: int, at_least: int = 16) -> Floats:
    """Rows in use come first, in order of time. With hundreds of experts there are fewer rows, to bound the memory."""
    cohorts = np.zeros((min(max(1_000_000 // cells, at_least), MAX_COHORTS), MOMENTS + 2 * cells))
    cohorts[:, FIRST] = np.inf
    return cohorts


@routine
def find(cohorts: Floats, served_at: float) -> int:
    """The last cohort that began by then, or -1."""
    low, high = -1, len(cohorts)
    while high - low > 1:
        middle = (low + high) // 2
        if cohorts[middle, FIRST] <= served_at:
            low = middle
        else:
            high = middle
    return low


@routine
def in_use(cohorts: Floats) -> int:
    return find(cohorts, 1e300) + 1


@routine
def enrol(cohorts: Floats, served_at: float) -> int:
    """Return the cohort for a new event. `find` leads to the same one ever after, or to what it merged into."""
    index = max(find(cohorts, served_at), 0)
    if cohorts[index, EVENTS] >= _SMALLEST and served_at > cohorts[index, LAST]:
        _make_room(cohorts, served_at)
        index = find(cohorts, served_at)
        if served_at > cohorts[index, LAST]:
            index += 1
            for row in range(in_use(cohorts), index, -1):
                _move(cohorts, row - 1, row)
            _clear(cohorts, index)
    cohorts[index, LAST] = served_at if np.isinf(cohorts[index, FIRST]) else max(cohorts[index, LAST], served_at)
    cohorts[index, FIRST] = min(cohorts[index, FIRST], served_at)
    return index


@routine
def _make_room(cohorts: Floats, now: float) -> None:
    """If every row is in use, merge the two neighbours whose joint span is least for their age."""
    count = len(cohorts)
    if in_use(cohorts) < count:
        return
    now = max(now, cohorts[count - 1, LAST])
    chosen, least = 0, np.inf
    for index in range(count - 1):
        span = (cohorts[index + 1, LAST] - cohorts[index, FIRST]) / (now - cohorts[index, FIRST])
        if span < least:
            chosen, least = index, span
    cohorts[chosen, LAST] = cohorts[chosen + 1, LAST]
    for column in range(EVENTS, cohorts.shape[1]):
        cohorts[chosen, column] += cohorts[chosen + 1, column]
    for row in range(chosen + 1, count - 1):
        _move(cohorts, row + 1, row)
    _clear(cohorts, count - 1)


@routine
def _move(cohorts: Floats, source: int, target: int) -> None:
    for column in range(cohorts.shape[1]):
        cohorts[target, column] = cohorts[source, column]


@routine
def _clear(cohorts: Floats, row: int) -> None:
    for column in range(cohorts.shape[1]):
        cohorts[row, column] = 0.0
    cohorts[row, FIRST] = np.inf
