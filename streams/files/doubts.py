"""Numeric columns that are probably no model's answers, and layouts that would be misread.

None of these tests decides anything. Each makes the command stop and ask, or `init` leave a column out of its draft.
"""

import re
from collections.abc import Iterator
from itertools import product

import numpy as np

from reweigh.experts.errors import UsageError
from reweigh.experts.learning.settings import MAX_EXPERTS
from reweigh.experts.learning.steps import Flags, Floats
from reweigh.experts.task import Task
from reweigh.streams.files.log import Log
from reweigh.streams.files.options import Ambiguous
from reweigh.streams.files.source import MADE_AT, MADE_FOR, LogSource
from reweigh.streams.files.table import are_spreadsheet_days, plain

MOSTLY = 0.55
"""A little over half, so that a model which breaks half-way through a file is still an expert."""
FAR_RANGES = 5
FAR_SMALLER = 100
FEWEST_ROWS = 20
"""With fewer, columns are alike by chance."""
SAMPLE_ROWS = 2000
ROUNDING = 0.011
LONGEST_HORIZON = 20 * 365 * 86400
"""A cutoff that is a threshold, such as 0.5, reads as a time in 1970."""

ID_NAME = re.compile(r"(?i:(^|[\s_.-])id)$|[a-z]I[dD]$")
OTHER_NAME = re.compile(
    r"index|idx|identifier|row(num(ber)?)?|fold|horizon|step|leadtime|(sample)?weight|amount|threshold|quantile|"
    r"year|quarter|month|week|day|hour|weekday|dayofweek|time(stamp)?|cutoff|label|y|ytrue|target|actuals?|truth|"
    r"(is)?(fraud|chargeback)|.*ratio|sigma|(additive|multiplicative)terms|[\d.]+%"
)
DETAIL = re.compile(
    r"[_.:-]?((q|ql|p|quantile)[_.-]?0?\.?\d+|0\.\d+|\d+%|s[de]|std(dev|err)?|var|(abs_?)?err(or)?|resid(ual)?)"
)
"""What follows a forecast's name in the name of its quantile, spread or error."""
LOWER, UPPER = (
    re.compile(rf"(?<![a-z])({words})(?![a-z])|({end})(bound)?$", re.IGNORECASE)
    for words, end in (("l|lo|low|lower|lwr|lb|lcl|min", "lower"), ("u|hi|high|upper|upr|ub|ucl|max", "upper"))
)
CLASS_0_NAME = re.compile(r"(?<![\d.])0$|(?<![a-z])(neg(ative)?|no|false|legit|normal)$", re.IGNORECASE)
EXPERT_NAME = re.compile(r"model|expert|method|algorithm|forecaster|variable|team", re.IGNORECASE)


