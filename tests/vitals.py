"""Made-up figures for the tests of metrics and the live page, and a server that shows them."""

import asyncio
import threading
import time
from contextlib import contextmanager

from reweigh.experts.learning.measures.diagnostics import Diagnostics, ExpertDiagnostics
from reweigh.experts.tally import Tally
from reweigh.streams.config import Config
from reweigh.streams.core.learner.status import Status
from reweigh.streams.monitor.http import serve


def config(**experts):
    experts = experts or {"a": {}, "b": {}}
    sections = {name: {"field": "x"} | more for name, more in experts.items()}
    return Config.model_validate({"name": "fraud", "task": "regression", "labels": {"ttl": "1d"}, "experts": sections})


def expert(weight, **changes):
    usual = {"scored": 10, "loss": 0.2, "recent_loss": 0.3, "performance": -0.3, "coherence": 0.8, "shadow": False}
    return ExpertDiagnostics(weight, **usual | {"benched": None, "benchings": 0, "alert": None} | changes)


def status(experts=None, tally=None, at=None, earlier=None, **changes):
    usual = {
        "rule": "auto",
        "version": 7,
        "served": 20,
        "learned": 10,
        "loss": 0.1,
        "recent_loss": 0.33,
        "baselines": {"best": 0.2, "mean": 0.4},
        "recent_baselines": {"best": 0.3, "mean": 0.5},
        "experts": experts or {"a": expert(0.75), "b": expert(0.25)},
        "entropy": 0.56,
        "effective_experts": 1.6,
        "segments": 0,
        "frozen": False,
        "pinned": False,
        "labels_stalled": False,
    }
    made = Status(Diagnostics(**usual | changes), tally or Tally(), 0, at or time.time(), [])
    made.find_problems(earlier)
    return made


@contextmanager
def served(vitals, ensemble=None):
    """Yields the address. The server has a thread of its own, so that the test may block."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    server = asyncio.run_coroutine_threadsafe(serve(vitals, ensemble or config(), "127.0.0.1", 0), loop).result()
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        asyncio.run_coroutine_threadsafe(server.close(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
