import pytest

from tests.streams.in_memory import InMemoryService, make_config


@pytest.fixture
def service():
    experts = {
        "a": {"field": "a"},
        "quick": {"topic": "t-quick", "deadline": "200ms"},
        "slow": {"topic": "t-slow", "deadline": "5s"},
    }
    return InMemoryService(make_config(experts=experts))


def answers(service):
    return [list(prediction["experts"].values()) for prediction in service.predictions]


def test_an_event_leaves_as_soon_as_all_have_answered_even_if_one_was_early(service):
    service.send("quick", 99, {"id": 7, "prediction": 0.25})
    service.send("events", 100, {"id": "7", "a": 0.5}, {"id": "7", "a": 0.0})
    assert answers(service) == []
    service.send("slow", 101, {"id": "7", "prediction": 0.75})
    assert answers(service) == [[0.5, 0.25, 0.75]]


def test_only_the_deadlines_of_the_silent_are_waited_for(service):
    service.send("events", 100, {"id": 1, "a": 0.5})
    service.send("slow", 100.1, {"id": 1, "prediction": 0.75})
    service.read_to(100.19)
    assert answers(service) == []
    service.read_to(100.22)
    assert answers(service) == [[0.5, None, 0.75]]


def test_a_late_answer_is_counted_and_causes_no_second_prediction(service):
    service.send("events", 100, {"id": 1, "a": 0.5})
    service.send("quick", 100.201, {"id": 1, "prediction": 0.25})
    service.read_to(106)
    service.send("slow", 107, {"id": 1, "prediction": 0.75})
    assert answers(service) == [[0.5, None, None]]
    assert service.fold.tally.late_answers == 2


def test_a_backlog_of_answers_loses_neither_them_nor_the_label(service):
    service.send("events", 100, {"id": 1, "a": 0.5})
    service.send("labels", 101, {"id": 1, "label": 1})
    service.read_to(9000, "events", "labels", "slow")
    service.restart()
    service.send("quick", 100.2, {"id": 1, "prediction": 0.25})
    service.read_to(9000)
    assert answers(service) == [[0.5, 0.25, None]]
    assert (service.fold.tally.matched, service.rejects, service.held) == (1, [], [])


def test_answers_for_no_event_are_forgotten(service):
    service.send("quick", 100, {"id": 1, "prediction": 0.25}, {"id": 2})
    assert service.held
    service.read_to(200)
    assert service.held == []
    assert [reason for reason, _, _ in service.rejects] == ["no_prediction"]


def test_retiring_the_experts_that_an_event_waits_for_lets_it_go(service):
    service.send("events", 100, {"id": 1, "a": 0.5})
    service.restart(make_config())
    service.settle()
    assert [prediction["experts"] for prediction in service.predictions] == [{"a": 0.5, "b": None}]
