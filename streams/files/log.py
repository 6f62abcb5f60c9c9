"""What the columns id, time, segment, label, label_time and label_weight say of each row."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from reweigh.experts.errors import UsageError
from reweigh.experts.learning.steps import Flags, Floats
from reweigh.experts.segment import segment_hash
from reweigh.experts.spelling import code_of, without_point
from reweigh.experts.task import Task
from reweigh.streams.core.codecs.values import MAX_ID_BYTES, MAX_WEIGHT
from reweigh.streams.files.labels import read_labels
from reweigh.streams.files.options import Ambiguous, listed
from reweigh.streams.files.source import TIME_NAMES, LogSource
from reweigh.streams.files.table import FileTable, Positions

ROUNDED_ID = re.compile(r"\d[.,]\d+E\+\d\d", re.IGNORECASE)


@dataclass(frozen=True)
class Log:
    """One entry per row, in the file's order. A row is an event, a label for its id, or both.

    The rows of a labels file are joined to their events. Corrections, and labels with no event, follow as extra rows.
    """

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
    label_rows: Positions | None = None
    """The row of the labels' table that each label is from."""
    notes: list[str] = field(default_factory=list)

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


def read_log(source: LogSource, task: Task) -> Log:
    table, roles = source.table, source.roles
    ids = _ids(table, roles.id) if roles.id else list(map(str, range(table.rows)))
    time = np.full(table.rows, np.nan)
    if source.options.delay_rows is not None:
        time = np.arange(table.rows, dtype=np.float64)
    elif roles.time:
        time = table.times(roles.time)
    segment = _segments(table, roles.segment) if roles.segment else np.zeros(table.rows, dtype=np.uint64)
    label, withdrawn = read_labels(source, task)
    label_rows, notes = np.arange(table.rows), []
    if source.labels is not table:
        label_rows, extra_ids, note = _join(source, ids, label)
        ids, notes = ids + extra_ids, [note]

    def joined(values: NDArray[Any], blank: float, holder: FileTable = source.labels) -> NDArray[Any]:
        rows = label_rows if holder is source.labels else np.r_[: table.rows, [-1] * (len(ids) - table.rows)]
        return np.concatenate([values, np.full((1, *values.shape[1:]), blank, values.dtype)])[rows.astype(np.intp)]

    label, withdrawn = joined(label, np.nan), joined(withdrawn, False)
    label_time, label_weight = np.full(len(ids), np.nan), np.ones(len(ids))
    if column := roles.label_weight:
        label_weight = joined(_weights(source.holder(column), column), 1.0, source.holder(column))
    if (column := roles.label_time) and source.options.delay_rows is None:
        label_time = joined(source.holder(column).times(column), np.nan, source.holder(column))
        if roles.label:
            withdrawn |= _retractions(ids, label, label_time, joined(source.labels.says(roles.label, "null"), False))
    is_event = ~_only_labels(source, np.isnan(time) & ~np.isnan(label_time[: table.rows]))
    if roles.time and not np.isnan(time).all():
        table.refuse(roles.time, is_event & np.isnan(time), "is no time; fill it in, or remove the row")
    return Log(
        ids=ids,
        is_event=joined(is_event, False, table),
        time=joined(time, np.nan, table),
        segment=joined(segment, 0, table),
        label=label,
        withdrawn=withdrawn,
        label_time=label_time,
        label_weight=label_weight,
        label_rows=label_rows,
        notes=notes,
    )


