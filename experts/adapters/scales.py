"""Turning scores into probabilities, and noticing scores that are on another scale."""

import numpy as np
from numpy.typing import NDArray

from reweigh.experts.learning.steps import Floats


class Quantiles:
    """Ranks each score among the scores before it. The result does not depend on how they are cut into batches."""

    MEMORY = 10_000
    STEP = 100
    """Scores join the memory this many at a time, so the first so many get no rank."""

    def __init__(self, base_rate: float) -> None:
        self._power = 1 / base_rate - 1  # a uniform rank to this power has the mean base_rate
        self._past = np.empty(0)
        self._sorted = np.empty(0)
        self._fresh = 0

    def rank(self, scores: Floats) -> Floats:
        ranks = np.full(len(scores), np.nan)
        done = 0
        while done < len(scores):
            part = scores[done : done + self.STEP - self._fresh]
            if len(self._sorted):
                ranks[done : done + len(part)] = np.searchsorted(self._sorted, part) / (len(self._sorted) + 1)
            self._past = np.concatenate([self._past, part])[-self.MEMORY :]
            self._fresh = (self._fresh + len(part)) % self.STEP
            if not self._fresh:
                self._sorted = np.sort(self._past)
            done += len(part)
        return ranks**self._power


class RangeWatch:
    """Decides when even an expert's answers between 0 and 1 cannot be believed.

    A balance goes up by one for each answer out of range and down by one for each within it, and the expert sleeps
    while it is positive. Its limits set how soon a change is noticed. An expert's first answers are judged together,
    as far as their batch reaches, so that the later ones speak for the earlier.

    The dangerous answer is 1, as a score of 1 in 100 reads as certainty. It is also withheld on a tie, and straight
    after several answers of 2 or more: that covers the moment of a change of scale, and scores that are mostly 0.
    """

    LIMIT = 50
    FIRST = 100
    DOUBT = 2
    MOST_DOUBT = 5

    def __init__(self) -> None:
        self._seen = 0
        self._balance = 0
        self._doubt = 0

    @property
    def asleep(self) -> bool:
        return self._balance > 0

    def accepts_unseen(self, answers: int) -> bool:
        """Count this many answers that are within range. Return False if `believes` must look at them instead."""
        if self._balance > 0 or self._doubt:
            return False
        self._seen += answers
        self._balance = max(self._balance - answers, -self.LIMIT)
        return True

    def believes(self, answers: Floats) -> NDArray[np.bool_]:
        inside = (answers >= 0) & (answers <= 1)
        balance, doubt = self._balance, self._doubt
        balances, doubts = [], []
        for answer in answers.tolist():
            doubts.append(doubt)
            if 0 <= answer <= 1:
                balance -= balance > -self.LIMIT
                doubt -= doubt > 0 and answer > 0
            else:
                balance += balance < self.LIMIT
                doubt += doubt < self.MOST_DOUBT and answer >= 2
            balances.append(balance)
        after = np.array(balances)
        if (first := min(self.FIRST - self._seen, len(answers))) > 0:
            after[:first] = after[first - 1]
        self._seen += len(answers)
        self._balance, self._doubt = balance, doubt
        suspect = (answers == 1) & ((after == 0) | (np.array(doubts) >= self.DOUBT))
        return inside & (after <= 0) & ~suspect
