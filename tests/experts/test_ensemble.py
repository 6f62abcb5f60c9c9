import doctest
import re
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pandas
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression

from reweigh.experts import Ensemble, StateError, UsageError
from reweigh.experts.library import ensemble as module
from reweigh.experts.segment import segment_hash

EVENT = {"a": 0.9, "b": 0.2}


def pair(**options):
    return Ensemble(["a", "b"], **{"task": "binary", "rule": "earcp"} | options)


def test_the_examples_in_the_docs_run(tmp_path, monkeypatch):
    text = (Path(__file__).parents[2] / "docs/library.md").read_text()
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(block, names)
    page = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(text, names, "library.md", None, 0))
    for results in (page, doctest.testmod(module)):
        assert results.attempted
        assert not results.failed


def test_importing_the_package_is_light():
    script = "import sys, reweigh.experts; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_late_label_is_judged_on_the_answers_that_were_served():
    answers = dict(EVENT)
    ensemble = Ensemble({"a": lambda _: answers["a"], "b": lambda _: answers["b"]}, "binary", rule="earcp")
    first = ensemble.predict(None, 7)
    answers.update(a=0.0, b=1.0)
    assert ensemble.predict(None, "7") == first
    ensemble.learn(np.int64(7), True)
    assert ensemble.weights["a"] > 0.9
    assert ensemble.diagnostics()["served"] == 1


@pytest.mark.parametrize("labels", [[1, 1, 0], [1, None, None, 0], [None, 0, 0]])
@pytest.mark.parametrize("rule", ["earcp", "whitepaper", "hedge"])
def test_a_corrected_label_ends_as_the_last_one_alone_would(rule, labels):
    corrected, direct = pair(rule=rule), pair(rule=rule)
    for ensemble, told in ((corrected, labels), (direct, [0])):
        ensemble.predict(EVENT, "x")
        for label in told:
            ensemble.learn("x", label)
    assert corrected.weights == pytest.approx(direct.weights)
    assert [corrected.diagnostics()[key] for key in ("learned", "loss")] == [1, direct.diagnostics()["loss"]]