def _join(source: LogSource, ids: list[str], label: Floats) -> tuple[Positions, list[str], str]:
    """Return the labels file's row for each row of the log, or -1; the ids of the extra rows; and what was done."""
    table, labels, roles = source.table, source.labels, source.roles
    ours: Sequence[Hashable] = ids
    if source.label_id:
        keys, theirs = [source.label_id], cast(Sequence[Hashable], _ids(labels, source.label_id))
    else:
        keys, ours, theirs = _shared_keys(source)
    first = {key: row for row, key in reversed(list(enumerate(theirs)))}
    rows = np.fromiter((first.get(key, -1) for key in ours), np.intp, table.rows)
    if (rows < 0).all():
        raise UsageError(f"no row of {labels.path} has the same {listed(keys)} as one of {table.path}; check --id")
    extra = np.setdiff1d(np.arange(labels.rows), rows)
    note = f"Labels are from {labels.path}, joined by {listed(keys)}."
    if source.label_id and roles.label_time and source.holder(roles.label_time) is labels:
        return np.r_[rows, extra], [str(theirs[row]) for row in extra], note
    earlier = label[[first[key] for key in theirs]]
    changed = np.asarray(~np.isclose(label, earlier, rtol=0, atol=0, equal_nan=True).all(axis=1))
    labels.refuse(keys[0], changed, "already has another label; keep one, or order them by id and --label-time")
    if unmatched := len(first.keys() - set(ours)):
        note += f" {unmatched:,} of them have no event, so they do not count."
    return rows, [], note


def _shared_keys(source: LogSource) -> tuple[list[str], list[Hashable], list[Hashable]]:
    """With no ids, rows are joined by the columns that both files have, and by the time that a label is about."""
    table, labels, roles = source.table, source.labels, source.roles
    pairs = {column: column for column in labels.columns if column in table.columns and column != roles.label}
    about = roles.label_time if roles.label_time in table.columns else roles.time
    if about and about not in pairs and (date := next(filter(None, map(labels.find, TIME_NAMES)), None)):
        pairs[date] = about
    if not pairs:
        raise Ambiguous(f"{table.path} and {labels.path} have no column in common to join them by", "--id", "COLUMN")
    ours, theirs = [], []
    for key, column in pairs.items():
        timed = column in (roles.time, about)
        ours.append(table.times(column).tolist() if timed else list(map(code_of, table.texts(column))))
        theirs.append(labels.times(key).tolist() if timed else list(map(code_of, labels.texts(key))))
    return list(pairs), list(zip(*ours, strict=True)), list(zip(*theirs, strict=True))


def _ids(table: FileTable, column: str) -> list[str]:
    ids = [text or "" for text in table.texts(column)]
    together = "\n".join([*ids, ""])  # One search of this spares most files two slow passes.
    if ".0\n" in together:
        ids = list(map(without_point, ids))
    sizes = np.fromiter(map(len, map(str.encode, ids)), np.intp, len(ids))
    table.refuse(column, (sizes == 0) | (sizes > MAX_ID_BYTES), f"is no id; write 1 to {MAX_ID_BYTES} bytes")
    if "+" in together:
        rounded = np.array([bool(ROUNDED_ID.fullmatch(name)) for name in ids])
        table.refuse(column, rounded, "is an id that was rounded as a number; export the ids as text")
    return ids


def _only_labels(source: LogSource, untimed: Flags) -> Flags:
    if not source.roles.time or not untimed.any():
        return np.zeros_like(untimed)
    numeric = [column for column in source.spare_columns if source.table.kind(column) in ("number", "list")]
    return untimed & source.table.blank(numeric)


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


def _segments(table: FileTable, column: str) -> NDArray[np.uint64]:
    texts = table.texts(column)
    hashes = {text: segment_hash(_as_sent(text)) for text in set(texts)}
    return np.fromiter(map(hashes.__getitem__, texts), np.uint64, len(texts))


def _as_sent(text: str | None) -> object:
    """Read a cell as the service would find it in JSON, so that saved state knows its segments there."""
    return {"true": True, "false": False}.get(text or "", text)


def _weights(table: FileTable, column: str) -> Floats:
    weights = table.numbers(column)
    table.refuse(column, (weights < 0) | (weights > MAX_WEIGHT), f"is no weight; write 0 to {MAX_WEIGHT:g}")
    return np.nan_to_num(weights, nan=1.0)
