"""A summary as sentences and tables of text, the same for the terminal and the report."""

from typing import NamedTuple

from reweigh.streams.pages.plots import moment
from reweigh.streams.pages.render import figure, percent
from reweigh.streams.replay.summary import Measures, Summary

BASELINES = {"mean": "equal weights", "hedge": "Hedge", "mlpol": "MLpol", "best_blend": "best fixed blend*"}
HINDSIGHT = "* Chosen in hindsight, which no live system has."


class Grid(NamedTuple):
    headings: list[str]
    rows: list[list[str]]


def description(summary: Summary) -> str:
    classes = f" ({', '.join(summary.classes)})" if summary.classes else ""
    return (
        f"Task: {summary.task}{classes}. {len(summary.experts):,} experts, {summary.events:,} events, "
        f"{summary.learned:,} learned. Rule: {summary.rule}."
    )


def conclusion(summary: Summary) -> str:
    against = summary.comparisons.get("best_expert")
    if not against:
        return "Nothing could be scored."
    if against.gain is None:
        return f"{summary.best_expert} makes no error at all, so no ensemble can beat it."
    size = f"{percent(abs(against.gain))} {'below' if against.gain >= 0 else 'above'}"
    meaning = {
        "better": "The gain holds across time, so it is unlikely to be chance.",
        "worse": "The shortfall holds across time, so it is unlikely to be chance.",
        "no clear difference": "That could be chance.",
        "too few labels": "There are too few labels to tell if that is chance.",
    }[against.verdict]
    return f"The ensemble's loss is {size} that of the best single expert, {summary.best_expert}. {meaning}"


def ranking(summary: Summary) -> list[str]:
    """Return the experts, best first, each judged beside the ensemble on the events that it answered."""

    def ratio(name: str) -> float:
        found = summary.measures.experts[name]
        return float("inf") if found.loss is None else found.loss / (found.ensemble_loss or 1.0)

    return sorted(summary.experts, key=ratio)


def standings(summary: Summary) -> Grid:
    """One row for the ensemble, then each baseline, then each expert by its rank."""
    details = summary.measures
    entries: list[tuple[str, Measures, float | None]] = [("ensemble", details.ensemble, None)]
    entries += [(BASELINES[name], found, None) for name, found in details.baselines.items()]
    entries += [(name, details.experts[name], summary.weights[name]) for name in ranking(summary)]
    everyone = [found for _, found, _ in entries]
    columns = {
        "": [name for name, _, _ in entries],
        "loss": [figure(found.loss) for found in everyone],
        "÷ ensemble": [_ratio(found.loss, found.ensemble_loss) for found in everyone],
    }
    if summary.task != "regression":
        columns["log loss"] = [figure(found.log_loss) for found in everyone]
        if summary.task == "binary":
            columns["average precision"] = [_fixed(found.average_precision, ".3f") for found in everyone]
        columns["calibration error"] = [_fixed(found.calibration_error, ".4f") for found in everyone]
    if any(found.events < details.ensemble.events for found in everyone):
        columns["answered"] = [f"{found.events / details.ensemble.events:.0%}" for found in everyone]
    columns["final weight"] = ["" if weight is None else f"{weight:.3f}" for _, _, weight in entries]
    return Grid(list(columns), [list(row) for row in zip(*columns.values(), strict=True)])


def comparisons(summary: Summary) -> Grid:
    names = BASELINES | {"best_expert": f"best expert* ({summary.best_expert})"}
    rows = [
        [
            names[name],
            percent(found.gain, "+"),
            " to ".join(percent(end, "+") for end in found.interval) if found.interval else "–",
            _fixed(found.p_value, ".2g"),
            found.verdict,
        ]
        for name, found in summary.comparisons.items()
    ]
    return Grid(["against", "loss saved", "95% interval", "Wilcoxon p", "the ensemble is"], rows)


def folds(summary: Summary) -> Grid:
    rows = [
        [moment(fold.start), figure(fold.loss), fold.expert, figure(fold.expert_loss), figure(fold.blend_loss)]
        for fold in summary.folds
    ]
    return Grid(["fold from", "ensemble", "best expert so far", "its loss", "best blend so far"], rows)


def _ratio(loss: float | None, ensemble_loss: float | None) -> str:
    if loss is None or not ensemble_loss:
        return "–"
    return f"{loss / ensemble_loss:.3f}" if loss < 100 * ensemble_loss else figure(loss / ensemble_loss)


def _fixed(value: float | None, style: str) -> str:
    return "–" if value is None else format(value, style)
