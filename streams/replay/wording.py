"""A summary as sentences and tables of text, the same for the terminal and the report."""

from collections.abc import Sequence
from typing import NamedTuple

from reweigh.streams.pages.plots import moment
from reweigh.streams.pages.render import figure, percent
from reweigh.streams.replay.evidence import GainTest
from reweigh.streams.replay.summary import Performance, Summary

BASELINES = {
    "mean": "equal weights",
    "hedge": "Hedge",
    "mlpol": "MLpol",
    "blend": "rule blend",
    "stacker": "logistic stacker",
    "best_blend": "best fixed blend*",
}
HINDSIGHT = "* Chosen in hindsight, which no live system has."
BANDS = "Positives caught by each decision and those above it. The other rows flag as many events, by one threshold*"
UNITS = {"day": 86400, "hour": 3600, "minute": 60, "second": 1}


class Grid(NamedTuple):
    headings: list[str]
    rows: list[list[str]]


def description(summary: Summary) -> str:
    classes = f" ({', '.join(summary.classes)})" if summary.classes else ""
    return (
        f"Task: {summary.task}{classes}. {len(summary.experts):,} experts, {summary.events:,} events, "
        f"{summary.learned:,} learned. Rule: {summary.rule}. {delay(summary)}"
    ).rstrip()


def delay(summary: Summary) -> str:
    seconds, rows = summary.label_delay.seconds, summary.label_delay.rows
    if rows is not None:
        return f"Labels are assumed to come {_count(rows, 'row')} late."
    if seconds is None:
        return ""
    unit = next((unit for unit, size in UNITS.items() if seconds >= size), "second")
    late = _count(seconds / UNITS[unit], unit)
    return (
        f"Labels are assumed to come {late} late."
        if summary.label_delay.assumed
        else f"Labels came a median of {late} late."
    )


def conclusion(summary: Summary) -> str:
    by_ranking = summary.comparisons.get("best_expert")
    if not by_ranking or not summary.verdict:
        return "Nothing could be scored."
    by_loss = summary.comparisons.get("lowest_loss_expert", by_ranking)
    if by_loss.gain is None:
        return f"{summary.lowest_loss_expert} makes no error at all, so no ensemble can beat it."
    size = f"{percent(abs(by_loss.gain))} {'below' if by_loss.gain >= 0 else 'above'}"
    meaning = {
        "better": "The gain holds across time, so it is unlikely to be chance.",
        "worse": "The shortfall holds across time, so it is unlikely to be chance.",
        "mixed": "Ranking and loss do not point the same way, so neither wins outright.",
        "no clear difference": "That could be chance.",
        "too few labels": "There are too few labels to tell if that is chance.",
    }[summary.verdict]
    if by_ranking.precision_gain is None:
        loss = f"The ensemble's loss is {size} that of the best single expert, {summary.best_expert}."
        covered = "" if summary.coverage is None else f" Its intervals hold {percent(summary.coverage)} of the labels."
        return f"{loss} {meaning}{covered} {delay(summary)}".rstrip()
    if summary.verdict in ("better", "worse") and by_loss.loss_is_clear != by_ranking.ranking_is_clear:
        clear, unclear = ("loss", "ranking") if by_loss.loss_is_clear else ("ranking", "loss")
        meaning = f"The difference in {clear} holds across time; that in {unclear} could be chance."
    loss = f"Its loss is {size} the lowest of any expert, that of {summary.lowest_loss_expert}."
    return f"{_detection(summary)} {loss} {meaning} {delay(summary)}".rstrip()


def _detection(summary: Summary) -> str:
    ours, theirs = summary.measures.ensemble, summary.measures.filled[summary.best_expert or ""]
    return (
        f"The ensemble's average precision is {ours.average_precision:.3f}, against {theirs.average_precision:.3f} for "
        f"the best detector, {summary.best_expert}. In the top {rate(summary.alert_rate)} of events it catches "
        f"{percent(ours.recall)} of the positives, against {percent(theirs.recall)}."
    )


def ranking(summary: Summary) -> list[str]:
    """Return the experts, best first."""
    return list(summary.measures.filled)


def standings_title(summary: Summary) -> str:
    details = summary.measures
    alerts = f"Recall is in the top {rate(summary.alert_rate)} of events. " if summary.alert_rate else ""
    blanks = any(found.events < details.ensemble.events for found in details.experts.values())
    return f"{alerts}Loss is the mean squared error." + " A blank counts as the mean of the other answers." * blanks


