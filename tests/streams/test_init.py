import csv
import json
import re
import shlex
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
    kinds = {type(expert).__name__ for expert in load_config(path).experts.values()}
    assert len(kinds) == 6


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


@pytest.mark.parametrize(
    ("header", "row", "options"),
    [
        ("tx,at,status,m_0,m_1", "t{n},{n},{word},{q},{p}", "--id tx --time at --label status --positive Fraud"),
        ("id,time,label,m_1", "{n},20{n:02}01,{flag},{p}", "--time-format %Y%m"),
        ("id,label,model,value", "{n},{truth},m_1,{p}", "--long model,value --delay-rows 1"),
        ("unique_id,ds,cutoff,y,m_1,m_1-lo-80,m_1-hi-80", "a,{later},{n},{truth},{p},0,1", "--label y"),
    ],
)
def test_the_command_that_it_suggests_reads_the_sample_by_the_draft(header, row, options):
    lines = [
        row.format(n=n, later=n + 3, p=p, q=1 - p, truth=n % 2, flag="ft"[n % 2], word=["Legit", "Fraud"][n % 2])
        for n in range(30)
        for p in [0.25 + n % 2 / 2 + (n % 3 - 1) / 8]
    ]
    Path("sample.csv").write_text("\n".join([header, *lines]))
    suggested = shlex.split(reweigh("init", "sample.csv", *options.split()).rpartition("try: reweigh ")[2])
    found = json.loads(reweigh(*suggested, "--rule", "mean", "--json"))
    assert found["experts"] == {"m_1": pytest.approx(1 / 16 + 2 / 3 / 64)}


def test_a_label_in_the_samples_own_words_names_its_event_in_them_too():
    rows = [{"payload": {"id": f"tx-{n}", "label": n % 2, "score": 0.5}} for n in range(4)]
    config = drafted("\n".join(map(json.dumps, rows)), name="sample.jsonl")
    assert (config.events.id, config.labels.id, config.labels.label) == ("payload.id", "payload.id", "payload.label")
