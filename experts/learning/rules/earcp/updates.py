"""From levels to scores, and from scores to weights. NaN marks a sleeper throughout."""

from collections.abc import Callable

import numpy as np

from reweigh.experts.learning.compiled import kernel
from reweigh.experts.learning.rules.earcp.batch import mean_awake
from reweigh.experts.learning.rules.earcp.memory import Memory, Window
from reweigh.experts.learning.steps import Floats

HISTORY = 50
TINY = 1e-12
"""The floor under a floor of 0: a weight of exactly 0 could never be multiplied back, or serve alone."""


def by_current_range(levels: Floats) -> Floats:
    """Move each row to 0…1."""
    return _within(levels, np.fmin.reduce(levels, axis=1), np.fmax.reduce(levels, axis=1))


class ByRollingRange:
    """Move each row to 0…1 by the extremes of the last 50, so that a small gap stays small after large swings."""

    def __init__(self, memory: Memory) -> None:
        self._extremes = Window(memory.under("range", ("low", "high")), HISTORY)

    def __call__(self, levels: Floats) -> Floats:
        last = self._extremes(np.stack([np.fmin.reduce(levels, axis=1), np.fmax.reduce(levels, axis=1)], axis=1))
        return _within(levels, np.fmin.reduce(last[:, 0], axis=1), np.fmax.reduce(last[:, 1], axis=1))


def _within(levels: Floats, low: Floats, high: Floats) -> Floats:
    apart = high - low > 1e-8 * np.maximum(np.abs(low), np.abs(high))
    span = np.where(apart, high - low, np.inf)
    return (levels - low[:, None]) / span[:, None] + np.where(apart, 0.0, 0.5)[:, None]


Update = Callable[[Floats, float], tuple[Floats, Floats]]
"""Gives the `times` and `plus` of w ← w × times + plus, from scores and η."""


def softmax(scores: Floats, eta: float) -> tuple[Floats, Floats]:
    return 0 * scores, np.exp(eta * scores)


def multiplicative(scores: Floats, eta: float) -> tuple[Floats, Floats]:
    return np.exp(eta * (scores - mean_awake(scores))), 0 * scores


def polynomial(scores: Floats, eta: float) -> tuple[Floats, Floats]:
    return 0 * scores, (1 + scores) ** eta


def linear(scores: Floats, eta: float) -> tuple[Floats, Floats]:
    return 0 * scores + 1, eta * (scores - mean_awake(scores))


UPDATES: dict[str, Update] = {update.__name__: update for update in (softmax, multiplicative, polynomial, linear)}


def move(weights: Floats, times: Floats, plus: Floats, floor: float) -> Floats:
    """Update the weights once a row, and return them after each. Those awake share what they held between them."""
    path = np.empty_like(plus)
    _move(weights, times, plus, floor, path)
    return path


def floored(weights: Floats, floor: float) -> Floats:
    """Rows that sum to 1, with nothing under the floor."""
    lifted = weights.copy()
    _lift_rows(lifted, floor)
    return lifted


@kernel
def _move(weights: Floats, times: Floats, plus: Floats, floor: float, path: Floats) -> None:
    rows, experts = path.shape
    for row in range(rows):
        held = 0.0
        for expert in range(experts):
            held += 0.0 if np.isnan(plus[row, expert]) else weights[expert]
        for expert in range(experts):
            path[row, expert] = weights[expert] / held * times[row, expert] + plus[row, expert]
        _lift(path[row], floor)
        for expert in range(experts):
            if not np.isnan(plus[row, expert]):
                weights[expert] = max(path[row, expert] * held, TINY)
            path[row, expert] = weights[expert]


@kernel
def _lift_rows(weights: Floats, floor: float) -> None:
    for row in range(len(weights)):
        _lift(weights[row], floor)


@kernel
def _lift(shares: Floats, floor: float) -> None:
    """Find the largest scale at which max(scale × share, floor) sums to 1, and apply it."""
    floor = max(floor, TINY)
    least, pinned, scale = 0.0, -1, 0.0
    while True:
        free, under = 0.0, 0
        for expert in range(len(shares)):
            free += shares[expert] if shares[expert] > least else 0.0
            under += shares[expert] <= least
        if under == pinned:
            break
        pinned = under
        scale = max(1.0 - floor * under, 0.0) / free if free > 0 else 0.0
        if scale > 0:
            least = max(least, floor / scale)
    for expert in range(len(shares)):
        if not np.isnan(shares[expert]):
            shares[expert] = max(scale * shares[expert], floor)
