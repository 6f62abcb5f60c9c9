"""Losses and agreements that users write."""

import logging
import math
from pathlib import Path
from typing import Any

import numpy as np

from reweigh.experts.errors import UsageError
from reweigh.experts.learning.steps import Floats
from reweigh.experts.task import Task
from reweigh.experts.usercode import describe, load_reference

LARGEST = 1e100

log = logging.getLogger(__name__)


class UserFunction:
    """A user's function of two answers, or of an answer and a label: two floats, or two vectors if those are wider.

    It is tried at the start. Later, a call that fails costs only that one value: the learner must go on.
    """

    def __init__(self, key: str, reference: str, task: Task, folder: Path) -> None:
        self._name = f"{key} = {reference!r}"
        self._function: Any = load_reference(reference, folder)
        self._warned = False
        sample = np.arange(1.0, task.width + 1)
        answer = sample / (sample.sum() if task.classes else 4)
        other = (
            np.eye(task.width)[0] if key == "loss" and task.kind != "regression" else 0.5 * answer + 0.5 / task.width
        )
        [answer], [other] = _arguments(answer[None]), _arguments(other[None])
        try:
            self._value(answer, other)
        except Exception as error:
            problem = f"called with {answer} and {other}, it must return one finite number"
            raise UsageError(f"{self._name}: {problem}, but: {describe(error, text=True)}") from error

    def __call__(self, left: Floats, right: Floats) -> Floats:
        left, right = np.broadcast_arrays(left, right)
        awake = ~np.isnan(left[..., 0] + right[..., 0])
        values = np.full(awake.shape, np.nan)
        values[awake] = list(map(self._value_or_nan, _arguments(left[awake]), _arguments(right[awake])))
        return values

    def _value(self, left: object, right: object) -> float:
        value = float(self._function(left, right))
        if not abs(value) <= LARGEST:
            raise ValueError(f"it returned {value}")
        return value

    def _value_or_nan(self, left: object, right: object) -> float:
        try:
            return self._value(left, right)
        except Exception as error:
            if not self._warned:
                log.warning("%s failed, and teaches nothing where it does: %s", self._name, describe(error))
            self._warned = True
            return math.nan


def _arguments(rows: Floats) -> list[Any]:
    return rows[:, 0].tolist() if rows.shape[1] == 1 else list(rows)
