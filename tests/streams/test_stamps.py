"""A record with an impossible time is taken to have come now."""

from types import SimpleNamespace

import pytest

from reweigh.streams.core.intake.stamps import read_stamps
from tests.streams.in_memory import InMemoryService

NOW, YEAR_2100 = 1_800_000_000.0, 4_102_444_800


@pytest.mark.parametrize("wrong", [-5000, -1, 0, int(NOW), int(NOW + 3000) * 1000, YEAR_2100 * 1000, 2**63 - 1])
def test_an_impossible_stamp_becomes_now_and_says_nothing_of_how_far_the_topic_is_read(wrong):
    records = [SimpleNamespace(timestamp=ms) for ms in (int(NOW - 9e6) * 1000, wrong, int(NOW + 2) * 1000)]
    stamps = read_stamps(records, NOW)
    assert stamps.seconds.tolist() == [NOW - 9e6, NOW, NOW]
    assert stamps.possible.tolist() == [NOW - 9e6, NOW]


def test_a_label_whose_time_is_in_the_future_can_be_corrected():
    service = InMemoryService()
    service.now = 102
    service.send("events", 100, {"id": 1, "a": 0.75})
    service.send("labels", 101, {"id": 1, "label": 1, "time": YEAR_2100})
    service.send("labels", 102, {"id": 1, "label": 0, "time": 102})
    assert service.learner_state.learner.diagnostics().experts["a"].loss == 0.5625
