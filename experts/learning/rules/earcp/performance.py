"""What counts as doing well. Each measure gives every expert's level after every outcome; higher is better."""

from collections.abc import Callable, Sequence

import numpy as np

from reweigh.experts.learning.rules.earcp.agreement import top_class
from reweigh.experts.learning.rules.earcp.batch import LabelledBatch, mean_awake
from reweigh.experts.learning.rules.earcp.losses import ErrorCap, Loss
from reweigh.experts.learning.rules.earcp.memory import Memory, Smoother, Standings
from reweigh.experts.learning.steps import Floats
from reweigh.experts.task import Task

Measure = Callable[[LabelledBatch], Floats]

BINS = 10


class LowLoss:
    """Minus the smoothed loss."""

    def __init__(self, memory: Memory, task: Task, alphas: Sequence[float], loss: Loss) -> None:
        self._task = task
        self._loss = loss
        self._cap = ErrorCap(memory, task)
        self._smooth = Standings(memory, alphas)

    def __call__(self, batch: LabelledBatch) -> Floats:
        losses = self._cap(self._loss(batch.answers, batch.label[:, None]), batch)
        return self._smooth(self._reward(losses, batch), batch)

    def _reward(self, losses: Floats, batch: LabelledBatch) -> Floats:
        return -losses


class Uniqueness(LowLoss):
    """Adds a bonus for being the only one right: the margin by which it beat the next expert.

    With classes, being right is naming the label's class. With numbers, it is having under half of any other's loss.
    """

    def _reward(self, losses: Floats, batch: LabelledBatch) -> Floats:
        second = np.sort(losses, axis=1)[:, [min(1, losses.shape[1] - 1)]]
        if self._task.kind == "regression":
            right = losses < second / 2
        else:
            right = top_class(batch.answers, batch.label[:, None]) == 1
        alone = right & (right.sum(axis=1, keepdims=True) == 1)
        return np.where(alone, np.fmax(second - losses, 0.0), 0.0) - losses


class Sharpe:
    """Mean ÷ standard deviation of the reward, which is by how much an expert beat the mean loss of the row."""

    def __init__(self, memory: Memory, task: Task, alphas: Sequence[float], loss: Loss) -> None:
        self._loss = loss
        self._cap = ErrorCap(memory, task)
        self._mean = Smoother(memory.under("mean"), alphas)
        self._square = Smoother(memory.under("square"), alphas)
        self._mass = Smoother(memory.under("mass"), alphas)

    def __call__(self, batch: LabelledBatch) -> Floats:
        losses = self._cap(self._loss(batch.answers, batch.label[:, None]), batch)
        reward = mean_awake(losses) - losses
        mass = self._mass(0 * reward + 1, batch)
        mean = _ratio(self._mean(reward, batch), mass)
        square = _ratio(self._square(reward * reward, batch), mass)
        # A reward that never varies is very good or very bad, but not infinitely so.
        return _ratio(mean, np.sqrt(np.maximum(square - mean * mean, 1e-4 * mean * mean)))


class Calibration:
    """Minus the calibration error: the size of the mean error in each tenth of probability, by how often it is used.

    A regression has no confidence to bin by, which leaves the size of its bias.
    """

    def __init__(self, memory: Memory, task: Task, alphas: Sequence[float], loss: Loss | None = None) -> None:
        self._bins = 1 if task.kind == "regression" else BINS
        self._cap = ErrorCap(memory, task)
        self._gaps = Smoother(memory.under("gaps"), alphas, size=task.width * self._bins)
        self._mass = Smoother(memory.under("mass"), alphas)

    def __call__(self, batch: LabelledBatch) -> Floats:
        bins = np.clip(np.floor(batch.answers * self._bins), 0, self._bins - 1)
        binned = self._cap(batch.errors, batch)[..., None] * (bins[..., None] == np.arange(self._bins))
        gaps = np.abs(self._gaps(binned, batch)).reshape(*batch.awake.shape, -1).sum(axis=-1)
        return -_ratio(gaps, self._mass(np.where(batch.awake, 1.0, np.nan), batch))


class Pareto:
    """The number of other experts that do not dominate it, on loss and calibration error together."""

    def __init__(self, memory: Memory, task: Task, alphas: Sequence[float], loss: Loss) -> None:
        self._criteria = (
            LowLoss(memory.under("loss"), task, alphas, loss),
            Calibration(memory.under("calibration"), task, alphas),
        )

    def __call__(self, batch: LabelledBatch) -> Floats:
        first, second = (criterion(batch) for criterion in self._criteria)
        count = np.full(first.shape, first.shape[1] - 1.0)
        for rival in range(first.shape[1]):
            lead = np.stack([first[:, [rival]] - first, second[:, [rival]] - second])
            count -= batch.awake[:, [rival]] & (lead >= 0).all(axis=0) & (lead > 0).any(axis=0)
        return count


def _ratio(top: Floats, bottom: Floats) -> Floats:
    return np.divide(top, bottom, out=np.zeros_like(top), where=bottom > 0)


PERFORMANCES: dict[str, Callable[[Memory, Task, Sequence[float], Loss], Measure]] = {
    "loss": LowLoss,
    "uniqueness": Uniqueness,
    "sharpe": Sharpe,
    "calibration": Calibration,
    "pareto": Pareto,
}
