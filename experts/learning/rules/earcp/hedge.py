"""Hedge (Freund and Schapire, 1997): w ∝ exp(−η × total loss)."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from reweigh.experts.learning.compiled import kernel
from reweigh.experts.learning.rules.earcp.batch import LabelledBatch
from reweigh.experts.learning.rules.earcp.losses import ErrorCap, choose_loss
from reweigh.experts.learning.rules.earcp.settings import HedgeSettings
from reweigh.experts.learning.rules.earcp.weigher import Weigher
from reweigh.experts.learning.steps import Floats
from reweigh.experts.task import Task

DEEPEST = 200.0
"""No exponent goes below minus this, so that the worst experts still have weight when they alone answer."""


class Hedge(Weigher):
    """Each total is an expert's loss less that of the weighted average, so one that sleeps neither gains nor loses.

    The usual η, √(8 ln M / T), assumes T losses between 0 and 1. The default puts Σ (range of a row's losses)² for T,
    which needs neither the horizon nor the units.
    """

    def __init__(self, task: Task, experts: Sequence[str], settings: HedgeSettings, folder: Path) -> None:
        super().__init__(experts)
        memory = self.memory.under(settings.loss)
        self._eta = settings.eta or 0.0
        self._loss = choose_loss(settings.loss, task, folder)
        self._cap = ErrorCap(memory, task)
        self._totals = memory.per_expert("totals")
        self._ranges = memory.shared("ranges", np.zeros(1))

    def learn(self, batch: LabelledBatch) -> Floats:
        losses = self._cap(self._loss(batch.answers, batch.label[:, None]), batch)
        path = np.empty_like(losses)
        _learn(self._totals, self._ranges, self._eta, losses, batch.weight, self.weights(), path)
        return path

    def weights(self) -> Floats:
        weights = np.empty_like(self._totals)
        _weigh(self._totals, self._ranges, self._eta, weights)
        return weights


@kernel
def _weigh(totals: Floats, ranges: Floats, eta: float, weights: Floats) -> None:
    if eta == 0 and ranges[0] > 0:
        eta = math.sqrt(8 * math.log(len(totals)) / ranges[0])
    least = np.inf
    for expert in range(len(totals)):
        least = min(least, totals[expert])
    for expert in range(len(totals)):
        weights[expert] = math.exp(-min(eta * (totals[expert] - least), DEEPEST))


@kernel
def _learn(
    totals: Floats, ranges: Floats, eta: float, losses: Floats, weight: Floats, weights: Floats, path: Floats
) -> None:
    rows, experts = losses.shape
    for row in range(rows):
        held, average, low, high = 0.0, 0.0, np.inf, -np.inf
        for expert in range(experts):
            loss = losses[row, expert]
            if not np.isnan(loss):
                held += weights[expert]
                average += weights[expert] * loss
                low, high = min(low, loss), max(high, loss)
        if high > low:
            ranges[0] = max(ranges[0] + weight[row] * abs(weight[row]) * (high - low) ** 2, 0.0)
            for expert in range(experts):
                if not np.isnan(losses[row, expert]):
                    totals[expert] += weight[row] * (losses[row, expert] - average / held)
            _weigh(totals, ranges, eta, weights)
        for expert in range(experts):
            path[row, expert] = weights[expert]
