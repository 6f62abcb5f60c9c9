"""Minimising wᵀSw over weights that sum to 1, a step at a time."""

import numpy as np

from reweigh.experts.learning.compiled import kernel
from reweigh.experts.learning.moments import unfold
from reweigh.experts.learning.outcomes import Floats


def workspace(experts: int) -> Floats:
    """The room that `descend` needs."""
    return np.empty((experts + 3, experts))


@kernel
def descend(moments: Floats, weights: Floats, room: Floats) -> None:
    """Move `weights` one projected gradient step, of the best length, towards the minimum.

    All experts move at once, so their order plays no part and equals stay equal. Each one's stride is the inverse
    of its distance from the present blend, so neither the units nor one wild expert set the pace.
    """
    experts = len(weights)
    matrix, slope, stride, move = room[:experts], room[experts], room[experts + 1], room[experts + 2]
    unfold(moments, matrix)
    level = 0.0
    for i in range(experts):
        total = 0.0
        for j in range(experts):
            total += matrix[i, j] * weights[j]
        slope[i] = total
        level += total * weights[i]
    nearness = 0.0
    for i in range(experts):
        stride[i] = max(matrix[i, i] - 2 * slope[i] + level, 0.0)
        nearness += weights[i] * stride[i]
        slope[i] -= level
    for i in range(experts):
        distance = stride[i] + 0.1 * nearness + 1e-6 * abs(level)
        if not distance > 1e-250:
            return
        stride[i] = 1 / distance

    # Find the threshold at which the moves sum to zero, dropping experts whose weight would go negative.
    threshold, free = 1e300, experts + 1
    while True:
        pull, reach, count = 0.0, 0.0, 0
        for i in range(experts):
            if (threshold - slope[i]) * stride[i] > -weights[i]:
                pull += slope[i] * stride[i]
                reach += stride[i]
                count += 1
            else:
                pull += weights[i]
        if count >= free or count == 0:
            break
        threshold, free = pull / reach, count

    gain, curvature, length = 0.0, 0.0, 1.0
    for i in range(experts):
        move[i] = max((threshold - slope[i]) * stride[i], -weights[i])
        gain -= move[i] * slope[i]
    for i in range(experts):
        if move[i] != 0:
            total = 0.0
            for j in range(experts):
                total += matrix[i, j] * move[j]
            curvature += total * move[i]
    if curvature > gain:
        length = max(gain, 0.0) / curvature if curvature > 0 else 0.0
    total = 0.0
    for i in range(experts):
        weights[i] = max(weights[i] + length * move[i], 0.0)
        total += weights[i]
    for i in range(experts):
        weights[i] /= total
