"""scikit-learn's models and those with its interface: classifiers, regressors, detectors, pipelines, and PyOD's."""

import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import orjson

from reweigh.experts.adapters.runtimes.boosters import describe_booster, library_of
from reweigh.experts.adapters.runtimes.classes import text_of
from reweigh.experts.adapters.runtimes.estimator import Estimator
from reweigh.experts.adapters.runtimes.extras import loading, require
from reweigh.experts.adapters.settings import EstimatorSettings, PickleSettings
from reweigh.experts.errors import UsageError


class NotFitted(UsageError):
    def __init__(self) -> None:
        super().__init__("the model is not fitted; call fit first")


def is_estimator(model: Any) -> bool:
    return hasattr(model, "__sklearn_tags__") and hasattr(model, "fit")


def read_file(path: Path, settings: PickleSettings) -> Any:
    require("sklearn", "sklearn")
    with loading(path):
        model = _read_skops(path, settings) if zipfile.is_zipfile(path) else _read_pickle(path, settings)
    if not is_estimator(model) and not library_of(model):
        raise UsageError(f"{path} holds a {type(model).__name__}, not a scikit-learn model")
    return model


def describe_estimator(model: Any, settings: EstimatorSettings) -> Estimator:
    try:
        require("sklearn.utils.validation", "sklearn").check_is_fitted(model)
    except AttributeError:
        raise NotFitted from None
    names = [str(name) for name in getattr(model, "feature_names_in_", ())]
    booster = _booster_in(model)
    described = partial(
        Estimator,
        names=names,
        feature_count=getattr(model, "n_features_in_", None),
        categories={} if booster is None else describe_booster(booster, settings.categorical).categories,
        takes_frame=bool(names),
    )
    final = model.steps[-1][1] if hasattr(model, "steps") else model
    if any(parent.__module__.startswith("pyod.") for parent in type(final).__mro__):
        if settings.range or settings.quantile:
            return described("scores", model.decision_function)  # PyOD scores how anomalous a sample is
        return described("probabilities", model.predict_proba, ["0", "1"])
    if hasattr(model, "classes_"):
        classes = list(map(text_of, model.classes_))
        if hasattr(model, "predict_proba"):
            return described("probabilities", model.predict_proba, classes)
        if hasattr(model, "decision_function"):
            return described("scores", model.decision_function, classes)
    elif model.__sklearn_tags__().estimator_type == "regressor":
        return described("values", model.predict)
    elif hasattr(model, "score_samples"):
        return described("scores", lambda x: -model.score_samples(x))  # scikit-learn scores how normal a sample is
    elif hasattr(model, "predict") and model.__sklearn_tags__().estimator_type is None:
        return described("values", model.predict)
    raise UsageError("the model has none of predict_proba, decision_function and score_samples")


def _booster_in(model: Any) -> Any:
    """The LightGBM or XGBoost model that is handed the features unchanged, if there is one."""
    if hasattr(model, "steps"):
        return _booster_in(model.steps[0][1])
    if hasattr(model, "calibrated_classifiers_"):
        return _booster_in(model.calibrated_classifiers_[0].estimator)
    for wrapped in ("best_estimator_", "estimator_"):
        if hasattr(model, wrapped):
            return _booster_in(getattr(model, wrapped))
    try:
        return model.get_booster() if hasattr(model, "get_booster") else model.booster_
    except AttributeError:  # also raised by one that is not fitted, such as an ensemble's template
        return None


def _read_skops(path: Path, settings: PickleSettings) -> Any:
    skops = require("skops.io", "sklearn")
    needed = skops.get_untrusted_types(file=path)
    if not set(needed) <= set(settings.trust_types):
        listed = orjson.dumps(needed).decode()
        raise UsageError(f"skops does not trust all of {path.name}; if you do, add trust_types = {listed}")
    return skops.load(path, trusted=list(settings.trust_types))


def _read_pickle(path: Path, settings: PickleSettings) -> Any:
    if not settings.trust_pickle:
        raise UsageError(
            f"{path.name} is not a skops file, and loading a pickle runs whatever code it holds. "
            "Save the model with skops.io.dump, or add trust_pickle = true if you trust the file"
        )
    return require("joblib", "sklearn").load(path)
