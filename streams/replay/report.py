"""The HTML report."""

from typing import NamedTuple

import numpy as np

from reweigh.experts.learning.steps import Floats
from reweigh.streams.pages.plots import Plot, Series, moment, pens, time_plot, unit_plot
from reweigh.streams.pages.render import render
from reweigh.streams.replay import wording
from reweigh.streams.replay.measures import reliability
from reweigh.streams.replay.run import Run
from reweigh.streams.replay.scored import Scored
from reweigh.streams.replay.summary import Summary

POINTS = 120
MOST_LINES = 70
"""With more experts than this, plots leave out those with the least weight."""
BENCH_CELLS = 400


class Benching(NamedTuple):
    expert: str
    events: int
    spans: list[tuple[float, float]]
    """Start and length, as shares of the stream's time."""


def report_html(name: str, run: Run, scored: Scored | None, summary: Summary) -> str:
    experts = run.stream.experts
    importance = dict(zip(experts, run.served.weights.mean(axis=0).tolist(), strict=True))
    if summary.best_expert:
        importance[summary.best_expert] = np.inf
    pen = pens(experts, importance)
    kept = set(sorted(experts, key=importance.__getitem__)[-MOST_LINES:])

    def lines(values: Floats) -> list[Series]:
        return [Series(name, values[:, k].tolist(), pen[name]) for k, name in enumerate(experts) if name in kept]

    order = run.stream.schedule.served_order
    weights = time_plot(_means(run.stream.time[order]).tolist(), lines(_means(run.served.weights[order])))
    coherence = time_plot(list(run.coherence), lines(np.array(list(run.coherence.values()))))
    return render(
        "reweigh.streams.replay",
        "report.html",
        name=name,
        summary=summary,
        wording=wording,
        pen=pen,
        row_pens=["ensemble", *["baseline"] * len(summary.baselines), *map(pen.get, wording.ranking(summary))],
        period=[moment(run.stream.time.min()), moment(run.stream.time.max())],
        weights=weights,
        coherence=coherence,
        regret=_regret(scored, lines(_excess(scored, scored.expert_losses))) if scored else None,
        calibration=_calibration(scored, experts, pen) if scored and summary.task != "regression" else None,
        guarded=run.learner.settings.guarded,
        benchings=_benchings(run),
    )


def _starts(count: int) -> list[int]:
    points = min(POINTS, count)
    return [count * point // points for point in range(points)]


def _means(values: Floats) -> Floats:
    starts = _starts(len(values))
    return (np.add.reduceat(values, starts).T / np.diff([*starts, len(values)])).T


def _excess(scored: Scored, losses: Floats) -> Floats:
    """Return each column's cumulative loss beyond the best expert's, from zero."""
    sums = np.add.reduceat(losses - scored.expert_losses[:, [scored.best_expert]], _starts(len(losses)))
    return np.vstack([np.zeros(losses.shape[1]), sums.cumsum(axis=0)])


def _regret(scored: Scored, experts: list[Series]) -> Plot:
    losses = np.column_stack([scored.losses(scored.ensemble), scored.losses(scored.baselines["mean"])])
    ours, mean = _excess(scored, losses).T
    times = scored.time[[*_starts(len(losses)), -1]].tolist()
    # A poor expert's regret would flatten every other line, so the plot stays near the ensemble's.
    low, reach = min(ours.min(), 0.0), float(np.abs(ours).max())
    lines = [Series("ensemble", ours.tolist(), "ensemble"), Series("equal weights", mean.tolist(), "baseline")]
    return time_plot(times, lines + experts, (low - reach / 4, max(ours.max(), 0.0) + 1.5 * reach) if reach else None)


def _calibration(scored: Scored, experts: list[str], pen: dict[str, str]) -> Plot:
    best, name = scored.best_expert, experts[scored.best_expert]
    lines = [Series("perfect", [0.0, 1.0], "baseline")]
    for label, prediction, style in (
        ("ensemble", scored.ensemble, "ensemble"),
        (name, scored.answers[:, best], pen[name]),
    ):
        _, promised, happened = reliability(prediction, scored.truth, scored.weight)
        lines.append(Series(label, happened.tolist(), style, promised.tolist()))
    return unit_plot(lines)


def _benchings(run: Run) -> list[Benching]:
    time = run.stream.time
    cell = np.minimum((time - time.min()) / (np.ptp(time) or 1.0) * BENCH_CELLS, BENCH_CELLS - 1).astype(np.intp)
    found = []
    for name, benched in zip(run.stream.experts, run.served.benched.T, strict=True):
        if benched.any():
            marked = np.bincount(cell[benched], minlength=BENCH_CELLS) > 0
            edges = np.flatnonzero(np.diff(marked, prepend=False, append=False)).reshape(-1, 2) / BENCH_CELLS
            found.append(Benching(name, int(benched.sum()), [(start, end - start) for start, end in edges.tolist()]))
    return found