def standings(summary: Summary) -> Grid:
    """One row for the ensemble, then each baseline, then each expert by its rank. All are on the same events."""
    details, experts = summary.measures, ranking(summary)
    everyone: list[Performance] = [details.ensemble, *details.baselines.values(), *details.filled.values()]
    above = [""] * (1 + len(details.baselines))
    columns = {"": ["ensemble", *map(BASELINES.__getitem__, details.baselines), *experts]}
    if summary.task == "binary":
        columns["average precision"] = [_fixed(found.average_precision, ".3f") for found in everyone]
        columns["recall"] = [percent(found.recall) for found in everyone]
        if (caught := [percent(found.weight_caught) for found in everyone]) != columns["recall"]:
            columns["weight caught"] = caught
    columns["loss"] = [figure(found.loss) for found in everyone]
    if summary.task != "binary":
        columns["÷ ensemble"] = [_ratio(found.loss, found.ensemble_loss) for found in everyone]
    if summary.task != "regression":
        columns["log loss"] = [figure(found.log_loss) for found in everyone]
        columns["calibration error"] = [_fixed(found.calibration_error, ".4f") for found in everyone]
    answered = [details.experts[name].events / details.ensemble.events for name in experts]
    if min(answered) < 1:
        columns["answered"] = above + [f"{share:.0%}" for share in answered]
    weights = [f"{summary.weights[name]:.3f}" for name in experts]
    columns["recent weight" if summary.segmented else "final weight"] = above + weights
    return _grid(columns)


def comparisons(summary: Summary) -> Grid:
    best = "best detector" if summary.alert_rate else "best expert"
    names = BASELINES | {
        "best_expert": f"{best}* ({summary.best_expert})",
        "lowest_loss_expert": f"lowest loss* ({summary.lowest_loss_expert})",
    }
    rivals: Sequence[GainTest] = list(summary.comparisons.values())
    columns = {"against": [names[name] for name in summary.comparisons]}
    if rivals[0].precision_gain is not None:
        columns["precision gained"] = [_fixed(found.precision_gain, "+z.3f") for found in rivals]
        spans = ([f"{end:+z.3f}" for end in found.precision_interval or ()] for found in rivals)
        columns["its 95% interval"] = [" to ".join(ends) or "–" for ends in spans]
    columns |= {
        "loss saved": [percent(found.gain, "+") for found in rivals],
        "95% interval": [" to ".join(percent(end, "+") for end in found.interval or ()) or "–" for found in rivals],
    }
    if rivals[0].precision_gain is None:  # With ranking, there is no room for it in 80 columns.
        columns["Wilcoxon p"] = [_fixed(found.p_value, ".2g") for found in rivals]
    columns["the ensemble is"] = [found.verdict for found in rivals]
    return _grid(columns)


def bands(summary: Summary) -> Grid:
    results = summary.decisions
    columns = {"": ["decisions", "ensemble", *next(iter(results.values())).experts]}
    for place, (name, band) in enumerate(results.items()):
        heading = f"{'+' * bool(place)}{name} ({rate(band.rate)})"
        catches = [band.ensemble, band.hindsight, *band.experts.values()]
        columns[heading] = [f"{catch.positives:,.0f} ({percent(catch.recall)})" for catch in catches]
        if any(percent(catch.weight_caught) != percent(catch.recall) for catch in catches):
            columns[f"{name}: weight caught"] = [percent(catch.weight_caught) for catch in catches]
    return _grid(columns)


def folds(summary: Summary) -> Grid:
    rows = [
        [moment(fold.start), figure(fold.loss), fold.expert, figure(fold.expert_loss), figure(fold.blend_loss)]
        for fold in summary.folds
    ]
    return Grid(["fold from", "ensemble", "lowest loss so far", "its loss", "best blend so far"], rows)


def _ratio(loss: float | None, ensemble_loss: float | None) -> str:
    if loss is None or not ensemble_loss:
        return "–"
    return f"{loss / ensemble_loss:.3f}" if loss < 100 * ensemble_loss else figure(loss / ensemble_loss)


def _fixed(value: float | None, style: str) -> str:
    return "–" if value is None else format(value, style)


def _grid(columns: dict[str, list[str]]) -> Grid:
    return Grid(list(columns), [list(row) for row in zip(*columns.values(), strict=True)])


def rate(share: float | None) -> str:
    return f"{100 * (share or 0):.3g}%"


def _count(number: float, unit: str) -> str:
    written = f"{number:,.0f}" if number >= 100 else f"{number:.3g}"
    return f"{written} {unit}{'' if written == '1' else 's'}"
