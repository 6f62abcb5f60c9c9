import re
import sys
import tomllib

import joblib
import lightgbm
import numpy as np
import onnxmltools
import pandas as pd
import pytest
import skl2onnx
import skops.io
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn.compose import make_column_transformer
from sklearn.ensemble import IsolationForest
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.svm import LinearSVC

from reweigh.experts.errors import UsageError
from reweigh.experts.task import Task

X = np.random.default_rng(1).normal(size=(300, 2)).astype(np.float32).astype(float)
Y = (X[:, 0] + np.random.default_rng(2).normal(size=300) > 0).astype(int)
RESULTS = np.array(["A", "D", "H"])[Y + (X[:, 1] > 0)]
FRAME = pd.DataFrame({"a": X[:, 0], "country": np.where(X[:, 1] > 0, "FR", "DE")})
EVENTS = [{"b": b, "a": a, "country": "FR" if b > 0 else "DE"} for a, b in X.tolist()]
MATCH = Task("multiclass", ("H", "D", "A"))
BINARY = Task("binary")


def pipeline():
    columns = make_column_transformer((StandardScaler(), ["a"]), (OneHotEncoder(handle_unknown="ignore"), ["country"]))
    return make_pipeline(columns, LogisticRegression()).fit(FRAME, Y)


def from_skops(bench, model, task=BINARY, events=EVENTS, **keys):
    path = bench.folder / "model.skops"
    skops.io.dump(model, path)
    keys = {"sklearn": path.name, "features": ["a", "b"], "trust_types": skops.io.get_untrusted_types(file=path)} | keys
    return bench.ask(bench.panel(task, m=keys), events)["m"]


def from_onnx(bench, model, task=BINARY, events=EVENTS, **keys):
    (bench.folder / "model.onnx").write_bytes(model.SerializeToString())
    return bench.ask(bench.panel(task, m={"onnx": "model.onnx", "features": ["a", "b"]} | keys), events)["m"]


def converted(model, **options):
    return skl2onnx.to_onnx(model, X[:1].astype(np.float32), options=options or None)


def near(expected):
    return pytest.approx(np.asarray(expected), abs=1e-5)


def test_a_classifier_answers_all_but_the_events_that_it_cannot(bench):
    model = LogisticRegression().fit(X, Y)
    shown = from_skops(bench, model, events=[*EVENTS[:150], {"a": 1}, {"a": "one", "b": 1}, {}, *EVENTS[150:]])
    assert shown[150:153] == [None] * 3
    assert shown[:150] + shown[153:] == near(model.predict_proba(X)[:, 1])


def test_a_pipeline_fitted_on_a_data_frame_names_its_own_features(bench):
    model = pipeline()
    shown = from_skops(bench, model, events=[*EVENTS, {"a": 0.5}], features=None, batch=100)
    frame = pd.concat([FRAME, pd.DataFrame({"a": [0.5], "country": ["unknown"]})])
    assert shown == near(model.predict_proba(frame)[:, 1])
    assert from_skops(bench, model, events=[EVENTS[0], {"a": 0.5}], features=["country", "a"]) == near(shown[::300])


def test_an_estimator_may_be_named_in_python(bench):
    joblib.dump(model := pipeline(), bench.folder / "m.joblib")
    bench.write("import joblib, pathlib\nmodel = joblib.load(pathlib.Path(__file__).with_name('m.joblib'))")
    assert bench.ask(bench.panel(m={"python": "models.py:model"}), EVENTS)["m"] == near(
        model.predict_proba(FRAME)[:, 1]
    )


def test_classes_are_matched_by_name(bench):
    model = LogisticRegression().fit(X, RESULTS)
    expected = near(model.predict_proba(X)[:, ::-1])
    assert from_skops(bench, model, MATCH) == expected
    assert from_onnx(bench, converted(model), MATCH) == expected


def test_numbered_classes_need_their_order_stated(bench):
    model = LogisticRegression().fit(X, np.unique(RESULTS, return_inverse=True)[1])
    for load, file in [(from_skops, model), (from_onnx, converted(model)), (from_onnx, converted(model, zipmap=False))]:
        with pytest.raises(UsageError, match="classes"):
            load(bench, file, MATCH)
        assert load(bench, file, MATCH, classes=["A", "D", "H"]) == near(model.predict_proba(X)[:, ::-1])


def test_the_positive_class_is_never_guessed(bench):
    model = LogisticRegression().fit(X, np.where(Y, "fraud", "legit"))
    with pytest.raises(UsageError, match="say which one means 1"):
        from_skops(bench, model)
    with pytest.raises(UsageError, match="say which one means 1"):
        from_onnx(bench, converted(model))
    assert from_skops(bench, model, positive="fraud") == near(model.predict_proba(X)[:, 0])
    assert from_onnx(bench, converted(model), positive="fraud") == near(model.predict_proba(X)[:, 0])
    with pytest.raises(UsageError, match="does not name its classes"):
        from_onnx(bench, converted(model, zipmap=False))
    assert from_onnx(bench, converted(model, zipmap=False), range=(1, 0)) == near(model.predict_proba(X)[:, 0])