def test_a_loaded_ensemble_goes_on_as_the_saved_one_does(tmp_path):
    random = np.random.default_rng(0)
    options = {"earcp": {"gate": {"fields": ["deep.hour"]}}}
    saved = pair(**options)
    for number in range(40):
        saved.predict({"a": random.random(), "b": random.random(), "deep": {"hour": number}}, number, time=number)
        saved.learn(number // 2, number // 2 % 2)
    saved.save(tmp_path / "state")
    loaded = pair(**options).load(tmp_path / "state")
    for ensemble in (saved, loaded):
        ensemble.learn(39, 1)
        ensemble.learn(0, 1)
    assert loaded.diagnostics() == saved.diagnostics()
    early, late = ({**EVENT, "deep": {"hour": hour}} for hour in (0, 40))
    assert loaded.predict(late) == saved.predict(late) != saved.predict(early)
    assert [path.name for path in tmp_path.iterdir()] == ["state"]


def test_a_saved_event_still_credits_its_experts_after_they_change(tmp_path):
    old = pair()
    old.predict(EVENT, "x")
    old.save(tmp_path / "state")
    new = Ensemble(["c", "b", "a"], "binary", rule="earcp").load(tmp_path / "state")
    new.learn("x", 1)
    assert new.weights["a"] > new.weights["c"] > new.weights["b"]


def test_a_damaged_or_foreign_file_changes_nothing(tmp_path):
    ensemble, path = pair(), tmp_path / "state"
    ensemble.predict(EVENT, "x")
    pair(task="regression").save(path)
    with pytest.raises(StateError, match="regression"):
        ensemble.load(path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(StateError, match="damaged"):
        ensemble.load(path)
    assert ensemble.explain("x")["experts"] == EVENT


@pytest.mark.parametrize("answer", [None, float("nan"), 7.0, "high", [0.1, 0.2]])
def test_an_expert_with_no_usable_answer_sleeps(answer):
    ensemble = pair()
    assert ensemble.predict({"a": answer, "b": 0.2}, 1) == 0.2
    assert ensemble.explain(1)["weights"] == {"a": 0, "b": 1}
    assert ensemble.predict({"a": answer}, 2) is None


def test_one_expert_that_raises_is_logged_and_all_of_them_raising_is_an_error(caplog):
    ensemble = Ensemble([lambda x: 1 / x, lambda x: x + 1], "regression", rule="mean")
    assert ensemble.predict(0) == 1
    assert "ZeroDivisionError" in caplog.text
    with pytest.raises(UsageError, match=r"every expert failed.*TypeError"):
        ensemble.predict("one", id=1)
    assert ensemble.diagnostics()["served"] == 0


def test_scikit_learn_models_take_a_row_however_it_is_held():
    table, labels = pandas.DataFrame({"u": [0.0, 1, 2, 3], "v": [1.0, 0, 1, 0]}), [False, False, True, True]
    classifier = LogisticRegression().fit(table, labels)
    ensemble = Ensemble([classifier], "binary", rule="mean")
    assert ensemble.predict(table.iloc[3]) == ensemble.predict(table[3:]) == classifier.predict_proba(table[3:])[0, 1]
    vectors = Ensemble([LinearRegression().fit(table.values, table.values)], "regression", outputs=2, rule="mean")
    assert vectors.predict([5, 1], id=1) == pytest.approx([5, 1])
    vectors.learn(1, np.array([5, 3]))
    assert vectors.diagnostics()["loss"] == pytest.approx(4)


def test_an_expert_may_answer_with_a_class_or_a_list_in_the_order_of_the_classes():
    ensemble = pair(task="multiclass", classes=["H", "D", "A"])
    assert ensemble.predict({"a": "A", "b": [0.5, 0.5, 0]}, 1) == {"H": 0.25, "D": 0.25, "A": 0.5}
    ensemble.learn(1, "A")
    assert ensemble.explain(1)["label"] == "A"


def test_every_spelling_of_a_segment_is_one_segment():
    assert len({segment_hash(value) for value in (7, 7.0, "7", np.int64(7), np.float32(7))}) == 1
    assert segment_hash("FR") == float(segment_hash("FR")) != segment_hash("DE")
    assert segment_hash("") == segment_hash(None) == 0


def test_silence_is_learned_at_the_ttl_and_a_withdrawn_event_is_not():
    ensemble = pair(silence="negative", ttl="1d")
    for name in ("silent", "fraud", "blocked"):
        ensemble.predict(EVENT, name, time=datetime(2026, 1, 1, tzinfo=UTC))
    ensemble.learn("fraud", 1)
    ensemble.learn("blocked", None)
    assert ensemble.weights["a"] == 0.5
    with pytest.raises(UsageError, match="ttl"):
        ensemble.learn("silent", 1, time=datetime(2026, 1, 3, tzinfo=UTC))
    ensemble.predict(EVENT, "next", time=datetime(2026, 1, 3, tzinfo=UTC))
    assert ensemble.diagnostics()["learned"] == 2
    assert len(ensemble.diagnostics()["experts"]["a"]["performance_history"]) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"id": "unseen"}, "no event has id 'unseen'"),
        ({"id": "forgotten"}, "raise ttl or keep"),
        ({"id": 1.5}, "neither text nor an integer"),
        ({"label": 0.5}, "not binary"),
        ({"label": float("nan")}, "not binary"),
        ({"label": "1"}, "not binary"),
        ({"weight": -1}, "weight"),
        ({"time": "noon"}, "time"),
    ],
)
def test_a_wrong_label_is_refused_and_changes_nothing(arguments, message):
    ensemble = pair(keep=1)
    ensemble.predict(EVENT, "forgotten")
    ensemble.predict(EVENT, "x")
    ensemble.learn("x", 1)
    before = ensemble.diagnostics()
    with pytest.raises(UsageError, match=message):
        ensemble.learn(**{"id": "x", "label": 0} | arguments)
    assert ensemble.diagnostics() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"experts": []}, "one or more models"),
        ({"experts": {"a": 3}}, "predict"),
        ({"task": "classification"}, "multiclass"),
        ({"task": "multiclass"}, "classes"),
        ({"outputs": 2}, "outputs"),
        ({"silence": "negative"}, "ttl"),
        ({"ttl": 30}, "unit"),
        ({"rule": "best"}, "rule: .*'auto'"),
        ({"rule": "earcp", "earcp": {"betta": 1}}, "earcp.betta: there is no such setting"),
        ({"earcp": {"beta": 1}}, "no effect under auto"),
    ],
)
def test_a_wrong_ensemble_is_refused(arguments, message):
    with pytest.raises(UsageError, match=message):
        Ensemble(**{"experts": ["a", "b"], "task": "binary"} | arguments)
