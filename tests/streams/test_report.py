import re
from pathlib import Path

import numpy as np
import pytest

from reweigh.streams.pages.plots import Series, pens, time_plot
from reweigh.streams.pages.render import percent
from tests.browser import browser  # noqa: F401
from tests.streams.replaying import results, save, simulate

MARKUP = "<img src=x onerror=alert(1)></title></svg>"


@pytest.fixture
def show(browser, tmp_path):  # noqa: F811
    def show(rows, *options, width=1280):
        report = tmp_path / "report.html"
        found = results(save(tmp_path / "log.csv", rows), "--report", report, *options)
        page = browser.new_page(viewport={"width": width, "height": 900})
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(report.as_uri())
        assert requests == [report.as_uri()]
        assert not re.search(r"https?:|<script|url\(", Path(report).read_text())
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        return found, page

    return show


def test_the_report_shows_a_break_and_keeps_names_as_text(show):
    rows = simulate(3000, [(MARKUP, 0.02), ("b", 0.05), ("c", 0.05), ("d", 0.05), ("e", 0.05)])
    rows[2000:] = [row | {MARKUP: 0.0} for row in rows[2000:]]
    found, page = show(rows, "--delay", "12h")
    for title, lines in {"Weights": 5, "Cumulative regret": 7, "Coherence": 5, "Calibration": 3}.items():
        plot = page.get_by_role("figure", name=title)
        assert plot.locator("g.series").count() == lines
        assert plot.locator("g.series path").last.bounding_box()["width"] > 300
    benchings = page.get_by_role("figure", name="Benchings")
    track, span = benchings.locator(".track").bounding_box(), benchings.locator(".track i").first.bounding_box()
    assert MARKUP in benchings.inner_text()
    assert (span["x"] - track["x"]) / track["width"] == pytest.approx(0.69, abs=0.03)
    assert page.locator("img").count() == 0
    assert float(page.locator("tr.lead td").first.inner_text()) == pytest.approx(found["loss"], rel=1e-3)


def test_a_report_of_66_experts_has_a_short_legend_and_fits_a_phone(show):
    _, page = show(simulate(60, [(f"model {k}", 0.1 + k / 100) for k in range(66)]), "--delay", "1m", width=400)
    legend = page.get_by_role("figure", name="Weights").locator("li").all_inner_texts()
    assert (len(legend), legend[-1]) == (9, "58 more")
    assert page.locator("table").first.locator("tbody tr").count() == 1 + 4 + 66


def test_a_line_breaks_at_gaps_and_where_it_leaves_the_range():
    values = [0.1, 0.2, None, 0.3, 0.4, np.nan, 0.5, 5, 6, 7, 0.5]
    assert time_plot(range(11), [Series("a", values, "ensemble")], (0, 1)).svg.count("nofill") == 4
    assert not time_plot([0, 1], [Series("a", [None, None], "ensemble")]).svg


def test_colours_go_to_the_important_experts_in_their_own_order():
    names = list("abcdefghij")
    assert list(pens(names, dict.fromkeys(names[1:9], 1.0)).values())[:3] == ["other", "colour0", "colour1"]


def test_a_small_gain_never_reads_as_zero():
    shares = (0.123, -0.00011, 0.0000052, -1e-12, None)
    assert [percent(share, "+") for share in shares] == ["+12.3%", "-0.01%", "+0.001%", "+0.0%", "–"]
