import csv
import json
import re
from pathlib import Path

import pytest
from typer.testing import CliRunner

from reweigh.experts.errors import UsageError
from reweigh.experts.task import Task
from reweigh.streams.cli import app
from reweigh.streams.config import load_config


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def reweigh(*args):
    result = CliRunner().invoke(app, args, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def drafted(text, *options, name="sample.csv"):
    Path(name).write_text(text, encoding="utf-8")
    reweigh("init", name, *options)
    return load_config(Path("reweigh.toml"))


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_the_config_loads_with_and_without_its_suggestions(task):
    reweigh("init", "--task", task)
    path = Path("reweigh.toml")
    assert load_config(path).task == task
    path.write_text(re.sub(r"(?m)^# (?=\[|\w+ = )", "", path.read_text()))
    kinds = {expert.kind for expert in load_config(path).experts.values()}
    assert kinds == {"field", "python", "sklearn", "onnx", "http", "topic"}


def test_nothing_is_overwritten_unasked():
    Path("reweigh.toml").write_text("mine")
    with pytest.raises(UsageError, match="--force"):
        reweigh("init")
    with pytest.raises(UsageError, match="--name"):
        reweigh("init", "--force", "--name", "a b")
    with pytest.raises(UsageError, match="the sample itself"):
        reweigh("init", "reweigh.toml", "--force")
    assert Path("reweigh.toml").read_text() == "mine"
    reweigh("init", "--force", "--name", "new")
    assert load_config(Path("reweigh.toml")).name == "new"


def test_a_fraud_log():
    config = drafted(
        "Transaction ID,Timestamp,segment,amount,risk_score,user_id,trees,label,label_time\n"
        "a,0,FR,12.5,80,1,0.9,1,250000\nb,1,DE,990,3,1,0.1,,\n",
        name="Card Fraud.2026.csv",
    )
    assert (config.name, config.task, config.silence, config.labels.ttl) == ("card-fraud", "binary", "negative", 518400)
    assert (config.events.id, config.events.time, config.events.segment) == ("Transaction ID", "Timestamp", "segment")
    assert list(config.experts) == ["trees"]
    assert '# field = "risk_score"\n# range = [0, 100]' in Path("reweigh.toml").read_text()


@pytest.mark.parametrize(
    ("text", "task", "experts"),
    [
        ("id,amount,m:H,m:A,label\n1,50,0.2,0.8,H\n2,70,0.5,0.5,A\n", Task("multiclass", ("H", "A")), ["m"]),
        ("id,amount,label\n1,50,x\n2,70,z\n3,1,y\n", Task("multiclass", ("x", "y", "z")), ["mine"]),
        ("id,amount,label\n1,50,0\n2,70,1\n", Task("binary"), ["mine"]),
        ("id,m,is_fraud\n1,0.2,0\n2,0.7,1\n", Task("binary"), ["m"]),
        ('id,m,label\n1,"[1,2]","[1,3]"\n', Task("regression", outputs=2), ["m"]),
        (
            "id,hour,m,label\n" + "".join(f"{n},{n % 24},{n + 45},{n + 40}\n" for n in range(50)),
            Task("regression"),
            ["m"],
        ),
    ],
    ids=["classes", "classes from features", "features alone", "no label", "vectors", "forecast"],
)
def test_the_task_and_the_experts_come_from_the_sample(text, task, experts):
    config = drafted(text)
    assert (config.target, list(config.experts)) == (task, experts)


def test_a_row_of_totals_is_not_taken_for_an_event():
    with pytest.raises(UsageError, match=r"row 4.*remove the row"):
        drafted("id,time,m,label\na,1,0.9,1\nb,2,0.8,1\nc,3,0.1,0\nTotal,,1.8,2\n")


def test_nested_fields():
    rows = [{"id": n, "scores": {"rules": 0.5}, "label": n} for n in (0, 1)]
    config = drafted("\n".join(map(json.dumps, rows)), name="sample.jsonl")
    assert config.experts["scores.rules"].field == "scores.rules"


def test_odd_column_names_stay_text():
    names = ['say "hi"', "a]\n[kafka", "back\\slash # é", "{{ 1 + 1 }}", "\x1b[31mred", "v1.2"]
    with open("sample.csv", "w", newline="", encoding="utf-8") as file:
        header = ["id", "time", "label", "score\nevil = 1", *names]
        csv.writer(file).writerows([header, *([n, n, n % 2, 50, *[0.25] * len(names)] for n in range(20))])
    assert "\x1b" not in reweigh("init", "sample.csv")
    assert [expert.field for expert in load_config(Path("reweigh.toml")).experts.values()] == names
    result = reweigh("replay", "sample.csv", "--config", "reweigh.toml", "--delay", "1s", "--rule", "mean", "--json")
    assert json.loads(result)["experts"] == dict.fromkeys(names, 0.3125)
