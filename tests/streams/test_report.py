import re

import numpy as np
import pytest

from reweigh.streams.pages.plots import Series, pens, time_plot
from reweigh.streams.pages.render import percent
from tests.browser import browser, drawn, hover, legend, page, plot, y_labels  # noqa: F401
from tests.streams.replaying import results, save, simulate

# ruff: noqa: F811

MARKUP = "<img src=x onerror=alert(1)>'></script>"


@pytest.fixture
def show(page, tmp_path):
    def show(rows, *options, width=1280):
        report = tmp_path / "report.html"
        found = results(save(tmp_path / "log.csv", rows), "--report", report, *options)
        page.set_viewport_size({"width": width, "height": 900})
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto(report.as_uri())
        assert requests == [report.as_uri()]
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        return found

    return show


def test_the_report_shows_a_break_and_keeps_names_as_text(show, page):
    rows = simulate(3000, [(MARKUP, 0.02), ("b", 0.05), ("c", 0.05), ("d", 0.05), ("e", 0.05)])
    rows[2000:] = [row | {MARKUP: 0.0} for row in rows[2000:]]
    found = show(rows, "--delay", "12h")
    for title, lines in {"Weights": 5, "Cumulative regret": 7, "Coherence": 5, "Calibration": 3}.items():
        assert drawn(page, title, "u.series.length") == 1 + lines
        assert plot(page, title).locator("canvas").bounding_box()["width"] > 300
    assert f"{MARKUP} is benched" not in hover(page, "Weights", 0.65)
    assert {f"{MARKUP} is benched", f"{MARKUP} 0%"} <= set(hover(page, "Weights", 0.73))
    assert page.locator("#benchings tbody th").first.inner_text().strip() == MARKUP
    assert page.locator("img").count() == 0
    assert page.locator("dd").count() == len(found["baselines"])
    assert f"{found['loss']:#.4g}" in page.locator("#standings tr.lead td").all_inner_texts()
    with pytest.raises(Exception, match="Content Security Policy"):
        page.context.new_page().goto(page.url).frame.add_script_tag(content="document.title = 'ran'")


def test_a_report_of_66_experts_has_a_short_legend_and_fits_a_phone(show, page):
    found = show(simulate(60, [(f"model {k}", 0.1 + k / 100) for k in range(66)]), "--delay", "1m", width=400)
    assert legend(page, "Weights")[8:] == ["58 more"]
    assert page.locator("#standings tbody tr").count() == 1 + len(found["baselines"]) + 66


def test_large_numbers_on_an_axis_have_no_exponent(show, page):
    noise = np.random.default_rng(0).normal(0, 1000, (300, 2)).tolist()
    rows = [{"time": 60 * k, "label": 5000.5, "a": 5000 + a, "b": 5000 + b} for k, (a, b) in enumerate(noise)]
    show(rows, "--delay", "1m")
    labels = y_labels(page, "Cumulative regret")
    assert all(re.fullmatch(r"0|-?[\d.]+M", label) for label in labels), labels
    assert hover(page, "Weights", 0.5)[0].endswith(" h")


def test_a_value_that_is_not_finite_leaves_a_gap():
    line = Series("a", [0.123456, None, np.nan, np.inf], "ensemble")
    assert time_plot(range(4), [line]).series[0].values == [0.1235, None, None, None]
    assert time_plot([0, 1], [Series("a", [None, np.nan], "ensemble")]).is_empty


def test_colours_go_to_the_important_experts_who_then_keep_them():
    names = list("abcdefghij")
    first = pens(names, dict.fromkeys(names[1:9], 1.0))
    assert list(first.values())[:3] == ["other", "colour0", "colour1"]
    assert pens(names, dict.fromkeys(names[:8], 1.0), first) == first | {"a": "colour7", "i": "other"}


def test_a_small_gain_never_reads_as_zero():
    shares = (0.123, -0.00011, 0.0000052, -1e-12, None)
    assert [percent(share, "+") for share in shares] == ["+12.3%", "-0.01%", "+0.001%", "+0.0%", "–"]
