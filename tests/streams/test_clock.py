import math

from reweigh.streams.core.ledger.clock import RECONNECT_S, Clock, Progress
from reweigh.streams.core.topics.routed import Watermark


def test_a_pause_between_old_records_is_not_idleness():
    progress = Progress(idle_after=2, in_flight=1)
    progress.read(earliest=100, now=9000)
    progress.at_end(9001)
    assert progress.read_to == 99
    progress.at_end(9002)
    assert progress.read_to == 9001


def test_a_stamp_from_the_future_does_not_move_the_clock_there():
    progress = Progress(idle_after=2, in_flight=1)
    progress.read(earliest=99_999, now=9000)
    assert progress.read_to == 8999


def test_after_an_outage_producers_get_time_to_deliver():
    progress = Progress(idle_after=2, in_flight=1)
    progress.at_end(100)
    progress.interrupted(500)
    progress.at_end(501)
    assert progress.read_to == 99
    progress.at_end(500 + RECONNECT_S)
    assert progress.read_to == 499 + RECONNECT_S


def test_time_stands_still_until_every_partition_has_spoken():
    clock = Clock()
    clock.hear(Watermark("labels", 0, 2, 100))
    assert clock.read_to(["labels"]) == -math.inf
    clock.hear(Watermark("labels", 1, 2, 50))
    assert clock.read_to(["labels"]) == 50
    clock.hear(Watermark("labels", 0, 3, 200))
    assert clock.read_to(["labels"]) == -math.inf
