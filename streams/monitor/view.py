"""Turns readings into the live page's figures and plots."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from reweigh.experts.tally import Tally
from reweigh.streams.config import Config
from reweigh.streams.core.learner.status import Status
from reweigh.streams.monitor.history import Reading
from reweigh.streams.monitor.vitals import DAY, DELAY_BOUNDS, HOUR, LATENCY_BOUNDS, MINUTE
from reweigh.streams.pages.plots import Plot, Series, bar_plot, moment, pens, time_plot
from reweigh.streams.pages.render import render

MOST_BARS = 10
STALE_AFTER_S = 30
WINDOW_S = 5
"""Work is committed in batches, so a rate over less time than this would only show where they fell."""


def draw(config: Config, readings: Sequence[Reading], recent: Sequence[Reading], alerts: Mapping[str, str]) -> str:
    """`recent` covers the last few seconds and ends now. `alerts` says what is wrong with which expert."""
    now = recent[-1]
    statuses, lately = _statuses([*readings, now]), _statuses(recent)
    experts = now.status.learner.experts if now.status else {}
    peaks = {name: max(_of_expert(statuses, name, "weight"), key=lambda w: w or 0) or 0 for name in experts}
    pen = pens(list(experts), peaks)
    shown = {name: colour for name, colour in pen.items() if colour != "other"}
    return render(
        "reweigh.streams.monitor",
        "live.html",
        config=config,
        now=now,
        since=moment(readings[0].time),
        stale=now.weights_age > STALE_AFTER_S,
        alerts=alerts,
        pens=pen,
        all_plotted=len(shown) == len(pen),
        throughput=_rate(lately[0], lately[-1], lambda tally: tally.predictions) if len(lately) > 1 else None,
        latency=_quantile(0.99, now.latencies - recent[0].latencies),
        plots=_worker_plots(readings) | _ensemble_plots(statuses, shown),
        duration=_duration,
        gain=_gain,
    )


def _worker_plots(readings: Sequence[Reading]) -> dict[str, Plot]:
    times = [reading.time for reading in readings]
    between = [readings[end].latencies - readings[start].latencies for start, end in _windows(times)]
    lines = []
    for name, share, pen in (("p99", 0.99, "colour1"), ("p50", 0.5, "colour0")):
        seconds = (_quantile(share, counts) for counts in between)
        lines.append(Series(name, [None if value is None else 1000 * value for value in seconds], pen))
    return {
        "latency": time_plot(times[1:], lines),
        "delays": bar_plot(_delay_bars(readings[-1].label_delays)),
    }


def _ensemble_plots(statuses: Sequence[Status], pen: Mapping[str, str]) -> dict[str, Plot]:
    times = [status.published_at for status in statuses]

    def by_expert(field: str) -> list[Series]:
        return [Series(name, _of_expert(statuses, name, field), pen[name]) for name in pen]

    def baseline(name: str) -> list[float | None]:
        return [status.learner.recent_baselines.get(name) for status in statuses]

    def per_second(name: str, count: Callable[[Tally], int], pen: str) -> Series:
        return Series(name, [_rate(statuses[start], statuses[end], count) for start, end in _windows(times)], pen)

    ensemble = Series("ensemble", [status.learner.recent_loss for status in statuses], "ensemble")
    baselines = [
        Series("best expert", baseline("best"), "colour0"),
        Series("equal weights", baseline("mean"), "baseline"),
    ]
    labels = [
        per_second("matched", lambda tally: tally.matched, "colour0"),
        per_second("corrections", lambda tally: tally.corrections + tally.withdrawals, "colour1"),
        per_second("late or orphan", lambda tally: tally.late_labels + tally.orphan_labels, "colour3"),
    ]
    return {
        "throughput": time_plot(times[1:], [per_second("all workers", lambda tally: tally.predictions, "colour0")]),
        "baselines": time_plot(times, [ensemble, *baselines]),
        "losses": time_plot(times, [ensemble, *by_expert("recent_loss")]),
        "weights": time_plot(times, by_expert("weight"), (0, 1)),
        "coherence": time_plot(times, by_expert("coherence")),
        "labels": time_plot(times[1:], labels),
    }


def _statuses(readings: Sequence[Reading]) -> list[Status]:
    """Each status once, in the order of the learner's clock."""
    by_time = {reading.status.published_at: reading.status for reading in readings if reading.status}
    return [by_time[time] for time in sorted(by_time)]


def _of_expert(statuses: Sequence[Status], name: str, field: str) -> list[float | None]:
    """None from before it was added."""
    return [getattr(status.learner.experts.get(name), field, None) for status in statuses]


def _windows(times: Sequence[float]) -> list[tuple[int, int]]:
    """Pair each position but the first with the latest that is a window earlier, or else with the first."""
    return [(max(0, bisect_right(times, times[end] - WINDOW_S) - 1), end) for end in range(1, len(times))]


def _rate(earlier: Status, later: Status, count: Callable[[Tally], int]) -> float:
    return max(0, count(later.tally) - count(earlier.tally)) / (later.published_at - earlier.published_at)


def _quantile(share: float, latencies: NDArray[np.int64]) -> float | None:
    """Interpolated within its bucket, as Prometheus does."""
    if not latencies.any():
        return None
    below = np.cumsum([0, *latencies])
    return float(np.interp(share * below[-1], below[:-1], [0, *LATENCY_BOUNDS]))


def _delay_bars(counts: NDArray[np.int64]) -> dict[str, float]:
    """The buckets in use and their neighbours, merged until their labels fit."""
    used = np.flatnonzero(counts)
    if not len(used):
        return {}
    first, end = max(used[0] - 2, 0), min(used[-1] + 3, len(counts))
    groups = np.array_split(np.arange(first, end), min(end - first, MOST_BARS))
    names = [*(f"≤{_duration(bound)}" for bound in DELAY_BOUNDS), "more"]
    return {names[group[-1]].replace(" ", ""): int(counts[group].sum()) for group in groups}


def _gain(loss: float | None, rival: float | None) -> float | None:
    return 1 - loss / rival if loss is not None and rival else None


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "–"
    units = (("d", DAY), ("h", HOUR), ("min", MINUTE), ("s", 1))
    unit, size = next((unit for unit in units if seconds >= unit[1]), ("ms", 0.001))
    return f"{round(seconds / size, 1 if seconds < 10 * size else None):g} {unit}"
