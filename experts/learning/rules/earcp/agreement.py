"""How alike two experts are, from 0 to 1.

A measure has two halves: a *profile* of each expert, made once an outcome, and a *comparison* of two profiles.
Both keep NaN where an expert sleeps.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from reweigh.experts.errors import UsageError
from reweigh.experts.learning.compiled import kernel
from reweigh.experts.learning.rules.earcp.batch import mean_awake
from reweigh.experts.learning.rules.earcp.losses import LEAST_PROBABILITY, per_class
from reweigh.experts.learning.rules.earcp.memory import Memory, Window
from reweigh.experts.learning.rules.earcp.settings import EarcpSettings
from reweigh.experts.learning.rules.earcp.user_function import UserFunction
from reweigh.experts.learning.steps import Floats
from reweigh.experts.task import Task

Profile = Callable[[Floats], Floats]
Comparison = Callable[[Floats, Floats], Floats]


def top_class(left: Floats, right: Floats) -> Floats:
    same = per_class(left).argmax(axis=-1) == per_class(right).argmax(axis=-1)
    return np.where(np.isnan(left[..., 0] + right[..., 0]), np.nan, same)


def kl(left: Floats, right: Floats) -> Floats:
    """exp(−KL(left ‖ right))."""
    p, q = (np.maximum(per_class(side), LEAST_PROBABILITY) for side in (left, right))
    return np.exp(-(p * np.log(p / q)).sum(axis=-1))


def angle(left: Floats, right: Floats) -> Floats:
    """The cosine of two unit vectors, moved from −1…1 to 0…1."""
    return (1 + (left * right).sum(axis=-1)) / 2


class Distance:
    """exp(−γ ‖left − right‖²)."""

    def __init__(self, gamma: Floats) -> None:
        self._gamma = gamma

    def __call__(self, left: Floats, right: Floats) -> Floats:
        return np.exp(-self._gamma[0] * np.square(left - right).sum(axis=-1))


def as_answered(answers: Floats) -> Floats:
    return answers


def in_spreads(answers: Floats) -> Floats:
    """Answers in units in which the mean squared distance between two experts of the row is 1."""
    offsets = answers - mean_awake(answers)
    awake = (~np.isnan(answers[:, :, 0])).sum(axis=1, keepdims=True)
    spread = np.sqrt(2 * mean_awake(np.square(offsets).sum(axis=-1)) * awake / np.maximum(awake - 1, 1))
    return offsets / np.where(spread > 0, spread, 1.0)[:, :, None]


class Direction:
    """A unit vector for each expert: of its answer or, where that is one number, of its last answers."""

    def __init__(self, window: Window | None, shape: Profile) -> None:
        self._window = window
        self._shape = shape

    def __call__(self, answers: Floats) -> Floats:
        series = self._window(answers[:, :, 0]) if self._window else answers
        vectors = np.nan_to_num(self._shape(np.ascontiguousarray(series).reshape(-1, series.shape[2])))
        length = np.sqrt(np.square(vectors).sum(axis=1, keepdims=True))
        return (vectors / np.where(length > 0, length, 1.0)).reshape(series.shape) + 0 * answers[:, :, :1]


def _centred(series: Floats) -> Floats:
    # Taking the largest off first leaves a constant series at exactly 0, with no direction made of rounding.
    series = series - np.fmax.reduce(series, axis=1, keepdims=True)
    return series - mean_awake(series)


def _centred_ranks(series: Floats) -> Floats:
    ranks = np.empty_like(series)
    _rank(series, ranks)
    return _centred(ranks)


@kernel
def _rank(series: Floats, ranks: Floats) -> None:
    """Ties share a rank. On short rows, counting beats sorting."""
    for row in range(len(series)):
        for place in range(series.shape[1]):
            value, lead = series[row, place], 0
            for other in range(series.shape[1]):
                lead += int(series[row, other] < value) - int(series[row, other] > value)
            ranks[row, place] = lead + 0 * value


SHAPES: dict[str, Profile] = {"cosine": as_answered, "pearson": _centred, "spearman": _centred_ranks}


def choose_agreement(
    memory: Memory, task: Task, settings: EarcpSettings, gamma: Floats, folder: Path
) -> tuple[Profile, Comparison]:
    name = settings.agreement
    if name == "distance":
        return in_spreads if task.kind == "regression" else as_answered, Distance(gamma)
    if name in SHAPES:
        if task.width > 1 and "window" in settings.model_fields_set:
            raise UsageError(f"window would have no effect, as {name} compares whole answers in this task; remove it")
        return Direction(Window(memory, settings.window) if task.width == 1 else None, SHAPES[name]), angle
    if name in ("top_class", "kl"):
        if task.kind == "regression":
            raise UsageError(f'agreement = "{name}" needs probabilities; for regression write "distance" or "pearson"')
        return as_answered, top_class if name == "top_class" else kl
    return as_answered, UserFunction("agreement", name, task, folder)
