"""Asks a fitted model of scikit-learn, PyOD, LightGBM or XGBoost, alike in the service and in the library."""

from collections.abc import Callable
from typing import Any

import numpy as np

from reweigh.experts.adapters.fields import Event
from reweigh.experts.adapters.model import LoadContext, Score
from reweigh.experts.adapters.runtimes.boosters import describe_booster, library_of
from reweigh.experts.adapters.runtimes.classes import class_names, positive_column, text_of
from reweigh.experts.adapters.runtimes.estimator import Estimator
from reweigh.experts.adapters.runtimes.extras import require
from reweigh.experts.adapters.runtimes.features import NUMERIC, Features, numbers
from reweigh.experts.adapters.runtimes.scikit import describe_estimator, is_estimator
from reweigh.experts.adapters.settings import EstimatorSettings
from reweigh.experts.errors import UsageError
from reweigh.experts.task import Task

NO_FEATURES = "features is missing, and the model does not name its own; list its fields in its order"
NO_SCALE = 'its scores are not probabilities; add quantile = "high", or the range that they span'


def is_fitted_model(model: Any) -> bool:
    return is_estimator(model) or library_of(model) in ("lightgbm", "xgboost")


def scorer(model: Any, settings: EstimatorSettings, context: LoadContext) -> Score:
    fitted = FittedModel(model, settings, context)
    if not fitted.fields:
        raise UsageError(NO_FEATURES)
    return lambda events: fitted.answer(fitted.table(events))


class FittedModel:
    def __init__(self, model: Any, settings: EstimatorSettings, context: LoadContext) -> None:
        self.estimator = estimator = (
            describe_estimator(model, settings)
            if is_estimator(model)
            else describe_booster(model, settings.categorical)
        )
        self.fields = _fields(estimator, settings)
        """The field of an event for each of the model's features; none if neither it nor the settings name them."""
        self.answer = _answerer(estimator, context.task, settings)
        """From a table of features to a raw answer for each row."""
        self._features = Features(self.fields, context.tracker)
        self._codes = {
            position: {text_of(category): code for code, category in enumerate(categories)}
            for position, categories in estimator.categories.items()
        }
        self._pandas: Any = require("pandas", "sklearn") if estimator.takes_frame else None
        self._textual: set[str] = set()

    def table(self, events: list[Event]) -> Any:
        """The events' features, in the form that the model takes."""
        found = self._features.columns(events)
        columns = [self._column(position, name, found[name]) for position, name in enumerate(self.fields)]
        if self._pandas:
            return self._pandas.DataFrame(dict(zip(self.estimator.names, columns, strict=True)))
        return np.column_stack(columns)

    def _column(self, position: int, name: str, values: list[Any]) -> Any:
        if codes := self._codes.get(position):
            # A category that the model has not seen counts as missing, as LightGBM has it.
            coded = np.array([-1 if value is None else codes.get(text_of(value), -1) for value in values])
            if self._pandas:
                return self._pandas.Categorical.from_codes(coded, self.estimator.categories[position])
            return np.where(coded < 0, np.nan, coded)
        if not self._pandas or self._codes:
            return numbers(name, values)
        if NUMERIC.issuperset(map(type, values)) and (name not in self._textual or values.count(None) < len(values)):
            return numbers(name, values)
        if str in map(type, values):
            self._textual.add(name)
        return self._pandas.Series([np.nan if value is None else value for value in values], dtype=object)


def _fields(estimator: Estimator, settings: EstimatorSettings) -> list[str]:
    fields = list(settings.features or estimator.names)
    if fields and len(fields) != (estimator.feature_count or len(fields)):
        raise UsageError(f"features has {len(fields)} fields, but the model takes {estimator.feature_count}")
    # The model's own names, listed in another order, keep the model's order. LightGBM writes spaces as underscores.
    for spelling in ({name: name for name in fields}, {name.replace(" ", "_"): name for name in fields}):
        if spelling.keys() == set(estimator.names):
            return [spelling[name] for name in estimator.names]
    return fields


def _answerer(estimator: Estimator, task: Task, settings: EstimatorSettings) -> Callable[[Any], list[Any]]:
    predict = estimator.predict
    if task.kind == "multiclass":
        if estimator.gives != "probabilities":
            raise UsageError("a multiclass task needs a model with predict_proba")
        classes = class_names(estimator.classes, task, settings.classes)
        return lambda x: [dict(zip(classes, row, strict=True)) for row in predict(x).tolist()]
    if estimator.gives == "values":
        return lambda x: np.reshape(predict(x), (-1, task.width) if task.width > 1 else -1).tolist()
    if task.kind == "regression":
        raise UsageError("a regression task needs a regressor")
    column = positive_column(estimator.classes, settings.positive) if estimator.classes else 1
    if estimator.gives == "probabilities":
        return lambda x: predict(x)[:, column].tolist()
    if not settings.range and not settings.quantile:
        raise UsageError(NO_SCALE)
    return lambda x: (predict(x) if column else -predict(x)).tolist()
