"""The checks and scaling that every answer goes through, wherever it comes from."""

import re
from collections import Counter
from decimal import Decimal
from typing import Any

import msgspec
import numpy as np

from reweigh.experts.adapters.health import Failure, HealthTracker
from reweigh.experts.adapters.scales import Quantiles, RangeWatch
from reweigh.experts.adapters.settings import ExpertSettings
from reweigh.experts.errors import UsageError
from reweigh.experts.learning.steps import Floats
from reweigh.experts.task import Task

LARGEST = 1e30
"""No answer is larger, so that sums of squared losses stay finite."""
SUM_TOLERANCE = 0.02
"""How far from 1 the probabilities of the classes may sum, as rounding leaves them."""
ROUNDING = 1e-5
"""How far outside 0 to 1 a probability may be, as single-precision arithmetic leaves it, and still count as 0 or 1."""

_DECIMAL = re.compile(r" *[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)? *", re.ASCII)
_FLAGS = {"true": True, "false": False}
_PLAIN = list[float | None]
_NUMBERS = (float, int, Decimal, np.floating, np.integer)
_NOT_FINITE = Failure("invalid", f"its answer was NaN, infinite or beyond {LARGEST:g}")


def column_order(task: Task, settings: ExpertSettings) -> tuple[str, ...] | None:
    """The classes that an expert's unnamed columns stand for, or None if that is unclear.

    Most libraries sort the classes, so the task's own order is only assumed if it is that order too.
    """
    if settings.classes:
        return settings.classes
    numbered = task.classes == tuple(map(str, range(task.width)))
    return task.classes if numbered or list(task.classes) == sorted(task.classes) else None


