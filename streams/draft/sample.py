"""What a sample file suggests for a config."""

import math
import re
from datetime import timedelta
from pathlib import Path

import numpy as np

from reweigh.experts.errors import UsageError
from reweigh.experts.learning.steps import Floats
from reweigh.experts.settings import SECONDS_PER
from reweigh.experts.task import Task, TaskKind
from reweigh.streams.config import EventSettings
from reweigh.streams.draft.text import Draft
from reweigh.streams.files.answers import Experts, infer, off_scale, read_answers
from reweigh.streams.files.log import WITHDRAWN, Log, Roles, find_roles, read_log, refuse_any
from reweigh.streams.files.spelling import BLANKS
from reweigh.streams.files.table import Table, open_table

TIME_NAMES = ("time", "timestamp", "event_time", "created_at", "datetime", "date", "ts")
ID_NAME = re.compile(r"(?i:[\s_.-]id)$|[a-z]I[dD]$")
SCORE_NAME = re.compile(r"score|risk|prob|percent|pct", re.IGNORECASE)
NEARLY_ALL = 0.95
FEWEST_LABELS = 30
CENTURY = 36500 * SECONDS_PER["d"]


def draft_from(path: Path, name: str, kind: TaskKind | None) -> Draft:
    with open_table(path) as table:
        time = next(filter(None, map(table.find, TIME_NAMES)), "time")
        roles = find_roles(table, EventSettings(id=_id_column(table), time=time, segment="segment"))
        task, candidates = _task(table, roles, kind)
        log = read_log(table, roles, task)
        if roles.time and not np.isnan(log.time).all():
            untimed = log.is_event & np.isnan(log.time)
            refuse_any(table, roles.time, untimed, "is no time; fill it in, or remove the row if it is no event")
        delay = _longest_delay(log)
        draft = Draft(name, task, id=roles.id, time=roles.time, segment=roles.segment, ttl=_ttl(delay))
        for expert, columns in candidates.items():
            if not ID_NAME.search(expert):
                _place(draft, expert, read_answers(table, task, columns), log if roles.label else None)
    if task.kind == "binary" and (log.label == 1).any() and not (log.label == 0).any():
        draft.silence = "negative"
        draft.notes.append("Every label is positive, so an event with none by its ttl is taken to be negative.")
    if draft.features:
        names = ", ".join(map(repr, draft.features[:20])) + (", …" if draft.features[20:] else "")
        draft.notes.append(f"Off the label's scale, so not experts: {names}.")
    if not draft.experts:
        draft.notes.append("No column holds answers, so the config expects a function score in models.py.")
    if not roles.id:
        draft.notes.append("No column is an id; events need one. Name its field in events.id.")
    if not roles.label:
        draft.notes.append("No column is called label, which replay needs; check the task.")
    if draft.ttl:
        draft.notes.append(f"The slowest label took {timedelta(seconds=round(delay))}; the ttl allows twice that.")
    else:
        draft.notes.append("The sample does not say when labels arrived, so the ttl is a guess.")
    return draft


def _id_column(table: Table) -> str:
    """Failing a column called id, the first such as `transaction_id` with a different value in each row."""
    if table.find("id"):
        return "id"
    named = filter(ID_NAME.search, table.columns)
    return next((column for column in named if len(set(table.texts(column)) - {None}) == table.rows), "id")


def _task(table: Table, roles: Roles, kind: TaskKind | None) -> tuple[Task, Experts]:
    """Unlike a log for replay, a sample may hold features beside answers or in their place, and no labels."""
    numeric = [column for column in table.columns if column not in roles and table.kind(column) == "number"]
    if not roles.label:
        if kind == "multiclass":
            raise UsageError(f"{table.path} has no column 'label' to take the classes from; give the truth that name")
        return Task(kind or "binary"), {column: [column] for column in numeric}
    words = sorted({text for text in table.texts(roles.label) if text and text.lower() not in (*BLANKS, WITHDRAWN)})
    textual = table.kind(roles.label) == "text"
    splits = (column.rpartition(":" if ":" in column or not textual else ".") for column in numeric)
    by_class = [expert.strip() for expert, _, last in splits if expert and last.strip() in words]
    if not by_class and (kind == "multiclass" or (kind is None and textual and len(words) > 2)):
        return Task("multiclass", tuple(words)), {}
    return infer(table, roles, by_class, kind)


def _place(draft: Draft, name: str, answers: Floats, log: Log | None) -> None:
    """File a column under experts or features. In doubt it is a feature, as the user can say otherwise."""
    values = answers[np.isfinite(answers)]
    if draft.task.kind == "regression":
        is_expert = log is None or not (off_scale(answers, log.label, draft.task) or _misses(answers, log.label))
    else:
        is_expert = bool(np.count_nonzero((values >= 0) & (values <= 1)) >= NEARLY_ALL * values.size)
        # Where no column is called label, one of zeros and ones may well be the truth.
        is_expert = is_expert and (log is not None or not np.isin(values, (0, 1)).all())
    (draft.experts if is_expert else draft.features).append(name)
    if not is_expert and draft.task.kind == "binary" and SCORE_NAME.search(name) and 1 < values.max(initial=0) <= 100:
        draft.scores.append(name)


def _misses(answers: Floats, labels: Floats) -> bool:
    """Say whether a column lies away from the labels and forecasts them worse than a constant, as an hour would."""
    both = np.isfinite(answers) & np.isfinite(labels)
    if np.count_nonzero(both) < FEWEST_LABELS:
        return False
    answers, labels = answers[both], labels[both]
    low, middle, high = np.quantile(labels, [0.25, 0.5, 0.75])
    away = low < high and not low <= np.median(answers) <= high
    return bool(away and np.abs(answers - labels).mean() > np.abs(middle - labels).mean())


def _longest_delay(log: Log) -> float:
    first: dict[str, float] = {}
    for row in np.flatnonzero(log.is_event):
        first.setdefault(log.ids[row], log.time[row])
    delays = [log.label_time[row] - first.get(log.ids[row], math.nan) for row in np.flatnonzero(log.has_label)]
    return min(max((delay for delay in delays if delay > 0), default=0.0), CENTURY)


def _ttl(delay: float) -> str | None:
    """Twice the longest delay, as a sample misses the labels that were slowest to come."""
    seconds = 2 * delay
    if not seconds:
        return None
    unit = next((unit for unit in "dh" if seconds >= SECONDS_PER[unit]), "m")
    return f"{math.ceil(seconds / SECONDS_PER[unit])}{unit}"
