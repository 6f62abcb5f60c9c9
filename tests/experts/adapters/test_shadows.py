import asyncio
import time

import numpy as np
import pytest

from reweigh.experts.adapters.calling import shadow

MODELS = """
    import threading, time
    go = threading.Event()
    def held(events):
        go.wait()
        return [event["p"] for event in events]
    def busy(events):
        end = time.thread_time() + 0.02 * len(events)
        while time.thread_time() < end:
            pass
        return [0.5] * len(events)
"""
EVENTS = [{"p": n / 100} for n in range(100)]
EXPECTED = [event["p"] for event in EVENTS]


@pytest.fixture
def panel_with(bench):
    bench.write(MODELS)

    def panel_with(function, wait, **keys):
        return bench.panel(
            shadow_wait=wait, s={"python": f"models.py:{function}", "shadow": True} | keys, a={"field": "p"}
        )

    return panel_with


async def ask(panel, events=EVENTS):
    """Return the shadow's answers in the prediction, and a future of its late ones."""
    late = asyncio.get_running_loop().create_future()
    answers = await panel.ask(events, late=lambda name, answers: late.set_result(answers[:, 0]))
    assert answers[:, 1, 0].tolist() == [event["p"] for event in events]
    return answers[:, 0, 0], late


def test_a_quick_shadow_is_in_the_prediction(bench, panel_with):
    panel = panel_with("held", 60, timeout="60s")
    bench.peek("go").set()
    answers, late = bench.run(ask(panel))
    assert (answers.tolist(), late.done()) == (EXPECTED, False)


def test_a_slow_shadow_is_not_waited_for_and_its_answers_follow(bench, panel_with, monkeypatch):
    monkeypatch.setattr(shadow, "MOST_WAITING_EVENTS", 150)
    panel = panel_with("held", 0.001, timeout="600s")

    async def three_batches():
        asked = [await ask(panel) for _ in range(3)]
        assert all(np.isnan(answers).all() for answers, _ in asked)
        bench.peek("go").set()
        return [(await late).tolist() for _, late in asked[:2]]

    assert bench.run(three_batches()) == [EXPECTED] * 2
    health = panel.health()["s"]
    assert (health.answered, health.failures["missed"], health.alert) == (200, 100, None)


def test_a_shadow_that_computes_gets_a_share_of_the_time_and_misses_the_rest(bench, panel_with):
    panel = panel_with("busy", 0, timeout="1s")

    async def late_answers():
        return await (await ask(panel))[1]

    started = time.monotonic()
    answered = np.count_nonzero(bench.run(late_answers()) == 0.5)
    allowed = shadow.CPU_SHARE * (time.monotonic() - started) + shadow.CPU_BURST + shadow.LOCAL_CALL_LIMIT
    assert 0 < answered * 0.02 <= allowed
    assert panel.health()["s"].failures["missed"] == 100 - answered


def test_without_a_wait_a_shadow_is_asked_about_everything(bench, panel_with):
    assert bench.ask(panel_with("busy", None), EVENTS[:10])["s"] == [0.5] * 10
