"""What the columns id, time, segment, label, label_time and label_weight say of each row."""

import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reweigh.experts.learning.steps import Floats
from reweigh.experts.segment import segment_hash
from reweigh.experts.task import Task
from reweigh.streams.config import EventSettings
from reweigh.streams.core.codecs.values import MAX_ID_BYTES, MAX_MAGNITUDE, MAX_WEIGHT
from reweigh.streams.files.spelling import BLANKS
from reweigh.streams.files.table import Flags, Positions, Table

WITHDRAWN = "withdrawn"


class Roles(NamedTuple):
    """The column that plays each part, if the file has one."""

    id: str | None
    time: str | None
    segment: str | None
    label: str | None
    label_time: str | None
    label_weight: str | None


def find_roles(table: Table, events: EventSettings | None = None) -> Roles:
    """With a config, its `[events]` names the first three."""
    names = (events.id, events.time, events.segment) if events else Roles._fields[:3]
    return Roles(*(table.find(name) if name else None for name in (*names, *Roles._fields[3:])))


@dataclass(frozen=True)
class Log:
    """One entry per row, in the file's order. A row is an event, a label for its id, or both."""

    ids: list[str]
    """As written. Row numbers, from 0, if the file has none."""
    is_event: Flags
    """False where a row has a label_time, and no time or other numbers: it brings only a label."""
    time: Floats
    segment: NDArray[np.uint64]
    label: Floats
    """Shape (rows, outputs): a number or a class's position. NaN where no label came, or it is withdrawn."""
    withdrawn: Flags
    label_time: Floats
    label_weight: Floats

    @property
    def has_label(self) -> Flags:
        return self.withdrawn | ~np.isnan(self.label[:, 0])

    def in_time_order(self) -> Positions:
        """Sort the rows. Ties keep the file's order, or its reverse if the file is newest first."""
        time = np.where(self.is_event, self.time, self.label_time)
        rows = np.arange(len(time))
        gaps = np.diff(self.time[self.is_event])
        if (gaps <= 0).all() and (gaps < 0).any():
            rows = rows[::-1]
        return rows[np.argsort(time[rows], kind="stable")]


def read_log(table: Table, roles: Roles, task: Task) -> Log:
    ids = _ids(table, roles.id) if roles.id else list(map(str, range(table.rows)))
    never = np.full(table.rows, np.nan)
    time = table.times(roles.time) if roles.time else never
    label_time = table.times(roles.label_time) if roles.label_time else never
    label, withdrawn = np.full((table.rows, task.outputs), np.nan), np.zeros(table.rows, dtype=bool)
    if roles.label:
        if WITHDRAWN not in task.classes:
            withdrawn = table.says(roles.label, WITHDRAWN)
        label = _labels(table, roles.label, task, withdrawn)
        if roles.label_time:
            withdrawn |= _retractions(ids, label, label_time, table.says(roles.label, "null"))
    is_event = ~_only_labels(table, roles, np.isnan(time) & ~np.isnan(label_time))
    if roles.time and not np.isnan(time).all():
        refuse_any(table, roles.time, is_event & np.isnan(time), "is no time; fill it in, or remove the row")
    return Log(
        ids=ids,
        is_event=is_event,
        time=time,
        segment=_segments(table, roles.segment) if roles.segment else np.zeros(table.rows, dtype=np.uint64),
        label=label,
        withdrawn=withdrawn,
        label_time=label_time,
        label_weight=_weights(table, roles.label_weight) if roles.label_weight else np.ones(table.rows),
    )


def refuse_any(table: Table, column: str, faults: Flags, problem: str) -> None:
    if faults.any():
        raise table.error(column, int(faults.argmax()), problem)


def _ids(table: Table, column: str) -> list[str]:
    ids = [text or "" for text in table.texts(column)]
    sizes = np.fromiter(map(len, map(str.encode, ids)), np.intp, len(ids))
    refuse_any(table, column, (sizes == 0) | (sizes > MAX_ID_BYTES), f"is no id; write 1 to {MAX_ID_BYTES} bytes")
    return ids


def _only_labels(table: Table, roles: Roles, untimed: Flags) -> Flags:
    if not roles.time or not untimed.any():
        return np.zeros(table.rows, dtype=bool)
    numeric = [column for column in table.columns if column not in roles and table.kind(column) in ("number", "list")]
    return untimed & table.blank(numeric)


def _retractions(ids: list[str], label: Floats, label_time: Floats, null: Flags) -> Flags:
    """Find the nulls that follow a label for their id. Any other null is how an export wrote a blank."""
    blank = np.isnan(label[:, 0])
    retractions = null & blank & ~np.isnan(label_time)
    if retractions.any():
        first: dict[str, float] = {}
        for row in np.flatnonzero(~blank):
            first[ids[row]] = min(first.get(ids[row], np.inf), label_time[row])
        retractions &= label_time > np.array([first.get(name, np.inf) for name in ids])
    return retractions


def _segments(table: Table, column: str) -> NDArray[np.uint64]:
    texts = table.texts(column)
    hashes = {text: segment_hash(_as_sent(text)) for text in set(texts)}
    return np.fromiter(map(hashes.__getitem__, texts), np.uint64, len(texts))


def _as_sent(text: str | None) -> object:
    """Read a cell as the service would find it in JSON, so that saved state knows its segments there."""
    return {"true": True, "false": False}.get(text or "", re.sub(r"^(-?\d+)\.0$", r"\1", text or ""))


def _weights(table: Table, column: str) -> Floats:
    weights = table.numbers(column)
    refuse_any(table, column, (weights < 0) | (weights > MAX_WEIGHT), f"is no weight; write 0 to {MAX_WEIGHT:g}")
    return np.nan_to_num(weights, nan=1.0)


def _labels(table: Table, column: str, task: Task, withdrawn: Flags) -> Floats:
    if task.classes:
        return _classes(table, column, task, withdrawn)[:, None]
    if task.outputs > 1:
        labels = table.vectors(column, task.outputs, skip=withdrawn)
    else:
        labels = table.numbers(column, skip=withdrawn)[:, None]
    if task.kind == "binary":
        impossible = ~np.isnan(labels) & (labels != 0) & (labels != 1)
        refuse_any(table, column, impossible[:, 0], "is not a binary label; write 0, 1, false or true")
    refuse_any(table, column, np.abs(labels).max(axis=1) > MAX_MAGNITUDE, f"is beyond ±{MAX_MAGNITUDE:g}; correct it")
    return labels


def _classes(table: Table, column: str, task: Task, withdrawn: Flags) -> Floats:
    exact = {name: float(position) for position, name in enumerate(task.classes)}
    # A column of integers with blanks in it comes out of pandas as 1.0, 2.0.
    loose = dict.fromkeys(("", *BLANKS), np.nan) | {
        name.casefold() + tail: position for name, position in exact.items() for tail in ("", ".0")
    }
    texts = table.texts(column)
    positions = {text: exact.get(text or "", loose.get((text or "").casefold(), -1.0)) for text in set(texts)}
    labels = np.fromiter(map(positions.__getitem__, texts), np.float64, len(texts))
    labels[withdrawn] = np.nan
    refuse_any(table, column, labels < 0, f"is not one of the classes {list(task.classes[:20])}; correct it")
    return labels
