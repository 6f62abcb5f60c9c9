"""How wrong an answer was. Each loss maps answers and labels, with width as the last axis, to one number each."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from reweigh.experts.errors import UsageError
from reweigh.experts.learning.compiled import kernel
from reweigh.experts.learning.labels.damper import DampedLabels, bar_when_learned, remember
from reweigh.experts.learning.rules.earcp.batch import LabelledBatch, mean_awake
from reweigh.experts.learning.rules.earcp.memory import Memory
from reweigh.experts.learning.rules.earcp.user_function import UserFunction
from reweigh.experts.learning.steps import Floats
from reweigh.experts.task import Task

Loss = Callable[[Floats, Floats], Floats]

LEAST_PROBABILITY = 1e-12
ABSURD = 1000.0


def squared(answers: Floats, label: Floats) -> Floats:
    return np.square(answers - label).mean(axis=-1)


def absolute(answers: Floats, label: Floats) -> Floats:
    return np.abs(answers - label).mean(axis=-1)


def cross_entropy(answers: Floats, label: Floats) -> Floats:
    return -(per_class(label) * np.log(np.maximum(per_class(answers), LEAST_PROBABILITY))).sum(axis=-1)


def per_class(probabilities: Floats) -> Floats:
    """A binary task's one probability as two; a multiclass task's as they are."""
    return (
        np.concatenate([1 - probabilities, probabilities], axis=-1) if probabilities.shape[-1] == 1 else probabilities
    )


def choose_loss(name: str, task: Task, folder: Path) -> Loss:
    if name == "cross_entropy" and task.kind == "regression":
        raise UsageError('loss = "cross_entropy" needs probabilities; for regression write "squared" or "absolute"')
    named: dict[str, Loss] = {"squared": squared, "absolute": absolute, "cross_entropy": cross_entropy}
    return named.get(name) or UserFunction("loss", name, task, folder)


class ErrorCap:
    """Scales down a row of a regression's errors that is over 1,000 times the recent ones, keeping its proportions.

    Nothing else bounds them, and one absurd answer or label would fill a long memory for good.
    """

    def __init__(self, memory: Memory, task: Task) -> None:
        self._level = None
        if task.kind == "regression":
            self._level = memory.shared("level", np.zeros(1))
            arrays = DampedLabels.empty()._asdict()
            self._capped = DampedLabels._make(memory.shared(f"capped {name}", arrays[name]) for name in arrays)

    def __call__(self, values: Floats, batch: LabelledBatch) -> Floats:
        if self._level is None:
            return values
        sizes = mean_awake(np.abs(values).reshape(len(values), -1))[:, 0]
        scales = np.ones(len(sizes))
        _cap(self._level, self._capped, sizes, batch.weight, batch.label_id, scales)
        return values * scales.reshape(-1, *[1] * (values.ndim - 1))


@kernel
def _cap(level: Floats, capped: DampedLabels, sizes: Floats, weight: Floats, label_id: Floats, scales: Floats) -> None:
    """An undoing is scaled as its label was."""
    for row in range(len(sizes)):
        size, bar = sizes[row], ABSURD * level[0]
        if weight[row] < 0:
            bar = bar_when_learned(capped, label_id[row], bar)
        if size > bar > 0:
            scales[row] = bar / size
            if weight[row] > 0:
                remember(capped, label_id[row], bar)
        if size > 0 and weight[row] > 0:
            level[0] += (0.01 if level[0] else 1.0) * (scales[row] * size - level[0])
