"""Models that MLflow stores.

MLflow's generic `predict` gives a classifier's hard labels. So a model of scikit-learn, LightGBM or XGBoost is read
from its own file, as if the config had named that file, and only other flavours are called through MLflow.
"""

import hashlib
import os
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from reweigh.experts.adapters.fields import Event
from reweigh.experts.adapters.kinds.mlflow import MlflowSettings
from reweigh.experts.adapters.model import LoadContext, Score, short_digest
from reweigh.experts.adapters.runtimes import boosters, fitted, scikit
from reweigh.experts.adapters.runtimes.extras import loading, require
from reweigh.experts.adapters.runtimes.features import Features
from reweigh.experts.adapters.runtimes.tensors import TensorReader
from reweigh.experts.errors import UsageError
from reweigh.experts.usercode import make_importable

_ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",  # by default a server that is down holds up the start for minutes
}
_REGISTERED = re.compile(r"models:/(?P<name>[^/@]+)(@(?P<alias>[^/]+)|/(?P<version>\d+))")


def load(settings: MlflowSettings, context: LoadContext) -> Score:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    mlflow = require("mlflow", "mlflow")
    download = TemporaryDirectory(prefix="reweigh-mlflow-")
    with loading(settings.mlflow):
        uri = _pin_version(mlflow, settings.mlflow)
        folder = context.folder / uri
        if ":/" in uri:
            folder = Path(mlflow.artifacts.download_artifacts(uri, dst_path=download.name))
        if not (folder / "MLmodel").is_file():
            raise UsageError(f"{settings.mlflow} is not an MLflow model: it has no file MLmodel")
        description = mlflow.models.Model.load(str(folder))
    schema = description.get_input_schema()
    named = schema.input_names() if schema and schema.has_input_names() else None
    if settings.trust_pickle and (folder / "code").is_dir():
        make_importable(folder / "code")
    if (model := _read_own_file(folder, description.flavors, settings, context)) is not None:
        score = fitted.scorer(model, settings.model_copy(update={"features": settings.features or named}), context)
    else:
        score = _generic(folder, schema if named else None, settings, context)
    if _REGISTERED.fullmatch(uri):
        context.fingerprint = f"{uri} {context.fingerprint}"
    # The function keeps the download alive, as a generic model may open its files at any time.
    return lambda events, _files=download: score(events)  # type: ignore[misc]


def _pin_version(mlflow: Any, uri: str) -> str:
    """Turn an alias into the version that it names now, so that what is loaded is what is recorded."""
    if uri.startswith(("models:", "runs:")) and not (mlflow.is_tracking_uri_set() or os.getenv("MLFLOW_REGISTRY_URI")):
        raise UsageError("MLFLOW_TRACKING_URI is not set; set it to MLflow's address, or to sqlite:///PATH")
    if (parts := _REGISTERED.fullmatch(uri)) and parts["alias"]:
        version = mlflow.MlflowClient().get_model_version_by_alias(parts["name"], parts["alias"]).version
        return f"models:/{parts['name']}/{version}"
    return uri


def _read_own_file(folder: Path, flavors: dict[str, Any], settings: MlflowSettings, context: LoadContext) -> Any:
    for flavor, key in {"sklearn": "pickled_model", "lightgbm": "data", "xgboost": "data"}.items():
        if flavor in flavors:
            path = context.model_file(folder / flavors[flavor][key])
            if flavor == "xgboost":
                return boosters.read_xgboost(path)
            return boosters.read_lightgbm(path) if path.suffix == ".lgb" else scikit.read_file(path, settings)
    return None


def _generic(folder: Path, schema: Any, settings: MlflowSettings, context: LoadContext) -> Score:
    if not settings.trust_pickle:
        raise UsageError(
            "loading this flavour of model runs the code that it holds; if you trust it, add trust_pickle = true"
        )
    names = schema.input_names() if schema else settings.features
    if not names:
        raise UsageError(fitted.NO_FEATURES)
    fields = settings.features if settings.features and set(settings.features) != set(names) else names
    if len(fields) != len(names):
        raise UsageError(f"features has {len(fields)} fields, but the model takes {len(names)}")
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        if path.is_file() and path.suffix != ".pyc":
            digest.update(path.read_bytes())
    context.fingerprint = short_digest(digest)
    with loading(settings.mlflow):
        model = require("mlflow.pyfunc", "mlflow").load_model(str(folder))
    pandas, features = require("pandas", "mlflow"), Features(fields, context.tracker)
    reader = TensorReader(context, settings, "make its predict return probabilities")
    # JSON writes 3.0 as 3, and MLflow refuses integers where the signature has floats.
    floats = (
        {name: kind for name, kind in zip(names, schema.numpy_types(), strict=True) if kind.kind == "f"}
        if schema
        else {}
    )

    def score(events: list[Event]) -> list[Any]:
        columns = features.columns(events)
        frame = pandas.DataFrame({name: columns[field] for name, field in zip(names, fields, strict=True)})
        return reader.answers(np.asarray(model.predict(frame.astype(floats))), len(events))

    return score
