"""What a replay found, as plain values. `--json` prints them as they are."""

import numpy as np
from msgspec import Struct

from reweigh.experts.learning.steps import Floats
from reweigh.experts.task import Task, TaskKind
from reweigh.streams.files.table import Flags
from reweigh.streams.replay import measures
from reweigh.streams.replay.evidence import Comparison, Fold, compare, walk_forward
from reweigh.streams.replay.run import Run
from reweigh.streams.replay.scored import Scored


class Measures(Struct):
    """Over the scored events that it answered."""

    events: int = 0
    loss: float | None = None
    ensemble_loss: float | None = None
    """On the same events."""
    log_loss: float | None = None
    average_precision: float | None = None
    calibration_error: float | None = None


class Details(Struct):
    ensemble: Measures
    experts: dict[str, Measures]
    baselines: dict[str, Measures]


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
    """At the end, for an event with no segment that every expert answers."""
    best_expert: str | None
    best_blend: dict[str, float]
    measures: Details
    comparisons: dict[str, Comparison]
    """The ensemble against `best_expert` and each baseline."""
    folds: list[Fold]
    notes: list[str]


def summarise(run: Run, scored: Scored | None) -> Summary:
    stream, diagnostics = run.stream, run.learner.diagnostics()
    details = _details(run, scored)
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
        weights={name: expert.weight for name, expert in diagnostics.experts.items()},
        best_expert=stream.experts[scored.best_expert] if scored else None,
        best_blend=dict(zip(stream.experts, scored.blend.tolist(), strict=True)) if scored else {},
        measures=details,
        comparisons=_comparisons(scored) if scored else {},
        folds=walk_forward(scored, stream.experts) if scored else [],
        notes=notes,
    )


def _details(run: Run, scored: Scored | None) -> Details:
    task, experts = run.stream.task, run.stream.experts
    if not scored:
        return Details(Measures(), {name: Measures() for name in experts}, {})
    ours = scored.losses(scored.ensemble)

    def measure(prediction: Floats, answered: Flags | None = None) -> Measures:
        rows = slice(None) if answered is None or answered.all() else answered
        return _measure(
            task, np.ascontiguousarray(prediction[rows]), scored.truth[rows], scored.weight[rows], ours[rows]
        )

    return Details(
        ensemble=measure(scored.ensemble),
        experts={name: measure(scored.answers[:, k], scored.answered[:, k]) for k, name in enumerate(experts)},
        baselines={name: measure(prediction) for name, prediction in scored.baselines.items()},
    )


def _measure(task: Task, prediction: Floats, truth: Floats, weight: Floats, ours: Floats) -> Measures:
    if not len(truth):
        return Measures()
    total = weight.sum()
    loss = (measures.squared_error(prediction, truth) * weight).sum() / total
    found = Measures(len(truth), float(loss), float(ours.sum() / total))
    if task.kind != "regression":
        found.log_loss = measures.log_loss(prediction, truth, weight)
        found.calibration_error = measures.calibration_error(prediction, truth, weight)
    if task.kind == "binary":
        found.average_precision = measures.average_precision(prediction, truth, weight)
    return found


def _comparisons(scored: Scored) -> dict[str, Comparison]:
    ours = scored.losses(scored.ensemble)
    rivals = {"best_expert": scored.answers[:, scored.best_expert], **scored.baselines}
    return {name: compare(ours, scored.losses(prediction)) for name, prediction in rivals.items()}
