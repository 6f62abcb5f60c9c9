"""The table, in Markdown, and the plot of latency against load."""

import math
from pathlib import Path

import pygal
from pygal.style import Style

from benchmarks.speed.measures import HEADLINE_RATE, MANY_PARTITIONS, OVERLOADED_MS, RATES

Results = dict[str, dict[str, dict[str, float]]]
"""By contender's title, then measure, then figure."""

P50_P99 = (f"p50 at {HEADLINE_RATE}", f"p99 at {HEADLINE_RATE}")
ROWS = [
    ("pairs per CPU-second, labels late", "late", ("pairs",), 0),
    ("pairs per CPU-second, labels at once", "at-once", ("pairs",), 0),
    ("peak memory, labels late (MB)", "late", ("memory",), 0),
    ("peak memory, labels at once (MB)", "at-once", ("memory",), 0),
    (f"p50 / p99 at {HEADLINE_RATE} events/s (ms)", "latency", P50_P99, 0),
    (f"CPU at {HEADLINE_RATE} events/s (% of a core)", "latency", (f"cpu at {HEADLINE_RATE}",), 0),
    ("CPU when idle (% of a core)", "latency", ("idle",), 1),
    ("label to new weights in use, median / worst (ms)", "latency", ("weights", "slowest weights"), 0),
    ("start to first predictions (s)", "latency", ("ready",), 1),
    *(
        (f"load of {rate:,} events/s: p50 / p99 (ms)", "load", (f"p50 at {rate}", f"p99 at {rate}"), 0)
        for rate in RATES
    ),
    (f"{MANY_PARTITIONS} partitions: pairs per CPU-second, labels late", "partitions", ("pairs",), 0),
    (f"{MANY_PARTITIONS} partitions: p50 / p99 at {HEADLINE_RATE} events/s (ms)", "partitions", P50_P99, 0),
]


def table(results: Results) -> str:
    lines = [["", *results], ["---", *["--:"] * len(results)]]
    for label, measure, names, decimals in ROWS:
        cells = [_cell(measures.get(measure, {}), names, decimals) for measures in results.values()]
        if any(cells):
            lines.append([label, *cells])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        f"| {' | '.join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])} |" for label, *cells in lines
    )


def _cell(figures: dict[str, float], names: tuple[str, ...], decimals: int) -> str:
    values = (figures[name] for name in names if name in figures)
    return " / ".join(f"{value:,.{decimals}f}" if value < math.inf else f">{OVERLOADED_MS:,}" for value in values)


def plot(results: Results, path: Path) -> None:
    colours = ("#999999", "#e69f00", "#009e73", "#0072b2")[-len(results) :]
    chart = pygal.Line(
        title="p99 latency against load",
        x_title="events a second, each with its label",
        y_title=f"milliseconds ({OVERLOADED_MS:,} or more: overloaded)",
        x_labels=[f"{rate:,}" for rate in RATES],
        y_labels=[10, 30, 100, 300, 1000, OVERLOADED_MS],
        logarithmic=True,
        legend_at_bottom=True,
        legend_at_bottom_columns=len(results),
        height=420,
        js=[],
        style=Style(
            background="white",
            font_family="sans-serif",
            colors=colours,
            stroke_width=2,
            guide_stroke_color="#ddd",
            major_guide_stroke_color="#ddd",
        ),
    )
    for title, measures in results.items():
        p99s = (measures.get("load", {}).get(f"p99 at {rate}") for rate in RATES)
        chart.add(title, [p99 and min(p99, OVERLOADED_MS) for p99 in p99s])
    chart.render_to_file(str(path))
