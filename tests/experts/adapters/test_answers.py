import math
import random
from decimal import Decimal

import numpy as np
import pytest

from reweigh.experts.adapters.kinds.registry import expert_settings
from reweigh.experts.errors import UsageError
from reweigh.experts.task import Task

MATCH = Task("multiclass", ("H", "D", "A"))
BINARY = Task("binary")


def answers(bench, values, task=BINARY, batch=None, **keys):
    panel = bench.panel(task, a={"field": "a", **keys})
    batch = batch or len(values)
    shown = []
    for start in range(0, len(values), batch):
        shown += bench.ask(panel, [{"a": value} for value in values[start : start + batch]])["a"]
    health = panel.health()["a"]
    assert health.answered == len(shown) - shown.count(None)
    assert health.answered + health.silent + sum(health.failures.values()) == len(values)
    return shown, health


@pytest.mark.parametrize(
    ("value", "shown", "reason"),
    [
        (0, 0.0, None),
        (1, 1.0, None),
        (True, 1.0, None),
        (Decimal("0.25"), 0.25, None),
        (np.float32(0.25), 0.25, None),
        (None, None, None),
        (math.nan, None, "invalid"),
        (-math.inf, None, "invalid"),
        (10**400, None, "invalid"),
        (Decimal("sNaN"), None, "invalid"),
        ("0.21", 0.21, None),
        (" 2.5e-1", 0.25, None),
        ("TRUE", 1.0, None),
        ("", None, None),
        ("nan", None, "invalid"),
        ("0_1", None, "invalid"),
        ("0,5", None, "invalid"),
        (1.0000000000000007, 1.0, None),
        (-1e-17, 0.0, None),
        ([0.5], None, "invalid"),
        ({"1": 0.5}, None, "invalid"),
        (1.01, None, "out_of_range"),
        (-0.01, None, "out_of_range"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_an_odd_answer_costs_only_itself(bench, value, shown, reason):
    got, health = answers(bench, [0.1, value, 0.9])
    assert got == [0.1, shown, 0.9]
    assert [name for name, count in health.failures.items() if count] == ([reason] if reason else [])
    assert health.alert is None


def test_fields_may_be_nested_or_have_dots_in_their_names(bench):
    events = [{"s": {"r": 0.1}}, {"s.r": 0.2}, {"s": 3}, {"s": None}, {}]
    assert bench.ask(bench.panel(a={"field": "s.r"}), events)["a"] == [0.1, 0.2, None, None, None]


def test_range_rescales_either_way(bench):
    assert answers(bench, [0, 1, 100, 101, True], range=(0, 100))[0] == [0, 0.01, 1, None, None]
    assert answers(bench, [0, -0.25, -1], range=(0, -1))[0] == [0, 0.25, 1]


@pytest.mark.parametrize("batch", [1, 2, 7, 1000])
def test_scores_out_of_100_sleep_entirely(bench, batch):
    scores = [57, 1, *random.Random(1).choices([0, 1, 12, 40, 99], k=500)]
    shown, health = answers(bench, scores, batch=batch)
    assert 1.0 not in shown
    assert shown[20:] == [None] * 482
    assert "range = [0, 100]" in health.alert


def test_the_rest_of_the_first_batch_speaks_for_its_first_answer(bench):
    assert answers(bench, [1, 0, 57, 80, 33])[0] == [None] * 5
    assert answers(bench, [57, 80, 0.2, 0.3, 0.4])[0] == [None, None, 0.2, 0.3, 0.4]


def test_one_in_100_is_withheld_even_if_most_scores_are_zero(bench):
    shown, _ = answers(bench, [*[0] * 9, 30, 0, 0, 45, 0, 0, 1] * 20, batch=3)
    assert set(shown) == {0, None}


def test_a_rule_that_says_yes_or_no_is_believed_from_its_first_answer(bench):
    assert answers(bench, [1, 0, 0, 7, 1], batch=1)[0] == [1, 0, 0, None, 1]


@pytest.mark.parametrize("batch", [1, 64, 1000])
def test_a_change_of_scale_is_noticed_and_so_is_its_repair(bench, batch):
    shown, health = answers(bench, [0.3] * 300 + [20, 70, 50, 1] * 75 + [0.4] * 300, batch=batch)
    assert shown == [0.3] * 300 + [None] * 348 + [0.4] * 252
    assert health.alert is None


def test_regression_takes_any_sane_number(bench):
    shown, _ = answers(bench, [-5, 1e12, 1e300, True, math.inf], Task("regression"))
    assert shown == [-5, 1e12, None, None, None]


def test_vectors_are_whole_or_nothing(bench):
    values = [[1, 2.5], [1], [1, None], [1, math.nan], 3, "ab"]
    assert answers(bench, values, Task("regression", outputs=2))[0] == [[1, 2.5], *[None] * 5]


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ({"A": 0.2, "H": 0.5, "D": 0.3}, [0.5, 0.3, 0.2]),
        ({"A": 1}, [0, 0, 1]),
        ({"H": 0.33, "D": 0.33, "A": 0.33}, [0.33] * 3),
        ({"H": 0.5, "D": 0.5, "A": 0.5}, None),
        ({"H": 1.5, "D": -0.5}, None),
        ({"H": 1, "X": 0}, None),
        ({"H": "1"}, [1, 0, 0]),
        ({"H": 1.0000000000000007}, [1, 0, 0]),
        ({}, None),
        ([0.2, 0.3, 0.5], None),
        ("H", None),
    ],
)
def test_classes(bench, value, shown):
    assert answers(bench, [{"H": 1}, value], MATCH)[0] == [[1, 0, 0], shown]


def test_lists_of_probabilities_need_an_order_that_is_beyond_doubt(bench):
    assert answers(bench, [[0.2, 0.3, 0.5]], MATCH, classes=("A", "D", "H"))[0] == [[0.5, 0.3, 0.2]]
    assert answers(bench, [[0.2, 0.8]], Task("multiclass", ("a", "b")))[0] == [[0.2, 0.8]]


def test_quantiles_rank_against_the_past_alone_however_it_is_batched(bench):
    scores = np.random.default_rng(1).lognormal(size=1000).tolist()
    shown, _ = answers(bench, scores, quantile="high")
    assert shown[:100] == [None] * 100
    assert shown[950] == sum(past < scores[950] for past in scores[:900]) / 901
    assert answers(bench, scores, batch=7, quantile="high")[0] == shown
    assert answers(bench, [-score for score in scores], quantile="low")[0] == shown


def test_a_base_rate_becomes_the_mean_of_the_quantiles(bench):
    shown, _ = answers(bench, np.random.default_rng(1).normal(size=30_000).tolist(), quantile="high", base_rate=0.02)
    assert np.mean(shown[100:]) == pytest.approx(0.02, rel=0.1)


def test_topic_answers_pass_the_same_checks(bench):
    panel = bench.panel(vendor={"topic": "scores", "range": (0, 10)})
    assert bench.ask(panel, [{}]) == {"vendor": [None]}
    np.testing.assert_equal(panel.accept("vendor", [5, "5", None, 11]), [[0.5], [0.5], [np.nan], [np.nan]])
    assert panel.accept("vendor", []).shape == (0, 1)


def test_a_misspelt_field_raises_an_alert(bench):
    assert "never answered" in answers(bench, [None] * 1000)[1].alert
    assert "text that is not a number" in answers(bench, ["high"] * 20)[1].alert


@pytest.mark.parametrize(("every", "quiet", "loud"), [(1, 150, 250), (100, 3000, 6000)])
def test_an_expert_that_stops_answering_raises_an_alert_until_it_is_back(bench, caplog, every, quiet, loud):
    usual = [0.5, *[None] * (every - 1)] * 30
    assert answers(bench, usual + [None] * quiet, batch=10)[1].alert is None
    assert not caplog.text
    assert "no longer does" in answers(bench, usual + [None] * loud, batch=10)[1].alert
    assert "no longer does" in caplog.text
    assert answers(bench, usual + [None] * loud + usual, batch=10)[1].alert is None


def test_a_topic_that_falls_silent_shows_in_the_predictions(bench):
    panel = bench.panel(a={"field": "a"}, vendor={"topic": "scores"})
    panel.observe(np.full((50, 2, 1), 0.5))
    assert panel.health()["vendor"].alert is None
    panel.observe(np.full((250, 2, 1), np.nan))
    assert "no longer does" in panel.health()["vendor"].alert


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "exactly one of"),
        ({"field": "a", "topic": "b"}, "not field and topic"),
        ({"field": "a", "deadline": "1s"}, "deadline is only for topic"),
        ({"field": "a", "range": (1, 1)}, "two different numbers"),
        ({"field": "a", "range": (0, 1), "quantile": "high"}, "keep one"),
        ({"field": "a", "base_rate": 0.1}, "goes with quantile"),
        ({"http": "127.0.0.1:8080"}, "write an address"),
        ({"http": "http://127.0.0.1/m"}, "features is missing"),
        ({"http": "http://me:hunter2@127.0.0.1/m"}, "no password"),
        ({"http": "http://127.0.0.1/m?key=hunter2"}, "no password"),
    ],
)
def test_wrong_settings_say_what_to_write(keys, message):
    with pytest.raises(ValueError, match=message) as raised:
        expert_settings(keys)
    assert "hunter2" not in str(raised.value)


def test_settings_must_fit_the_task(bench):
    with pytest.raises(UsageError, match=r"experts\.a: range is only for a binary task"):
        bench.panel(Task("regression"), a={"field": "a", "range": (0, 100)})
    with pytest.raises(UsageError, match=r"experts\.a: classes must hold"):
        bench.panel(MATCH, a={"field": "a", "classes": ("H", "A")})
