"""Where silence means negative, a label that could not be used must not be learned as silence."""

from itertools import permutations

import pytest

from reweigh.experts.learning.controls import Thaw
from reweigh.streams.core.learner.status import Status
from reweigh.streams.core.ledger.waiting import MAX_WAITING_LABELS
from reweigh.streams.core.topics.outcomes import OUTCOME, Order
from tests.streams.in_memory import InMemoryService

EVENT = ("events", {"id": "e", "a": 0.75})
BAD, GOOD = ("labels", {"id": "e", "label": "maybe"}), ("labels", {"id": "e", "label": 1})


def played(records):
    service = InMemoryService()
    for role, value in records:
        service.send(role, 100, value)
        service.restart()
    service.read_to(200)
    assert service.held == []
    return service


@pytest.mark.parametrize("records", sorted(set(permutations([0, 1, 1]))))
def test_an_event_whose_label_was_rejected_teaches_nothing_by_silence(records):
    service = played([(EVENT, BAD)[which] for which in records])
    tally = service.learner_state.tally
    assert [reason for reason, _, _ in service.rejects] == ["bad_label"] * 2
    assert (service.learner_state.learner.diagnostics().learned, tally.silences, tally.matched) == (0, 0, 0)
    assert (tally.waiting_labels, tally.orphan_labels, tally.withdrawals, tally.rejected_labels) == (0, 0, 0, 2)


@pytest.mark.parametrize("records", list(permutations([EVENT, BAD, GOOD])))
def test_a_good_label_stands_whenever_the_bad_one_came(records):
    service = played(records)
    figures, tally = service.learner_state.learner.diagnostics(), service.learner_state.tally
    assert (figures.learned, figures.experts["a"].loss, tally.matched, tally.corrections) == (1, 0.0625, 1, 0)


def test_a_rejected_label_with_no_event_is_rejected_only_once():
    assert [reason for reason, _, _ in played([BAD]).rejects] == ["bad_label"]


@pytest.mark.parametrize("failing", [{"ID": 1, "label": 1}, {"id": "TX-1", "label": 1}, {"id": 1, "label": "maybe"}])
def test_labels_count_as_failing_while_most_do_not_match(failing):
    service = InMemoryService()
    service.send("events", 100, *({"id": number, "a": 0.5} for number in range(100)))
    service.send("labels", 101, *({"id": number, "label": 1} for number in range(10, 50)), failing)
    assert not service.learner_state.labels_failing
    service.send("labels", 102, *[failing] * 30)
    service.restart(service.config)
    assert service.learner_state.labels_failing
    service.send("labels", 103, *({"id": number, "label": 1} for number in range(50, 70)))
    assert not service.learner_state.labels_failing
    service.send("labels", 104, *[failing] * 30)
    service.learner_state.apply([OUTCOME.encode(Order(Thaw()))], service.learner_state.offset + 1)
    assert not service.learner_state.labels_failing


def test_waiting_labels_are_written_once_however_many_share_an_id():
    service = InMemoryService()
    for number in range(MAX_WAITING_LABELS + 10):
        service.send("labels", 100, {"id": "stuck", "label": 1, "note": f"{number:010000}"})
    written = sum(len(value or b"") for changes in service.changelog for value in changes.values())
    assert written < 1.5 * 10_000 * (MAX_WAITING_LABELS + 10)
    service.send("labels", 100, *[{"id": "late event", "label": 1}] * 3)
    service.send("events", 101, {"id": "late event", "a": 0.5})
    service.restart()
    service.read_to(200)
    assert len({origin.original.value for _, _, origin in service.rejects}) == MAX_WAITING_LABELS + 10
    assert service.held == []


def test_labels_that_are_only_ahead_of_their_events_are_no_problem():
    service, last, shown = InMemoryService(), None, []
    for now, failing in ((100, True), (101, False), (102, True), (104, True), (105, True)):
        status = Status(service.learner_state.learner.diagnostics(), service.learner_state.tally, 0, now, [])
        status.find_problems(last, failing)
        last = status
        shown.append([problem.kind for problem in status.problems])
    assert shown == [[], [], [], [], ["labels_failing"]]