def doubts(answers: dict[str, Floats], labels: Floats, task: Task) -> dict[str, str]:
    """Say why each doubtful column looks like no expert. Arrays have one row for each event."""
    found = {name: "is mostly far off the label's scale" for name in answers if off_scale(answers[name], labels, task)}
    if task.width == 1:
        columns, truth = {name: values[:, 0] for name, values in answers.items()}, labels[:, 0]
        found |= {name: "is not named like a model" for name in columns if _named_otherwise(name)}
        found |= {name: why for name in columns if (why := _alone(name, columns[name], truth, task))}
        stride = max(1, len(truth) // SAMPLE_ROWS)
        sample = {name: values[::stride] for name, values in columns.items()}
        found = dict(_errors(columns, truth)) | found | dict(_companions(sample))
        if task.kind == "binary":
            found = dict(_decisions(columns)) | found | dict(_other_classes(sample, columns, truth))
    return {name: found[name] for name in answers if name in found}


def off_scale(answers: Floats, labels: Floats, task: Task) -> bool:
    """Say whether most answers could not be meant as predictions of these labels."""
    answers, labels = answers[np.isfinite(answers)], labels[np.isfinite(labels)]
    if task.kind != "regression":
        return bool(np.count_nonzero((answers < -ROUNDING) | (answers > 1 + ROUNDING)) > MOSTLY * answers.size)
    if not labels.size:
        return False
    low, high = np.quantile(labels, [0.01, 0.99])
    reach = FAR_RANGES * ((high - low) or np.ptp(labels) or abs(high) or np.inf)
    # Zero is a forecast on any scale, but the hour of the day is no forecast of a load in the thousands.
    tiny = (answers != 0) & (np.abs(answers) * FAR_SMALLER < np.quantile(np.abs(labels), 0.05))
    far = (answers < low - reach) | (answers > high + reach) | tiny
    return bool(np.count_nonzero(far) > MOSTLY * answers.size)


def check_wide(source: LogSource, numeric: list[str]) -> None:
    """Refuse a table in which a column of text tells apart rows that are otherwise the same event."""
    table, roles = source.table, source.roles
    texts = [column for column in source.spare_columns if table.kind(column) == "text" or EXPERT_NAME.search(column)]
    keys = [column for column in roles if column and table.find(column)]
    if len(numeric) == 1 and roles.id and table.count_distinct([roles.id]) == table.rows:
        keys.remove(roles.id)  # A long table from a database has an id for each row.
    if source.long_experts or not texts or not keys or table.rows < 1.5 * (events := table.count_distinct(keys)):
        return
    # In a table of many series, rows at one time have different labels. In a long table they never do.
    unlabelled = [column for column in keys if column != roles.label]
    one_label = keys != unlabelled != [] and table.count_distinct(unlabelled) == events
    for column in sorted(texts, key=lambda column: not EXPERT_NAME.search(column))[:20]:
        names = table.count_distinct([column])
        filled = table.count_distinct([*keys, column])
        few_columns = len(numeric) <= 3 or "value" in numeric
        named = EXPERT_NAME.search(column) and filled >= 1.5 * events and (roles.id or few_columns)
        parts_rows = 1 < names <= min(MAX_EXPERTS, events) and filled >= 0.9 * table.rows
        complete = keys in (unlabelled, [roles.label]) and filled >= 0.75 * events * names
        if named or (parts_rows and (one_label or complete)):
            answer = source.guess("answer", ("value", "score", "prediction", "forecast", "yhat")) or numeric[-1]
            problem = f"{table.path} seems to have a row for each {column!r} and event, not a column for each expert"
            raise Ambiguous(f"{problem}; give --long, or --experts if it has not", "--long", f"{column},{answer}")


def check_horizon(source: LogSource, log: Log, task: Task, delay: float) -> None:
    """Refuse to let a forecast learn from labels that came after it was made."""
    table, roles = source.table, source.roles
    # Beside a payment, an issue date is the card's.
    made = tuple(name for name in MADE_AT if task.kind == "regression" or not name.startswith("issue"))
    for names, sign in ((made, 1), (MADE_FOR, -1)):
        column = source.guess("time", names)
        if not column or column in roles or not roles.time or source.options.delay_rows is not None:
            continue
        try:
            horizon = sign * (log.time[: table.rows] - table.times(column))
        except Ambiguous:
            raise
        except UsageError:
            continue  # It holds no times: an origin may be an airport.
        delays = np.nan_to_num(log.label_time - log.time, nan=delay)[: table.rows]
        if ((horizon > delays) & (horizon < LONGEST_HORIZON)).any():
            made_at, made_for = (column, roles.time)[::sign]
            segment = not roles.segment and source.guess("segment")
            raise Ambiguous(
                f"{table.path}: forecasts were made at {made_at!r} for {made_for!r}, so they would be weighed by "
                "labels that were not yet known",
                *("--time", made_at, "--label-time", made_for, *(("--segment", segment) if segment else ())),
            )


def check_day_numbers(source: LogSource, log: Log, delay: float) -> None:
    """Whole numbers in a spreadsheet's range of days pass for seconds, unless no label would then arrive in time."""
    times, column = log.time[log.is_event], source.roles.time
    if column and len(times) >= FEWEST_ROWS and delay > np.ptp(times) and are_spreadsheet_days(times):
        raise source.table.error(column, int(log.is_event.argmax()), "looks like a spreadsheet's day; write ISO 8601")


def check_ids(source: LogSource, log: Log, events: int) -> None:
    """Refuse ids that leave only this many events of far more rows, each at a time of its own."""
    if source.roles.id and np.count_nonzero(log.is_event) > (many := max(3 * events, FEWEST_ROWS)):
        rows = np.flatnonzero(log.is_event).tolist()
        if len({(log.ids[row], log.time[row]) for row in rows}) > many:
            raise UsageError(
                f"{source.table.path}: each value of {source.roles.id!r} comes at many times, so it names a series "
                "and not an event; give it as --segment, and not as --id"
            )


def _named_otherwise(name: str) -> bool:
    return bool(ID_NAME.search(name) or OTHER_NAME.fullmatch(plain(name)))


def _alone(name: str, values: Floats, truth: Floats, task: Task) -> str | None:
    given = values[np.isfinite(values)]
    if task.kind == "binary" and _marks_one_class(np.isfinite(values), truth):
        return "gives the label away"
    if len(given) < FEWEST_ROWS or not np.ptp(given):
        return None
    whole = bool((given == np.round(given)).all())
    if whole and given.min() in (0, 1) and np.ptp(given) == len(given) - 1 == len(np.unique(given)) - 1:
        return "numbers the rows"
    both = np.isfinite(values) & np.isfinite(truth)
    values, truth = values[both], truth[both]
    if len(truth) < FEWEST_ROWS or not np.ptp(truth):
        return None
    if task.kind == "binary":
        # A chargeback's flag or amount is zero on every good payment. No model is that sure.
        for marked in (values != 0, values != 1):
            copy = (marked == truth).all() or (marked.sum() >= FEWEST_ROWS and truth[marked].all())
            if copy and np.count_nonzero(truth == 0) >= FEWEST_ROWS / 4:
                return "gives the label away"
        if CLASS_0_NAME.search(name) and _correlation(values, truth) < -3 / np.sqrt(len(truth)):
            return "seems to be the probability of 0"
        counted = whole and (given.min() < 0 or given.max() > 1)
        return "holds counts or codes, or is on another scale" if counted else None
    if np.isclose(values, truth)[truth != np.median(truth)].mean() > 0.99:
        return "gives the label away"
    low, high = np.quantile(truth, [0.01, 0.99])
    margin = max(high - low, abs(np.median(truth)) / 4)  # A forecast with a bias is still a forecast.
    apart = np.mean((values >= low - margin) & (values <= high + margin)) < 0.25
    coded = whole and len(np.unique(given)) <= 60 and np.mean(truth == np.round(truth)) < 0.5
    return "does not follow the label" if (apart or coded) and _correlation(values, truth) < 0.5 else None


def _marks_one_class(filled: Flags, truth: Floats) -> bool:
    """Say whether a column is filled in for the positives alone, as a chargeback's amount may be."""
    few = FEWEST_ROWS / 4
    return bool(not filled[truth == 0].any() and filled[truth == 1].sum() >= few and (truth == 0).sum() >= FEWEST_ROWS)


def _errors(columns: dict[str, Floats], truth: Floats) -> Iterator[tuple[str, str]]:
    """Find the columns that are another's error, plain or squared. They are made from the label, and so leak it."""
    known = np.flatnonzero(np.isfinite(truth))
    if len(known) < FEWEST_ROWS or not np.ptp(truth[known]):
        return
    # Both ends are needed: where the label is 0, an answer is its own error.
    rows = known[np.argsort(truth[known])][np.r_[:FEWEST_ROWS, -FEWEST_ROWS:0]]
    table = np.ma.masked_invalid([values[rows] for values in columns.values()])
    names, errors = list(columns), abs(table - truth[rows])
    sizes = errors.mean(axis=1)
    for (place, name), power in product(enumerate(names), (1, 2)):
        if len(np.unique(errors[place].compressed().round(9))) < FEWEST_ROWS / 4:
            continue  # An answer of 0.1 or 0.9 errs by 0.1, and so may a constant expert answer.
        gaps = abs(abs(table) - errors[place] ** power)
        alike = (gaps.max(axis=1) < 0.02 * sizes[place] ** power) & (gaps.count(axis=1) > 1.5 * FEWEST_ROWS)
        # The answer is its error's error too, but lies nearer to the label.
        for other in np.flatnonzero(np.ma.filled(alike & (sizes > sizes[place]), False)):
            yield names[other], f"is the error of {name!r}"


def _companions(columns: dict[str, Floats]) -> Iterator[tuple[str, str]]:
    """Find interval bounds, and the quantiles, spreads and errors that come with a forecast."""
    bounds = [[name for name in columns if pattern.search(name)] for pattern in (LOWER, UPPER)]
    for lower, upper in product(*bounds):
        paired = LOWER.sub("", lower) == UPPER.sub("", upper)
        if paired and lower != upper and not (columns[lower] > columns[upper]).any():
            yield from ((name, "is an interval's bound") for name in (lower, upper))
    centred = any(plain(name) in ("mean", "median") for name in columns)
    for name in columns:
        stems = [name[:end] for end in range(1, len(name)) if name[:end] in columns] + [""] * centred
        if any(DETAIL.fullmatch(name.removeprefix(stem).lower()) for stem in stems):
            yield name, "is a forecast's quantile, spread or error"


def _other_classes(sample: dict[str, Floats], columns: dict[str, Floats], truth: Floats) -> Iterator[tuple[str, str]]:
    """Of two columns that sum to 1, the one that falls as the label rises is the probability of 0."""
    names = [name for name, values in sample.items() if len(np.unique(values[np.isfinite(values)])) > 2]
    table = np.array([sample[name] for name in names])
    for place, name in enumerate(names):
        gaps = np.abs(table[place] + table[:place] - 1)
        for other in np.flatnonzero(~(gaps > ROUNDING).any(axis=1) & (np.isfinite(gaps).sum(axis=1) > 2)):
            kept, dropped = (names[other], name) if _correlation(columns[name], truth) < 0 else (name, names[other])
            yield dropped, f"is 1 minus {kept!r}"


def _decisions(columns: dict[str, Floats]) -> Iterator[tuple[str, str]]:
    """Find the columns of 0 and 1 that are another column cut at a threshold."""
    flags = [name for name, values in columns.items() if ((values == 0) | (values == 1) | np.isnan(values)).all()]
    for name in flags:
        above, below = np.flatnonzero(columns[name] == 1), np.flatnonzero(columns[name] == 0)
        if min(len(above), len(below)) >= FEWEST_ROWS / 4 and len(above) + len(below) >= FEWEST_ROWS:
            for other in (other for other in columns if other not in flags):
                top = np.nanmax(columns[other][below], initial=-1)
                if 0 <= top <= np.nanmin(columns[other][above], initial=2) <= 1:
                    yield name, f"is {other!r} cut at about {top:.2g}"


def _correlation(values: Floats, truth: Floats) -> float:
    both = np.isfinite(values) & np.isfinite(truth)
    varied = both.any() and np.ptp(values[both]) and np.ptp(truth[both])
    return float(np.corrcoef(values[both], truth[both])[0, 1]) if varied else 0.0
