"""Tasks other than binary, and real models on real card transactions."""

import csv
import gzip

import numpy as np
import pytest
import skops.io
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.tree import DecisionTreeClassifier

MODELS = """
import numpy as np
import skops.io
from operator import itemgetter
from pathlib import Path

features = itemgetter(*{features!r})


def expert(name):
    path = Path(__file__).with_name(f"{{name}}.skops")
    model = skops.io.load(path, trusted=skops.io.get_untrusted_types(file=path))
    return lambda events: model.predict_proba(np.array([features(event) for event in events]))[:, 1]


logistic, boosted, bayes, tree = map(expert, ["logistic", "boosted", "bayes", "tree"])
"""


def test_multiclass(new_ensemble):
    ensemble = new_ensemble(task="multiclass", classes=["H", "D", "A"], labels={"ttl": "1h"})
    ensemble.launch()
    ensemble.until(lambda: ensemble.kafka.partitions(ensemble.topic("labels")), "the worker to create the topics")
    truths = ["H", "D", "A"] * 50
    events = [{"id": n, "a": {c: 0.8 if c == truth else 0.1 for c in "HDA"}} for n, truth in enumerate(truths)]
    ensemble.send("events", [event | {"b": {"A": 0.5, "D": 0.25, "H": 0.25}} for event in events])
    ensemble.send("labels", [{"id": n, "label": truth} for n, truth in enumerate([*truths, "X"])])

    status = ensemble.status(learned=150, rejects=1)
    assert status["experts"]["a"]["loss"] == pytest.approx(0.06)
    assert status["weights"]["a"] > 0.8
    for shown in ensemble.predictions(150).values():
        assert sum(shown["prediction"].values()) == pytest.approx(1)
        assert max("HDA", key=shown["prediction"].get) == truths[shown["id"]]
        assert shown["experts"]["b"] == {"H": 0.25, "D": 0.25, "A": 0.5}


def test_regression_with_renamed_fields_and_a_users_own_experts_py(new_ensemble):
    ensemble = new_ensemble(
        task="regression",
        events={"id": "meter", "time": "at", "segment": "region"},
        labels={"ttl": "1h"},
        experts={"a": {"field": "a"}, "b": {"python": "experts.py:score"}},
    )
    (ensemble.folder / "experts.py").write_text("def score(events):\n    return [e['load'] for e in events]\n")
    ensemble.start()

    def reading(meter, region):
        a, load = (1000, 1500) if region == "north" else (1500, 1000)
        return {"meter": meter, "at": 5, "region": region, "a": a, "load": load}

    ensemble.send("events", [reading(n, ("north", "south")[n % 2]) for n in range(400)])
    ensemble.predictions(400)
    ensemble.send("labels", [{"id": n, "label": 1000} for n in range(400)])
    version = ensemble.status(learned=400)["version"]
    ensemble.until(lambda: ensemble.workers[0].metric("reweigh_weights_version") >= version, "the new weights")

    ensemble.send("events", [reading("n", "north"), reading("s", "south")])
    predictions = ensemble.predictions(402)
    assert predictions["n"]["time"] == 5
    # Equal weights would miss by 250 in each region, and so would any one set of weights on average.
    assert abs(predictions["n"]["prediction"] - 1000) + abs(predictions["s"]["prediction"] - 1000) < 400


@pytest.mark.slow
def test_four_models_on_real_card_transactions(new_ensemble, data):
    with gzip.open(data / "ulb_fraud.csv.gz", "rt") as file:
        header, lines = file.readline(), file.readlines()
    features, fifth = next(csv.reader([header]))[3:], len(lines) // 5
    table = np.loadtxt(lines, delimiter=",")
    models = {
        "logistic": LogisticRegression(solver="newton-cholesky"),
        "boosted": HistGradientBoostingClassifier(max_iter=40, max_depth=4, l2_regularization=1, random_state=0),
        "bayes": GaussianNB(),
        "tree": DecisionTreeClassifier(max_depth=4, random_state=0),
    }
    ensemble = new_ensemble(experts={name: {"python": f"models.py:{name}", "timeout": "60s"} for name in models})
    for name, model in models.items():
        skops.io.dump(model.fit(table[:fifth, 3:], table[:fifth, 2]), ensemble.folder / f"{name}.skops")
    (ensemble.folder / "models.py").write_text(MODELS.format(features=features))
    (ensemble.folder / "rest.csv").write_text(header + "".join(lines[fifth:]))

    ensemble.start()
    ensemble.ask("feed", ensemble.folder / "rest.csv", "--delay", "2s", "--rate", 10_000)
    rest = table[fifth:]
    predictions = {int(id_): shown for id_, shown in ensemble.predictions(len(rest)).items()}
    status = ensemble.status(learned=len(rest), matched=len(rest), repeats=0, rejects=0)

    assert sorted(predictions) == rest[:, 0].tolist()
    served = np.array([predictions[id_]["prediction"] for id_ in sorted(predictions)])
    losses = {
        name: np.mean((model.predict_proba(rest[:, 3:])[:, 1] - rest[:, 2]) ** 2) for name, model in models.items()
    }
    print(f"ensemble {status['loss']:.6f}", *(f"{name} {loss:.6f}" for name, loss in losses.items()), sep="\n")
    assert status["loss"] == pytest.approx(np.mean((served - rest[:, 2]) ** 2), rel=1e-4)
    assert {name: status["experts"][name]["loss"] for name in models} == pytest.approx(losses, rel=1e-4)
    assert status["loss"] < status["baselines"]["mean"]
