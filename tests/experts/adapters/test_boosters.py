"""LightGBM and XGBoost, by every way in: their own files, scikit-learn files and MLflow."""

import hashlib
import os

import joblib
import lightgbm
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.calibration import CalibratedClassifierCV
from sklearn.linear_model import LogisticRegression

from reweigh.experts.errors import UsageError
from reweigh.experts.task import Task

random = np.random.default_rng(1)
FRAME = pd.DataFrame(
    {
        "card age": random.normal(size=400),
        "country": pd.Categorical(random.choice(["FR", "DE", "US"], 400), ["US", "FR", "DE"]),
        "mcc": pd.Categorical(random.choice([5411, 7995], 400)),
    }
)
RISK = FRAME["card age"] + 2 * (FRAME.country == "FR") - 2 * (FRAME.mcc == 7995)
Y = (RISK + random.normal(size=400) > 0).astype(int)
EVENTS = [*FRAME.to_dict("records"), {"card age": "0.5", "country": "XX", "mcc": 7995.0}]
ASKED = pd.concat([FRAME, pd.DataFrame({"card age": [0.5], "country": [None], "mcc": [7995]}).astype(FRAME.dtypes)])
LIGHT = {"n_estimators": 5, "verbose": -1, "n_jobs": 1}
EXTREME = {"n_estimators": 5, "enable_categorical": True, "n_jobs": 1}
BINARY = Task("binary")


def near(expected):
    return pytest.approx(np.asarray(expected), abs=1e-6)


def from_own_file(bench, model, task=BINARY, events=EVENTS, name="model.ubj", **keys):
    kind = type(model).__module__.partition(".")[0]
    getattr(model, "booster_", model).save_model(bench.folder / name)
    return bench.ask(bench.panel(task, m={kind: name, "timeout": "30s"} | keys), events)["m"]


def from_pickle(bench, model, **keys):
    joblib.dump(model, bench.folder / "model.joblib")
    return bench.ask(bench.panel(m={"sklearn": "model.joblib", "trust_pickle": True, "timeout": "30s"} | keys), EVENTS)[
        "m"
    ]


@pytest.mark.parametrize("model", [lightgbm.LGBMClassifier(**LIGHT), xgboost.XGBClassifier(**EXTREME)], ids=type)
def test_categories_and_names_with_spaces(bench, model):
    expected = near(model.fit(FRAME, Y).predict_proba(ASKED)[:, 1])
    assert from_own_file(bench, model) == expected
    assert from_own_file(bench, model, name="model.json", features=["mcc", "card age", "country"]) == expected
    assert from_pickle(bench, model) == expected
    calibrated = CalibratedClassifierCV(model, cv=2).fit(FRAME, Y)
    assert from_pickle(bench, calibrated) == near(calibrated.predict_proba(ASKED)[:, 1])


@pytest.mark.parametrize(
    "model", [lightgbm.LGBMClassifier(**LIGHT), xgboost.XGBClassifier(**EXTREME, objective="multi:softmax")], ids=type
)
def test_three_classes(bench, model):
    model.fit(FRAME, Y + (RISK > 1))
    task = Task("multiclass", ("H", "D", "A"))
    assert from_own_file(bench, model, task, classes=["A", "D", "H"]) == near(model.predict_proba(ASKED)[:, ::-1])
    with pytest.raises(UsageError, match="3 classes, but the task is binary"):
        from_own_file(bench, model)


@pytest.mark.parametrize("model", [lightgbm.LGBMRegressor(**LIGHT), xgboost.XGBRegressor(**EXTREME)], ids=type)
def test_a_regressor_fitted_on_a_matrix_needs_its_features(bench, model):
    model.fit(FRAME[["card age"]].to_numpy(), RISK)
    with pytest.raises(UsageError, match="features is missing"):
        from_own_file(bench, model, Task("regression"))
    shown = from_own_file(bench, model, Task("regression"), features=["card age"])
    assert shown == near(model.predict(ASKED[["card age"]].to_numpy()))


def test_ordered_categories_must_be_named_for_lightgbm(bench):
    ordered, asked = (frame.assign(mcc=frame.mcc.cat.as_ordered()) for frame in (FRAME, ASKED))
    model = lightgbm.LGBMClassifier(**LIGHT).fit(ordered, Y)
    with pytest.raises(UsageError, match="list them as `categorical`"):
        from_own_file(bench, model)
    assert from_own_file(bench, model, categorical=["mcc", "country"]) == near(model.predict_proba(asked)[:, 1])


