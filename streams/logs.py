"""A worker's log: plain or JSON lines on standard error, with repeats held back."""

import json
import logging
import os
from datetime import UTC, datetime

BURST, PERIOD_S = 10, 60.0
"""Warnings of one kind: at most this many in this time."""


class RateLimit(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self._windows: dict[tuple[str, int], tuple[float, int]] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        kind = (record.pathname, record.lineno)
        began, count = self._windows.get(kind, (record.created, 0))
        if record.created - began > PERIOD_S:
            if count > BURST:
                record.msg = f"{record.msg} ({count - BURST} like this were not shown)"
            began, count = record.created, 0
        self._windows[kind] = (began, count + 1)
        return count < BURST


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def configure(formatter: logging.Formatter) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    handler.addFilter(RateLimit())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("reweigh").setLevel(logging.INFO)
    # These report every retry of an outage, which the worker sums up in a line. Never DEBUG: that would log logins.
    for name in ("aiokafka", "faust", "mode", "asyncio", "reweigh.streams.kafka.client.driver"):
        logging.getLogger(name).setLevel(logging.INFO if os.environ.get("REWEIGH_VERBOSE") else logging.CRITICAL)


PLAIN = logging.Formatter("%(asctime)s %(levelname)s %(message)s")
