"""What a replay found, as plain values. `--json` prints them as they are."""

import numpy as np
from msgspec import Struct

from reweigh.experts.learning.steps import Flags, Floats
from reweigh.experts.task import Task, TaskKind
from reweigh.streams.replay import measures
from reweigh.streams.replay.bands import BandResult, band_results
from reweigh.streams.replay.evidence import (
    Fold,
    GainTest,
    Verdict,
    compare,
    drawn_precisions,
    precision_interval,
    walk_forward,
)
from reweigh.streams.replay.run import Replay
from reweigh.streams.replay.scored import ScoredEvents
from reweigh.streams.replay.stream import LabelDelay

ALERT_RATES = (0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5)
RECENT_SHARE = 0.1


class Performance(Struct):
    """Over the scored events that it answered."""

    events: int = 0
    loss: float | None = None
    ensemble_loss: float | None = None
    """On the same events."""
    log_loss: float | None = None
    average_precision: float | None = None
    calibration_error: float | None = None
    recall: float | None = None
    """The share of the positives among the highest scores, at the summary's alert rate."""
    weight_caught: float | None = None
    """The same share, by label weight."""


class Details(Struct):
    ensemble: Performance
    experts: dict[str, Performance]
    baselines: dict[str, Performance]
    filled: dict[str, Performance]
    """Each expert on all scored events, best first, with the row's mean for its blanks. Verdicts rest on these."""


class Summary(Struct):
    task: TaskKind
    classes: tuple[str, ...]
    rule: str
    events: int
    learned: int
    loss: float | None
    experts: dict[str, float | None]
    baselines: dict[str, float | None]
    weights: dict[str, float]
    """At the end, for an event that every expert answers. With segments, the mean over the last tenth of events."""
    segmented: bool
    best_expert: str | None
    """In a binary task, the one with the highest average precision. Otherwise, the one with the lowest loss."""
    lowest_loss_expert: str | None
    verdict: Verdict | None
    """Against single experts: `better` only if it is so against both of those."""
    label_delay: LabelDelay
    alert_rate: float | None
    coverage: float | None
    """With intervals: the share of the labels that lie within theirs."""
    best_blend: dict[str, float]
    measures: Details
    comparisons: dict[str, GainTest]
    """The ensemble against `best_expert`, `lowest_loss_expert` if that is another, and each baseline."""
    decisions: dict[str, BandResult]
    folds: list[Fold]
    notes: list[str]


def summarise(run: Replay, scored: ScoredEvents | None, alert_rate: float | None = None) -> Summary:
    stream, diagnostics = run.stream, run.learner.diagnostics()
    alert_rate = (alert_rate or _usual_alert_rate(scored)) if scored and scored.binary else None
    details = _details(run, scored, alert_rate)
    comparisons = _comparisons(scored, details, stream.experts) if scored else {}
    weights = [expert.weight for expert in diagnostics.experts.values()]
    if segmented := bool(stream.events.segment.any()):
        weights = _recent_weights(run) or weights
    notes = list(stream.notes)
    if run.shadows:
        notes.append(f"Shadows are scored, but are in neither the ensemble nor its rivals: {', '.join(run.shadows)}.")
    if unanswered := np.count_nonzero(np.isnan(run.served.prediction[:, 0])):
        notes.append(f"{unanswered:,} events have no prediction, as no expert answered.")
    if not scored:
        notes.append("No event has both a prediction and a label that counts, so nothing is scored.")
    elif scored.known_at.min() > stream.time.max():
        notes.append("No label arrives before the last event, so none changed a prediction. Is the delay right?")
    return Summary(
        task=stream.task.kind,
        classes=stream.task.classes,
        rule=diagnostics.rule,
        events=len(stream.ids),
        learned=diagnostics.learned,
        loss=details.ensemble.loss,
        experts={name: found.loss for name, found in details.experts.items()},
        baselines={name: found.loss for name, found in details.baselines.items()},
        weights=dict(zip(stream.experts, weights, strict=True)),
        segmented=segmented,
        best_expert=stream.experts[scored.best_expert] if scored else None,
        lowest_loss_expert=stream.experts[scored.lowest_loss_expert] if scored else None,
        verdict=_verdict(comparisons) if scored else None,
        label_delay=stream.label_delay,
        alert_rate=alert_rate,
        coverage=_coverage(run, scored) if scored else None,
        best_blend=dict(zip(stream.experts, scored.blend.tolist(), strict=True)) if scored else {},
        measures=details,
        comparisons=comparisons,
        decisions=band_results(run, scored) if scored else {},
        folds=walk_forward(scored, stream.experts) if scored else [],
        notes=notes,
    )