def test_xgboost_stops_early_and_gives_margins_as_it_was_told_to(bench):
    model = xgboost.XGBClassifier(**EXTREME | {"n_estimators": 50, "early_stopping_rounds": 3})
    model.fit(FRAME[:300], Y[:300], eval_set=[(FRAME[300:], Y[300:])], verbose=False)
    assert model.best_iteration < 49
    assert from_own_file(bench, model) == near(model.predict_proba(ASKED)[:, 1])
    with pytest.raises(UsageError, match="not probabilities"):
        from_own_file(bench, xgboost.XGBClassifier(**EXTREME, objective="binary:logitraw").fit(FRAME, Y))


@pytest.mark.parametrize("model", [lightgbm.LGBMClassifier(**LIGHT), xgboost.XGBClassifier(**EXTREME)], ids=type)
@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_file_that_is_cut_short_is_refused(bench, model, kept):
    from_own_file(bench, model.fit(FRAME, Y), events=[], name="model.json")
    data = (bench.folder / "model.json").read_bytes()
    (bench.folder / "model.json").write_bytes(data[: int(kept * len(data))])
    with pytest.raises(UsageError, match=r"experts\.m: .*model\.json"):
        bench.panel(m={type(model).__module__.partition(".")[0]: "model.json"})


def test_a_lightgbm_file_that_has_been_through_an_editor_loads(bench):
    model = lightgbm.LGBMClassifier(**LIGHT).fit(FRAME, Y)
    text = model.booster_.model_to_string().replace("\nTree=", "\n\nTree=")
    (bench.folder / "m.txt").write_text(text, newline="\r\n")
    panel = bench.panel(m={"lightgbm": "m.txt", "timeout": "30s"})
    assert bench.ask(panel, EVENTS)["m"] == near(model.predict_proba(ASKED)[:, 1])


def test_versions_name_the_file_and_what_the_user_calls_it(bench):
    from_own_file(bench, lightgbm.LGBMClassifier(**LIGHT).fit(FRAME, Y), events=[], name="m.txt")
    digest = "sha256:" + hashlib.sha256((bench.folder / "m.txt").read_bytes()).hexdigest()[:12]
    file = {"lightgbm": "m.txt"}
    panel = bench.panel(a=file, b=file | {"version": "v2"}, c={"field": "c", "version": "v3"}, d={"field": "d"})
    assert panel.versions == {"a": digest, "b": f"v2 {digest}", "c": "v3"}


def test_mlflow_models_answer_with_probabilities_and_name_their_version(bench, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true"})
    import mlflow

    with pytest.raises(UsageError, match="MLFLOW_TRACKING_URI is not set"):
        bench.panel(m={"mlflow": "models:/fraud@champion"})
    os.environ["MLFLOW_TRACKING_URI"] = f"sqlite:///{bench.folder / 'mlflow.db'}"
    monkeypatch.chdir(bench.folder)

    class Generic(mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input: pd.DataFrame, params=None):
            return 1 / (1 + np.exp(-model_input["card age"]))

    ages = FRAME[["card age"]]
    linear = LogisticRegression().fit(ages.to_numpy(), Y)
    light, extreme = lightgbm.LGBMClassifier(**LIGHT).fit(FRAME, Y), xgboost.XGBClassifier(**EXTREME).fit(FRAME, Y)
    signed = {"pip_requirements": [], "signature": mlflow.models.infer_signature(ages)}
    mlflow.sklearn.save_model(linear, "linear", **signed)
    mlflow.lightgbm.save_model(light.booster_, "light", pip_requirements=[])
    mlflow.xgboost.save_model(extreme, "extreme", pip_requirements=[])
    mlflow.pyfunc.save_model("generic", python_model=Generic(), **signed)
    client = mlflow.MlflowClient()
    client.create_registered_model("fraud")
    for folder in ("light", "linear", "extreme"):
        client.create_model_version("fraud", (bench.folder / folder).as_uri())
    client.set_registered_model_alias("fraud", "champion", "2")

    with pytest.raises(UsageError, match="trust_pickle = true"):
        bench.panel(m={"mlflow": "generic"})
    with pytest.raises(UsageError, match=r"cannot load models:/fraud@champ: .*alias"):
        bench.panel(m={"mlflow": "models:/fraud@champ"})
    uris = {"linear": "models:/fraud@champion", "light": "models:/fraud/1", "extreme": "extreme", "generic": "generic"}
    panel = bench.panel(**{name: {"mlflow": uri, "trust_pickle": True, "timeout": "30s"} for name, uri in uris.items()})
    assert bench.ask(panel, EVENTS) == {
        "linear": near(linear.predict_proba(ASKED[["card age"]].to_numpy())[:, 1]),
        "light": near(light.predict_proba(ASKED)[:, 1]),
        "extreme": near(extreme.predict_proba(ASKED)[:, 1]),
        "generic": near(1 / (1 + np.exp(-ASKED["card age"]))),
    }
    assert panel.versions["linear"].startswith("models:/fraud/2 sha256:")
    assert len(set(panel.versions.values())) == 4
