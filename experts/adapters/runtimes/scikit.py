"""scikit-learn models: classifiers, regressors, anomaly detectors and pipelines that end in one."""

import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from reweigh.experts.adapters.fields import Event
from reweigh.experts.adapters.health import HealthTracker
from reweigh.experts.adapters.kinds.scikit import SklearnSettings
from reweigh.experts.adapters.model import LoadContext, Score
from reweigh.experts.adapters.runtimes.extras import require
from reweigh.experts.adapters.runtimes.features import NUMERIC, Features, numbers
from reweigh.experts.adapters.settings import ClassifierSettings
from reweigh.experts.errors import UsageError
from reweigh.experts.task import Task
from reweigh.experts.usercode import describe, make_importable


def load(settings: SklearnSettings, context: LoadContext) -> Score:
    path = context.model_file(settings.sklearn)
    require("sklearn", "sklearn")
    make_importable(context.folder)  # a pipeline may hold the user's own classes
    try:
        model = _read(path, settings)
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"cannot load {path}: {describe(error, text=True)}") from error
    if not hasattr(model, "__sklearn_tags__"):
        raise UsageError(f"{path} holds a {type(model).__name__}, not a scikit-learn model")
    return adapt(model, context.task, settings, context.tracker)


def adapt(model: Any, task: Task, settings: ClassifierSettings, tracker: HealthTracker) -> Score:
    try:
        require("sklearn.utils.validation", "sklearn").check_is_fitted(model)
    except AttributeError:
        raise UsageError("the model is not fitted; save it after calling fit") from None
    read = _reader(model, settings, tracker)
    answer = _answerer(model, task, settings)
    return lambda events: answer(read(events))


def _read(path: Path, settings: SklearnSettings) -> Any:
    if zipfile.is_zipfile(path):
        skops = require("skops.io", "sklearn")
        needed = skops.get_untrusted_types(file=path)
        if not set(needed) <= set(settings.trust_types):
            listed = orjson.dumps(needed).decode()
            raise UsageError(f"skops does not trust all of {path.name}; if you do, add trust_types = {listed}")
        return skops.load(path, trusted=list(settings.trust_types))
    if not settings.trust_pickle:
        raise UsageError(
            f"{path.name} is not a skops file, and loading a pickle runs whatever code it holds. "
            "Save the model with skops.io.dump, or add trust_pickle = true if you trust the file"
        )
    return require("joblib", "sklearn").load(path)


def _reader(model: Any, settings: ClassifierSettings, tracker: HealthTracker) -> Callable[[list[Event]], Any]:
    fitted_on = [str(name) for name in getattr(model, "feature_names_in_", ())]
    names = list(settings.features or fitted_on)
    if not names:
        raise UsageError("features is missing, and the model does not name its own; list its fields in its order")
    if len(names) != (expected := getattr(model, "n_features_in_", len(names))):
        raise UsageError(f"features has {len(names)} fields, but the model takes {expected}")
    if set(names) == set(fitted_on):
        names = fitted_on
    features = Features(names, tracker)
    if not fitted_on:
        return features.matrix
    pandas = require("pandas", "sklearn")
    textual: set[str] = set()

    def read_column(name: str, column: list[Any]) -> Any:
        if NUMERIC.issuperset(map(type, column)) and (name not in textual or column.count(None) < len(column)):
            return numbers(name, column)
        if str in map(type, column):
            textual.add(name)
        return pandas.Series([np.nan if value is None else value for value in column], dtype=object)

    def read_frame(events: list[Event]) -> Any:
        columns = features.columns(events)
        return pandas.DataFrame({own: read_column(n, columns[n]) for own, n in zip(fitted_on, names, strict=True)})

    return read_frame


def _answerer(model: Any, task: Task, settings: ClassifierSettings) -> Callable[[Any], list[Any]]:
    kind = model.__sklearn_tags__().estimator_type
    if task.kind == "multiclass":
        if not hasattr(model, "predict_proba"):
            raise UsageError("a multiclass task needs a model with predict_proba")
        classes = _class_names(model, task, settings)
        return lambda x: [dict(zip(classes, row, strict=True)) for row in model.predict_proba(x).tolist()]
    if kind == "regressor":
        return lambda x: np.reshape(model.predict(x), (len(x), task.width) if task.width > 1 else len(x)).tolist()
    if task.kind == "regression":
        raise UsageError("a regression task needs a regressor")
    if kind == "classifier" and hasattr(model, "predict_proba"):
        column = _positive_column(model, settings)
        return lambda x: model.predict_proba(x)[:, column].tolist()
    if kind == "classifier" and hasattr(model, "decision_function"):
        method, sign = model.decision_function, 1 if _positive_column(model, settings) else -1
    elif hasattr(model, "score_samples"):
        method, sign = model.score_samples, -1  # scikit-learn scores how normal a sample is
    else:
        raise UsageError("the model has none of predict_proba, decision_function and score_samples")
    if not settings.range and not settings.quantile:
        raise UsageError('its scores are not probabilities; add quantile = "high", or the range that they span')
    return lambda x: (sign * method(x)).tolist()


def _own_classes(model: Any) -> list[str]:
    own = np.asarray(model.classes_).tolist()
    return [str(int(name) if isinstance(name, bool | float) and name == int(name) else name) for name in own]


def _positive_column(model: Any, settings: ClassifierSettings) -> int:
    own = _own_classes(model)
    if len(own) != 2:
        raise UsageError(f"the model has {len(own)} classes, but the task is binary")
    if (settings.positive or "1") not in own:
        raise UsageError(f"the model's classes are {own}; say which one means 1 as `positive`")
    return own.index(settings.positive or "1")


def _class_names(model: Any, task: Task, settings: ClassifierSettings) -> list[str]:
    own = _own_classes(model)
    if set(own) <= set(task.classes):
        return own
    if settings.classes and len(settings.classes) == len(own):
        return list(settings.classes)
    raise UsageError(f"the model's classes are {own[:20]}, not the task's; give the task's in that order as `classes`")