class Checker:
    """Turns one expert's raw answers into numbers that the learner can rely on, with NaN where it sleeps."""

    def __init__(self, task: Task, settings: ExpertSettings, tracker: HealthTracker) -> None:
        if task.kind != "binary" and (settings.range or settings.quantile):
            raise UsageError(f"{'range' if settings.range else 'quantile'} is only for a binary task; remove it")
        if settings.classes is not None and sorted(settings.classes) != sorted(task.classes):
            raise UsageError(f"classes must hold the task's classes, {list(task.classes)}, in the model's order")
        self._task = task
        self._width = task.width
        self._tracker = tracker
        self._range = settings.range
        self._quantiles = Quantiles(settings.base_rate) if settings.quantile else None
        self._sign = -1.0 if settings.quantile == "low" else 1.0
        self._order = column_order(task, settings)
        self._watch = RangeWatch()
        self._bounds = (-LARGEST, LARGEST) if task.kind == "regression" else sorted(settings.range or (0.0, 1.0))
        self._takes_flags = task.kind == "binary" and not settings.range
        low, high = settings.range or (0, 1)
        self._out_of_range = Failure(
            "out_of_range",
            "its probabilities are not between 0 and 1 with a sum of 1"
            if task.classes
            else f"its scores are not between {low:g} and {high:g}; say what they span, as in range = [0, 100]",
        )

    def check(self, values: list[Any]) -> Floats:
        """Return an array of shape (values, width). A value is an answer, None for silence, or a `Failure`."""
        count = len(values)
        if not count:
            return np.empty((0, self._width))
        if self._width > 1 or (numbers := _plain_numbers(values)) is None:
            return self._check_rows(*self._read(values))
        # Nearly always every answer is fine, and the least and the greatest show it; either is NaN if any is.
        least, greatest = numbers.item(numbers.argmin()), numbers.item(numbers.argmax())
        low, high = self._bounds
        if low <= least and greatest <= high and not self._quantiles and self._watch.accepts_unseen(count):
            self._tracker.answered(count)
            return self._rescale(numbers)[:, None]
        silent = [values[row] for row in np.flatnonzero(np.isnan(numbers)).tolist()].count(None)
        self._tracker.silent(silent)
        return self._check_rows(numbers[:, None], count - silent)

    def check_one(self, value: Any) -> list[float]:
        """The same for one answer, and quick for a plain number."""
        low, high = self._bounds
        plain = type(value) is float and self._width == 1 and low <= value <= high
        if plain and not self._range and not self._quantiles and self._watch.accepts_unseen(1):
            self._tracker.answered(1)
            return [value]
        return self.check([value])[0].tolist()

    def check_numbers(self, numbers: Floats) -> Floats:
        """The same for answers that are already an array of shape (answers, width). A row of NaN is silence."""
        silent = int(np.isnan(numbers).all(axis=1).sum())
        self._tracker.silent(silent)
        return self._check_rows(numbers, len(numbers) - silent)

    def _read(self, values: list[Any]) -> tuple[Floats, int]:
        """Return the values as numbers, and how many had the shape of an answer."""
        read = self._classes if self._task.classes else self._vector if self._width > 1 else self._scalar
        blank = [np.nan] * self._width
        rows = []
        silent = 0
        failures: Counter[Failure] = Counter()
        for value in values:
            row = blank
            if value is None or (isinstance(value, str) and not value):
                silent += 1
            elif isinstance(value, Failure):
                failures[value] += 1
            else:
                try:
                    row = read(value)
                except (ValueError, OverflowError) as error:
                    failures[Failure("invalid", str(error))] += 1
            rows.append(row)
        self._tracker.silent(silent)
        for failure, events in failures.items():
            self._tracker.failed(failure, events)
        return np.array(rows), len(values) - silent - failures.total()

    def _scalar(self, value: object) -> list[float]:
        if isinstance(value, str):
            value = _FLAGS.get(value.lower(), value)
        return [float(value) if self._takes_flags and isinstance(value, bool | np.bool_) else number_in(value)]

    def _vector(self, value: object) -> list[float]:
        if not isinstance(value, list | tuple) or len(value) != self._width:
            raise ValueError(f"its answer was not a list of {self._width} numbers")
        return [number_in(item) for item in value]

    def _classes(self, value: object) -> list[float]:
        if isinstance(value, dict):
            shares = {str(name): number_in(share) for name, share in value.items()}
        elif isinstance(value, list | tuple) and self._order:
            shares = dict(zip(self._order, self._vector(value), strict=True))
        else:
            raise ValueError("its answer was not {class: probability}; for lists, give their order as its `classes`")
        row = [shares.pop(name, 0.0) for name in self._task.classes]
        if shares:
            raise ValueError("its answer named a class that is not in `classes`")
        return row

    def _check_rows(self, numbers: Floats, readable: int) -> Floats:
        rows = np.flatnonzero((np.abs(numbers) <= LARGEST).all(axis=1))
        self._tracker.failed(_NOT_FINITE, readable - len(rows))
        kept = numbers[rows]
        if self._quantiles:
            kept = self._quantiles.rank(self._sign * kept[:, 0])[:, None]
            self._tracker.silent(int(np.isnan(kept).sum()))
        elif self._task.kind != "regression" and len(rows):
            kept = self._rescale(kept)
            kept = np.where((kept >= -ROUNDING) & (kept <= 1 + ROUNDING), kept.clip(0, 1), kept)
            self._withhold_out_of_range(kept)
        self._tracker.answered(len(kept) - int(np.count_nonzero(np.isnan(kept[:, 0]))))
        answers = np.full(numbers.shape, np.nan)
        answers[rows] = kept
        return answers

    def _rescale(self, scores: Floats) -> Floats:
        if not self._range:
            return scores
        zero, one = self._range
        return (scores - zero) / (one - zero) + 0.0  # adding zero turns -0.0 into 0.0

    def _withhold_out_of_range(self, answers: Floats) -> None:
        possible = ((answers >= 0) & (answers <= 1)).all(axis=1)
        if self._task.classes:
            possible &= np.abs(answers.sum(axis=1) - 1) <= SUM_TOLERANCE + 1e-9
        if possible.all() and self._watch.accepts_unseen(len(answers)):
            return
        believed = self._watch.believes(np.where(possible, 0.5, -1.0) if self._task.classes else answers[:, 0])
        answers[~believed] = np.nan
        self._tracker.failed(self._out_of_range, int((~believed).sum()))
        self._tracker.alert("range", f"sleeps, as mostly {self._out_of_range.detail}" if self._watch.asleep else None)


def _plain_numbers(values: list[Any]) -> Floats | None:
    """The quick way, if all are numbers or None. numpy alone would also take `"nan"` and `True`."""
    try:
        return np.fromiter(msgspec.convert(values, _PLAIN), np.float64, len(values))
    except (ValueError, OverflowError):
        return None


def number_in(value: object) -> float:
    """Read a number, which may be written as text. The `ValueError` does not quote the value."""
    if isinstance(value, str):
        if not _DECIMAL.fullmatch(value):
            raise ValueError("it answered with text that is not a number")
    elif not isinstance(value, _NUMBERS) or isinstance(value, bool):
        raise ValueError(f"it answered with a {type(value).__name__} where a number belongs")
    return float(value)
