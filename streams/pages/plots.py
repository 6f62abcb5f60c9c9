"""Plots as inline SVG with no script. Pygal draws them; the page's style sheet colours them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from xml.etree import ElementTree

import pygal
from markupsafe import Markup

COLOURS = 8
"""More lines than this cannot be told apart by colour, so the others are grey."""
FRAME = {"width": 560, "height": 250, "margin": 8, "margin_right": 36, "js": [], "css": [], "show_legend": False}
TICKS = 6
DAY = 86400
CLOCK_STEPS = (1, 2, 5, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200)
TIME_STEPS = (*CLOCK_STEPS, *(days * DAY for days in (1, 2, 4, 7, 14, 28, 56, 91, 182, 365)))
DATES_FROM = 1e8
"""Times before 1973 count from the start of a log, not from 1970."""

Values = Sequence[float | None]
Tick = dict[str, Any]


@dataclass(frozen=True)
class Series:
    name: str
    values: Values
    """None, or a number that is not finite, leaves a gap."""
    pen: str
    """`ensemble` (bold), `baseline` (dashed), or an expert's pen from `pens`."""
    x: Sequence[float] | None = None
    """Its own positions, if they are not the plot's."""


@dataclass(frozen=True)
class Plot:
    svg: Markup
    """Empty if there is nothing to draw."""
    legend: list[tuple[str, str]]
    """Names and their pens."""


def pens(experts: Sequence[str], importance: Mapping[str, float] | None = None) -> dict[str, str]:
    """Give colours, in the experts' order, to all of them or to the most important."""
    coloured = set(sorted(experts, key=lambda name: -(importance or {}).get(name, 0.0))[:COLOURS])
    colours = (f"colour{number}" for number in range(COLOURS))
    return {name: next(colours) if name in coloured else "other" for name in experts}


def time_plot(times: Sequence[float], series: Sequence[Series], y_range: tuple[float, float] | None = None) -> Plot:
    """Draw lines over epoch seconds, labelled in UTC. Lines are cut off where they leave `y_range`."""
    return _lines(times, series, _time_ticks(min(times), max(times)) if len(times) else [], y_range)


def unit_plot(series: Sequence[Series]) -> Plot:
    """Draw lines with their own `x`, from 0 to 1 on both axes."""
    return _lines([0.0, 1.0], series, _number_ticks(0.0, 1.0), (0.0, 1.0))


def bar_plot(bars: Mapping[str, float]) -> Plot:
    """Draw bars of zero or more, by their short labels."""
    if not any(bars.values()):
        return Plot(Markup(), [])
    chart = pygal.Bar(**FRAME, truncate_label=-1, range=(0, max(bars.values())))
    chart.x_labels, chart.y_labels = list(bars), _number_ticks(0.0, max(bars.values()))
    chart.add("", list(bars.values()))
    return Plot(_svg(chart, [Series("", [], "bars")]), [])


def moment(seconds: float) -> str:
    return _time_label(seconds, "%Y-%m-%d %H:%M")


def _lines(
    x: Sequence[float], series: Sequence[Series], ticks: list[Tick], y_range: tuple[float, float] | None
) -> Plot:
    known = [value for line in series for value in line.values if value is not None and math.isfinite(value)]
    if not known or min(x) == max(x):
        return Plot(Markup(), [])
    low, high = y_range or (min(0.0, *known), max(0.0, *known))
    high = high if high > low else low + 1
    chart = pygal.XY(**FRAME, show_dots=False, allow_interruptions=True, truncate_label=-1)
    chart.range, chart.xrange = (low, high), (min(x), max(x))
    chart.x_labels, chart.y_labels = ticks, _number_ticks(low, high)
    drawn = sorted(series, key=lambda line: (line.pen != "other", line.pen == "ensemble"))
    for line in drawn:
        chart.add("", list(zip(x if line.x is None else line.x, _cut(line.values, low, high), strict=True)))
    legend = [(line.name, line.pen) for line in series if line.pen != "other"]
    if others := len(series) - len(legend):
        legend.append((f"{others} more", "other"))
    return Plot(_svg(chart, drawn), legend)


def _cut(values: Values, low: float, high: float) -> Iterable[float | None]:
    """End a line at the edge where it leaves the range, so that it never seems to level off there."""
    inside = [False, *(value is not None and low <= value <= high for value in values), False]
    for place, value in enumerate(values):
        shown = value is not None and math.isfinite(value) and any(inside[place : place + 3])
        yield min(max(value, low), high) if shown and value is not None else None


def _svg(chart: Any, series: Sequence[Series]) -> Markup:
    """Keep the axes and the lines of what pygal drew, and leave its scripts, styles and tooltips."""
    drawing = ElementTree.fromstring(chart.render())
    for element in drawing.iter():
        element.tag = element.tag.rpartition("}")[2]
    area = next(group for group in drawing.iter("g") if group.get("class") == "plot")
    for group in list(area.iter("g")):
        group[:] = [child for child in group if child.tag not in ("title", "desc")]
        if (classes := group.get("class", "").split())[:1] == ["series"]:
            line = series[int(classes[1].removeprefix("serie-"))]
            group.set("class", f"series {line.pen}")
            ElementTree.SubElement(group, "title").text = line.name
    svg = ElementTree.Element("svg", viewBox=drawing.attrib["viewBox"], role="img")
    svg.append(area)
    return Markup(ElementTree.tostring(svg, encoding="unicode"))


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least)


def _multiples(step: float, low: float, high: float) -> list[float]:
    return [step * k for k in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]


def _number_ticks(low: float, high: float) -> list[Tick]:
    values = _multiples(_round_step((high - low) / TICKS), low, high)
    return [{"value": value, "label": f"{value:,.6g}"} for value in values]


def _time_ticks(start: float, end: float) -> list[Tick]:
    least = (end - start) / TICKS
    step = next((step for step in TIME_STEPS if step >= least), None) or _round_step(least / DAY) * DAY
    clock = "%H:%M:%S" if step < 60 else "%H:%M" if end - start < DAY else "%d %b %H:%M"
    style = "%Y-%m-%d" if step >= DAY else clock
    return [{"value": value, "label": _time_label(value, style)} for value in _multiples(step, start, end)]


def _time_label(seconds: float, style: str) -> str:
    if DATES_FROM <= seconds < 1e11:
        return datetime.fromtimestamp(seconds, UTC).strftime(style)
    unit, size = next(
        unit for unit in (("d", DAY), ("h", 3600), ("s", 1)) if abs(seconds) >= 3 * unit[1] or unit[1] == 1
    )
    return f"{seconds / size:,.4g} {unit}"
