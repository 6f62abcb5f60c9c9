from dataclasses import replace
from itertools import pairwise

import pytest
from playwright.sync_api import expect

from reweigh.experts.adapters.health import HealthTracker
from reweigh.experts.tally import Tally
from reweigh.streams.monitor.history import MOST_READINGS, History, Reading
from reweigh.streams.monitor.view import draw
from reweigh.streams.monitor.vitals import DAY, Vitals
from tests.browser import browser  # noqa: F401
from tests.vitals import config, expert, served, status

START = 1_800_000_000
QUESTIONS = [
    "Is it working?",
    "Is it beating my best model?",
    "Which model is trusted, and why?",
    "Are labels arriving?",
]


@pytest.fixture
def page(browser):  # noqa: F811
    with browser.new_context() as context:
        yield context.new_page()


def a_minute(experts_at):
    """Readings of 200 predictions a second, half of which get a label."""
    vitals, readings = Vitals(ready=True, kafka_reachable=True), []
    for second in range(60):
        tally = Tally(predictions=200 * second, matched=100 * second)
        vitals.status = status(experts_at(second), tally, at=START + second)
        vitals.latency.observe([0.06] * 100)
        vitals.label_delay.observe([20, 40, 40 * DAY])
        readings.append(replace(Reading.of(vitals), time=START + second, weights_age=1))
    return readings


def tile(page, label):
    return page.locator(".tile", has=page.get_by_text(label, exact=True)).locator("strong")


def lines(page, title):
    return page.get_by_label(title, exact=True).locator(".series title").all_text_contents()


def test_the_page_answers_the_four_questions(page):
    readings = a_minute(
        lambda second: {"a": expert(0.75), "b": expert(0.25)} | ({"new": expert(0)} if second > 30 else {})
    )
    page.set_content(draw(config(), readings, readings[-15:], {}))

    assert page.locator("h2").all_inner_texts() == QUESTIONS
    assert tile(page, "Predictions a second").inner_text() == "200"
    assert tile(page, "Latency, p99").inner_text() == "75 ms"
    assert tile(page, "Overall, against the best expert").inner_text() == "50.0% lower"
    assert tile(page, "Recent loss, against the best expert").inner_text() == "10.0% higher"
    assert tile(page, "Match rate").inner_text() == "50.0%"
    assert lines(page, "Weights") == ["a", "b", "new"]
    assert page.locator("figure svg").count() == 8
    assert page.locator(".notice").count() == 0

    page.set_viewport_size({"width": 375, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_of_many_experts_the_weightiest_are_plotted_and_all_are_listed(page):
    readings = a_minute(lambda _: {f"e{number}": expert(number / 4950) for number in range(100)})
    page.set_content(draw(config(), readings, readings[-15:], {}))
    assert lines(page, "Weights") == [f"e{number}" for number in range(92, 100)]
    assert page.locator("tbody tr").count() == 100


def test_an_open_page_follows_the_worker_asks_for_nothing_else_and_keeps_text_as_text(page):
    markup = "<img src=x onerror=alert(1)>"
    chart, requests = HealthTracker(markup), set()
    vitals = Vitals(lambda: {markup: chart.health()})
    page.on("request", lambda request: requests.add(request.url))
    with served(vitals) as address:
        page.goto(address)
        expect(page.get_by_role("status")).to_have_text("This worker is not ready: Kafka is not reachable")

        chart.alert("range", f"sleeps: said {markup}")
        vitals.ready = vitals.kafka_reachable = True
        unlabelled = {"loss": None, "recent_loss": None}
        vitals.status = status({markup: expert(0, benched=markup, **unlabelled)}, frozen=True, **unlabelled)
        notices = [
            f"{markup} is benched: it {markup}.",
            f"{markup} sleeps: said {markup}",
            "Learning is frozen until an operator thaws it.",
        ]
        expect(page.get_by_role("status")).to_have_text(notices, timeout=60_000)
    assert page.locator("img").count() == 0
    assert requests == {f"{address}/"}


def test_history_stays_small_and_evenly_spaced_and_covers_the_last_day():
    history, reading = History(), Reading.of(Vitals())
    for second in range(0, 3 * DAY, 10):
        history.add(replace(reading, time=second))
        if second % 7000 == 0:
            times = [kept.time for kept in history.readings()]
            assert len(times) <= MOST_READINGS + 1
            assert times[-1] == second
            assert 0.98 * min(second, DAY) <= second - times[0] <= DAY
            assert len({later - earlier for earlier, later in pairwise(times[:-1])}) <= 1