def _usual_alert_rate(scored: ScoredEvents) -> float:
    """The lowest round rate at which a perfect model would catch every positive."""
    return next((rate for rate in ALERT_RATES if rate >= scored.truth.mean()), ALERT_RATES[-1])


def _coverage(run: Replay, scored: ScoredEvents) -> float | None:
    if run.served.lower is None or run.served.upper is None:
        return None
    lower, upper = run.served.lower[scored.rows], run.served.upper[scored.rows]
    within = ((lower <= scored.truth) & (scored.truth <= upper))[~np.isnan(lower)]
    return float(within.mean()) if within.size else None


def _recent_weights(run: Replay) -> list[float] | None:
    order = run.stream.schedule.served_order
    predicted = order[~np.isnan(run.served.prediction[order, 0])]
    recent = predicted[int(len(predicted) * (1 - RECENT_SHARE)) :]
    return run.served.weights[recent].mean(axis=0).tolist() if len(recent) else None


def _details(run: Replay, scored: ScoredEvents | None, alert_rate: float | None) -> Details:
    task, names = run.stream.task, run.stream.experts
    if not scored:
        unscored = {name: Performance() for name in names}
        return Details(Performance(), unscored, {}, unscored)
    ours = scored.losses(scored.ensemble)

    def measure(prediction: Floats, rows: Flags | slice = slice(None)) -> Performance:
        prediction = np.ascontiguousarray(prediction[rows])
        return _measure(task, prediction, scored.truth[rows], scored.weight[rows], ours[rows], alert_rate)

    answered = scored.answered.T
    filled = {names[k]: measure(scored.answers[:, k]) if answered[k].any() else Performance() for k in scored.ranking}
    return Details(
        ensemble=measure(scored.ensemble),
        experts={
            name: filled[name] if answered[k].all() else measure(scored.answers[:, k], answered[k])
            for k, name in enumerate(names)
        },
        baselines={name: measure(prediction) for name, prediction in scored.baselines.items()},
        filled=filled,
    )


def _measure(
    task: Task, prediction: Floats, truth: Floats, weight: Floats, ours: Floats, alert_rate: float | None
) -> Performance:
    if not len(truth):
        return Performance()
    total = weight.sum()
    loss = (measures.squared_error(prediction, truth) * weight).sum() / total
    found = Performance(len(truth), float(loss), float(ours.sum() / total))
    if task.kind != "regression":
        found.log_loss = measures.log_loss(prediction, truth, weight)
        found.calibration_error = measures.calibration_error(prediction, truth, weight)
    if alert_rate:
        found.average_precision = measures.average_precision(prediction, truth, weight)
        alerts = measures.alerted(prediction[:, 0], alert_rate * len(truth))
        found.recall, found.weight_caught = measures.caught(alerts, truth, weight)
    return found


def _comparisons(scored: ScoredEvents, details: Details, names: list[str]) -> dict[str, GainTest]:
    experts = {"best_expert": scored.best_expert}
    if scored.lowest_loss_expert != scored.best_expert:
        experts["lowest_loss_expert"] = scored.lowest_loss_expert
    rivals = {key: scored.answers[:, k] for key, k in experts.items()} | scored.baselines
    losses = scored.losses(scored.ensemble)
    found = {key: compare(losses, scored.losses(prediction)) for key, prediction in rivals.items()}
    if (precision := details.ensemble.average_precision) is not None:
        measured = {key: details.filled[names[k]] for key, k in experts.items()} | details.baselines
        ours = drawn_precisions(scored.ensemble, scored.truth, scored.weight)
        for key, prediction in rivals.items():
            gain = precision - (measured[key].average_precision or 0.0)
            theirs = drawn_precisions(prediction, scored.truth, scored.weight)
            found[key] = found[key].with_ranking(gain, precision_interval(gain, ours, theirs))
    return found


def _verdict(comparisons: dict[str, GainTest]) -> Verdict:
    """Take each measure from the expert that does best on it."""
    by_ranking = comparisons["best_expert"]
    by_loss = comparisons.get("lowest_loss_expert", by_ranking)
    if by_ranking.precision_gain is None or by_loss is by_ranking:
        return by_loss.verdict
    return by_loss.with_ranking(by_ranking.precision_gain, by_ranking.precision_interval).verdict
