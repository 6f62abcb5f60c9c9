"""From predictions to decisions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from reweigh.experts.learning.steps import Floats, Ints


class Threshold(NamedTuple):
    score: float
    tie_share: float = 0.0
    """An event passes if its prediction is over `score`, or equals it and its draw is under this."""

    def count_passing(self, scores: Floats) -> float:
        """How many of these scores would pass, on average."""
        return float(np.count_nonzero(scores > self.score) + self.tie_share * np.count_nonzero(scores == self.score))


CLOSED = Threshold(np.inf)


def threshold_passing(count: float, scores: Floats) -> Threshold:
    """The threshold that this many of the scores pass, or all that are not NaN."""
    known = scores[~np.isnan(scores)]
    if count <= 0 or not len(known):
        return CLOSED
    place = max(len(known) - int(np.ceil(count)), 0)
    score = float(np.partition(known, place)[place])
    return Threshold(score, float(min((count - np.count_nonzero(known > score)) / np.count_nonzero(known == score), 1)))


def decide(thresholds: Sequence[Threshold], prediction: Floats, draw: Floats) -> Ints:
    """The place of the first threshold that each prediction passes, or -1."""
    decision = np.full(len(prediction), -1)
    for place, (score, tie_share) in reversed(list(enumerate(thresholds))):
        decision[(prediction > score) | ((prediction == score) & (draw < tie_share))] = place
    return decision


def spread_draws(numbers: Ints) -> Floats:
    """Draws for events with no id, from any numbering of them: multiples of the golden ratio fill [0, 1) evenly."""
    return numbers.astype(np.float64) * 0.6180339887498949 % 1
