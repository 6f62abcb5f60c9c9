"""Between the Python values that a library's user has in hand and the learner's vectors."""

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from reweigh.experts.adapters.answers import LARGEST, Checker
from reweigh.experts.adapters.fields import getter
from reweigh.experts.adapters.health import Failure, HealthTracker
from reweigh.experts.adapters.settings import ExpertSettings
from reweigh.experts.errors import UsageError
from reweigh.experts.learning.steps import Floats
from reweigh.experts.task import Task


class LocalExpert:
    """An object with `predict(x)`, a function of x, or the name of a field of x, behind the service's checks."""

    def __init__(self, name: str, model: Any, task: Task) -> None:
        self._task = task
        self._predict = _predictor(name, model, task)
        self._checker = Checker(task, ExpertSettings(classes=task.classes or None), HealthTracker(name))

    def ask(self, x: Any) -> tuple[Floats, Exception | None]:
        """Return the answer, NaN if there is none, and what the model raised."""
        try:
            answer = _unbatched(self._predict(x))
        except Exception as error:
            return self._checker.check([Failure.of(error)])[0], error
        if isinstance(answer, dict):
            answer = {text_of(name): share for name, share in answer.items()}
        elif isinstance(answer, str | int) and text_of(answer) in self._task.classes:
            answer = {text_of(answer): 1.0}
        return self._checker.check([answer])[0], None


def _predictor(name: str, model: Any, task: Task) -> Callable[[Any], Any]:
    if isinstance(model, str):
        return lambda x: field_of(x, model)
    if isinstance(model, type) or not callable(predict := getattr(model, "predict", model)):
        raise UsageError(f"expert {name!r} must be an object with predict(x), a function, or the name of a field")
    if not hasattr(model, "__sklearn_tags__"):
        return predict
    if task.kind == "regression" or not hasattr(model, "predict_proba"):
        return lambda x: predict(_one_row(x))

    def probabilities(x: Any) -> Any:
        [row] = model.predict_proba(_one_row(x)).tolist()
        shares = dict(zip(map(text_of, model.classes_), row, strict=True))
        if task.kind == "binary" and not shares.keys() <= {"0", "1"}:
            raise ValueError(f"its classes are {list(shares)}, not 0 and 1")
        return shares if task.classes else shares.get("1", 0.0)

    return probabilities


def _one_row(x: Any) -> Any:
    """scikit-learn takes a table, even of one event."""
    if hasattr(x, "to_frame"):
        return x.to_frame().T.infer_objects()
    return x if np.ndim(x) > 1 else [x]


def _unbatched(value: Any) -> Any:
    """An array, a tensor or a batch of one as plain values."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return _unbatched(value[0]) if isinstance(value, list | tuple) and len(value) == 1 else value


def text_of(value: Any) -> str:
    """Ids, segments and classes are text, so that `7`, `7.0` and `"7"` are one."""
    value = value.item() if isinstance(value, np.generic) else value
    return str(int(value) if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()) else value)


def field_of(x: Any, path: str) -> Any:
    if not hasattr(x, "get"):
        raise UsageError(f"to read the field {path!r}, x must be a dict or a pandas row, not a {type(x).__name__}")
    return getter(path)(x)


def context_of(x: Any, fields: Sequence[str]) -> Floats:
    values = [_unbatched(field_of(x, field)) for field in fields]
    return np.array([value if is_number(value) else np.nan for value in values], dtype=np.float64)


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and abs(value) <= LARGEST  # type: ignore[operator]


def label_of(label: Any, task: Task) -> list[float]:
    label = _unbatched(label)
    if task.classes:
        if text_of(label) not in task.classes:
            raise UsageError(f"label {label!r} is not one of the classes {list(task.classes[:20])}")
        return [float(name == text_of(label)) for name in task.classes]
    numbers = list(label) if isinstance(label, list | tuple) else [label]
    if task.kind == "binary" and numbers not in ([0], [1]):
        raise UsageError(f"label {label!r} is not binary; give 0, 1, False or True, or None to withdraw a label")
    if len(numbers) != task.width or not all(map(is_number, numbers)):
        wanted = f"a list of {task.width} finite numbers" if task.width > 1 else "a finite number"
        raise UsageError(f"label {label!r} is not {wanted}; give one, or None to withdraw a label")
    return [float(number) for number in numbers]


def value_of(vector: Sequence[float] | None, classes: Sequence[Any]) -> Any:
    """A prediction or an answer as users read it: a number, a list, {class: probability}, or None."""
    if vector is None or math.isnan(vector[0]):
        return None
    return dict(zip(classes, vector, strict=True)) if classes else list(vector) if len(vector) > 1 else vector[0]
