"""What the members that keep weights for each segment share."""

from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reweigh.experts.learning.compiled import routine
from reweigh.experts.learning.rules.blend.moments import triangle
from reweigh.experts.learning.rules.member import blend
from reweigh.experts.learning.segments import MAX_SEGMENTS
from reweigh.experts.learning.steps import Flags, Floats
from reweigh.experts.learning.stored import State, to_state

_WHOLE = 65_535


class PublishedBySegment(NamedTuple):
    by_segment: Annotated[NDArray[np.uint16], "slots experts", np.uint16]
    """Weights in two bytes each. A row of zeros sleeps, and the last row stands for all later slots."""


def segments_within_budget(experts: int) -> int:
    """A segment's memory grows with the square of the experts, so past 19 of them fewer segments fit."""
    return min(MAX_SEGMENTS, 2_000_000 // triangle(experts))


def publish_quantised(weights: Floats, awake: Flags) -> State:
    rows = np.flatnonzero(awake)
    table = np.zeros((rows.max(initial=-1) + 2, weights.shape[1]), np.uint16)
    table[rows] = np.rint(weights[rows] * _WHOLE)
    return to_state(PublishedBySegment(table))


@routine
def blend_quantised(weights: Floats, answers: Floats, shares: Floats, prediction: Floats) -> None:
    """Blend as workers will, with the weights that `publish_quantised` gives them."""
    for i in range(len(weights)):
        shares[i] = np.rint(weights[i] * _WHOLE)
    blend(shares, answers, shares, prediction)
