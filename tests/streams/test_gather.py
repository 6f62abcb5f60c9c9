import pytest

from tests.streams.desk import Desk, make_config


@pytest.fixture
def desk():
    experts = {
        "a": {"field": "a"},
        "quick": {"topic": "t-quick", "deadline": "200ms"},
        "slow": {"topic": "t-slow", "deadline": "5s"},
    }
    return Desk(make_config(experts=experts))


def answers(desk):
    return [list(prediction["experts"].values()) for prediction in desk.predictions]


def test_an_event_leaves_as_soon_as_all_have_answered_even_if_one_was_early(desk):
    desk.send("quick", 99, {"id": 7, "prediction": 0.25})
    desk.send("events", 100, {"id": "7", "a": 0.5}, {"id": "7", "a": 0.0})
    assert answers(desk) == []
    desk.send("slow", 101, {"id": "7", "prediction": 0.75})
    assert answers(desk) == [[0.5, 0.25, 0.75]]


def test_only_the_deadlines_of_the_silent_are_waited_for(desk):
    desk.send("events", 100, {"id": 1, "a": 0.5})
    desk.send("slow", 100.1, {"id": 1, "prediction": 0.75})
    desk.read_to(100.19)
    assert answers(desk) == []
    desk.read_to(100.22)
    assert answers(desk) == [[0.5, None, 0.75]]


def test_a_late_answer_is_counted_and_causes_no_second_prediction(desk):
    desk.send("events", 100, {"id": 1, "a": 0.5})
    desk.send("quick", 100.201, {"id": 1, "prediction": 0.25})
    desk.read_to(106)
    desk.send("slow", 107, {"id": 1, "prediction": 0.75})
    assert answers(desk) == [[0.5, None, None]]
    assert desk.fold.tally.late_answers == 2


def test_a_backlog_of_answers_loses_neither_them_nor_the_label(desk):
    desk.send("events", 100, {"id": 1, "a": 0.5})
    desk.send("labels", 101, {"id": 1, "label": 1})
    desk.read_to(9000, "events", "labels", "slow")
    desk.restart()
    desk.send("quick", 100.2, {"id": 1, "prediction": 0.25})
    desk.read_to(9000)
    assert answers(desk) == [[0.5, 0.25, None]]
    assert (desk.fold.tally.matched, desk.rejects, desk.held) == (1, [], [])


def test_answers_for_no_event_are_forgotten(desk):
    desk.send("quick", 100, {"id": 1, "prediction": 0.25}, {"id": 2})
    assert desk.held
    desk.read_to(200)
    assert desk.held == []
    assert [reason for reason, _, _ in desk.rejects] == ["no_prediction"]


def test_retiring_the_experts_that_an_event_waits_for_lets_it_go(desk):
    desk.send("events", 100, {"id": 1, "a": 0.5})
    desk.restart(make_config())
    desk.settle()
    assert [prediction["experts"] for prediction in desk.predictions] == [{"a": 0.5, "b": None}]
