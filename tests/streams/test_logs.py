import logging

from reweigh.streams.logs import BURST, PERIOD_S, RateLimit


def test_a_repeated_warning_is_held_back_and_then_summed_up():
    limit = RateLimit()

    def warning(at):
        return logging.makeLogRecord({"levelno": logging.WARNING, "msg": "down", "created": at})

    assert sum(limit.filter(warning(1.0)) for _ in range(BURST + 90)) == BURST
    assert limit.filter(later := warning(2.0 + PERIOD_S))
    assert later.getMessage() == "down (90 like this were not shown)"