def test_classes_1_and_2_could_be_either_way_round_and_three_are_not_binary(bench):
    model, three = LogisticRegression().fit(X, Y + 1), LogisticRegression().fit(X, Y + (X[:, 1] > 0))
    for load, file in [(from_skops, model), (from_onnx, converted(model))]:
        with pytest.raises(UsageError, match="say which one means 1"):
            load(bench, file)
        assert load(bench, file, positive="2") == near(model.predict_proba(X)[:, 1])
    with pytest.raises(UsageError, match="3 classes, but the task is binary"):
        from_onnx(bench, converted(three))
    assert set(from_onnx(bench, converted(three, zipmap=False))) == {None}
    assert from_skops(bench, LogisticRegression().fit(X, 2 * Y - 1)) == near(model.predict_proba(X)[:, 1])


@pytest.mark.parametrize("target", [X[:, 0] * 3, X * 3], ids=["number", "vector"])
def test_regressors(bench, target):
    model, task = LinearRegression().fit(X, target), Task("regression", outputs=target[0].size)
    assert from_skops(bench, model, task) == near(target)
    assert from_onnx(bench, converted(model), task) == near(target)


def test_an_anomaly_detector_scores_outliers_high(bench):
    model = IsolationForest(n_estimators=10, random_state=1).fit(X)
    events = [*EVENTS, {"a": 0, "b": 0}, {"a": 9, "b": 9}]
    with pytest.raises(UsageError, match="not probabilities; add quantile"):
        from_skops(bench, model)
    assert from_skops(bench, model, range=(0, 1)) == near(-model.score_samples(X))
    usual, outlier = from_skops(bench, model, events=events, quantile="high")[-2:]
    assert usual < 0.5 < 0.98 < outlier


def test_a_margin_is_rescaled(bench):
    model = LinearSVC().fit(X, Y)
    assert from_skops(bench, model, range=(-5, 5)) == near(model.decision_function(X) / 10 + 0.5)


@pytest.mark.parametrize("zipmap", [True, False])
def test_lightgbm_through_onnx_with_missing_values(bench, zipmap):
    model = lightgbm.train({"objective": "binary", "verbose": -1, "num_threads": 1}, lightgbm.Dataset(X, Y), 20)
    file = onnxmltools.convert_lightgbm(model, initial_types=[("x", FloatTensorType([None, 2]))], zipmap=zipmap)
    *shown, bare = from_onnx(bench, file, events=[*EVENTS, {"a": 1.0}, {}])
    assert shown == near(model.predict(np.vstack([X, [1.0, np.nan]])))
    assert bare is None
    from_onnx(bench, file, features=["a", "bb"])
    assert "no event with the field 'bb'" in bench.panels[-1].health()["m"].alert


def test_an_onnx_pipeline_with_an_input_for_each_field(bench):
    model = pipeline()
    file = skl2onnx.to_onnx(model, FRAME[:1].astype({"a": np.float32, "country": object}))
    assert from_onnx(bench, file, features=None) == near(model.predict_proba(FRAME)[:, 1])


def test_a_pickle_is_not_opened_unless_trusted(bench):
    class Touches:
        def __reduce__(self):
            return (bench.folder / "ran").touch, ()

    joblib.dump(Touches(), bench.folder / "disguised.skops")
    with pytest.raises(UsageError, match="trust_pickle = true"):
        bench.panel(m={"sklearn": "disguised.skops"})
    assert not (bench.folder / "ran").exists()
    joblib.dump(model := pipeline(), bench.folder / "m.joblib")
    panel = bench.panel(m={"sklearn": "m.joblib", "trust_pickle": True})
    assert bench.ask(panel, EVENTS)["m"] == near(model.predict_proba(FRAME)[:, 1])


def test_the_error_on_untrusted_types_gives_the_line_to_add(bench):
    model = lightgbm.LGBMClassifier(n_estimators=3, verbose=-1, n_jobs=1).fit(X, Y)
    with pytest.raises(UsageError, match="does not trust") as raised:
        from_skops(bench, model, trust_types=[])
    line = tomllib.loads(re.search(r"trust_types = .*", str(raised.value))[0])
    assert from_skops(bench, model, **line) == near(model.booster_.predict(X))


@pytest.mark.parametrize(
    ("model", "keys", "message"),
    [
        (LogisticRegression(), {}, "not fitted"),
        ({"a": 1}, {}, "holds a dict"),
        (LogisticRegression().fit(X, Y), {"features": None}, "features is missing"),
        (LogisticRegression().fit(X, Y), {"features": ["a"]}, "has 1 fields, but the model takes 2"),
        (LogisticRegression().fit(X, Y), {"sklearn": "other.skops"}, "there is no file"),
        (LogisticRegression().fit(X, Y), {"task": Task("regression")}, "needs a regressor"),
        (LogisticRegression().fit(X, RESULTS), {}, "3 classes, but the task is binary"),
    ],
)
def test_a_model_that_cannot_work_is_refused_at_the_start(bench, model, keys, message):
    with pytest.raises(UsageError, match=message):
        from_skops(bench, model, **keys)


def test_a_damaged_onnx_file_is_refused(bench):
    bench.write("not a model", "m.onnx")
    with pytest.raises(UsageError, match=r"experts\.m: cannot load"):
        bench.panel(m={"onnx": "m.onnx"})


@pytest.mark.parametrize(
    ("extra", "module"),
    [("onnx", "onnxruntime"), *((name, name) for name in ("sklearn", "lightgbm", "xgboost", "mlflow"))],
)
def test_a_missing_extra_is_named_with_its_command(bench, monkeypatch, extra, module):
    monkeypatch.setitem(sys.modules, module, None)
    bench.write("", "model")
    with pytest.raises(UsageError, match=rf"needs {module}.*`uv sync --extra {extra}`"):
        bench.panel(m={extra: "model"})
