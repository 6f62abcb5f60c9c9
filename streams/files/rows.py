"""A file's rows as the events and labels that a config's topics would carry."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from reweigh.experts.errors import UsageError
from reweigh.experts.task import Task
from reweigh.streams.config import Config
from reweigh.streams.core.codecs.values import BadRecord, read_time
from reweigh.streams.files.log import Log, Roles, find_roles, read_log
from reweigh.streams.files.table import BATCH_ROWS, Positions, Table

Record = dict[str, Any]


class Row(NamedTuple):
    id: str
    event: Record | None
    """None if the row brings only a label."""
    time: float | None
    label: Record | None
    """As sent to a labels topic. None if no label came; a withdrawal has `"label": None`."""
    label_time: float | None


def read_rows(table: Table, config: Config) -> Iterator[Row]:
    """Check the whole file, then return its rows, oldest first."""
    roles = find_roles(table, config.events)
    if not roles.id:
        raise UsageError(f"{table.path} has no column {config.events.id!r}; add one, or name another in events.id")
    task = config.target
    log = read_log(table, roles, task)
    order = log.in_time_order()
    events = chain.from_iterable(read_events(table, roles, log, config, order))
    columns = (
        np.arange(table.rows),
        log.is_event,
        log.time,
        log.has_label,
        log.label,
        log.label_time,
        log.label_weight,
    )
    parts = (order[start : start + BATCH_ROWS] for start in range(0, len(order), BATCH_ROWS))
    cells = chain.from_iterable(zip(*(column[part].tolist() for column in columns), strict=True) for part in parts)

    def rows() -> Iterator[Row]:
        for event, (row, is_event, time, has_label, value, label_time, weight) in zip(events, cells, strict=True):
            label: Record | None = None
            if has_label:
                label = {"id": event.get(config.events.id, log.ids[row]), "label": _written(value, task)}
                if not math.isnan(label_time):
                    label["time"] = label_time
                if weight != 1:
                    label["weight"] = weight
            yield Row(log.ids[row], event if is_event else None, _known(time), label, _known(label_time))

    return rows()


def read_events(table: Table, roles: Roles, log: Log, config: Config, rows: Positions) -> Iterator[list[Record]]:
    """Yield these rows in batches, with fields spelt as in the config, and with nothing that gives the label away."""
    id_field, time_field = config.events.id, config.events.time
    answers = [expert.field for expert in config.experts.values() if expert.field]
    fields = [id_field, time_field, config.events.segment, *config.learner.context_fields, *answers]
    names: dict[str, str | None] = {
        column: field for field in filter(None, fields) if (column := table.find(field)) and column != field
    }
    names |= dict.fromkeys(filter(None, (roles.label, roles.label_time, roles.label_weight)))
    by_class = {field: columns for field in answers if (columns := class_columns(table, field, config.classes))}
    batches = table.records(rows, names)
    for start, batch in zip(range(0, len(rows), BATCH_ROWS), batches, strict=True):
        part = rows[start : start + BATCH_ROWS]
        for event, row, time in zip(batch, part.tolist(), log.time[part].tolist(), strict=True):
            written = event.get(id_field)
            if written is not None and not (type(written) is int and abs(written) < 2**63):
                event[id_field] = log.ids[row]
            if event.get(time_field) is not None and not _reads_as(event[time_field], time):
                event[time_field] = _known(time)
            for field, columns in by_class.items():
                _gather_classes(event, field, columns)
        yield batch


def class_columns(table: Table, field: str, classes: tuple[str, ...]) -> dict[str, str]:
    """Find each class's column for a field, written `field:CLASS` or nested."""
    found = {name: table.find(f"{field}:{name}") or table.find(f"{field}.{name}") for name in classes}
    return {name: column for name, column in found.items() if column}


def _gather_classes(event: Record, field: str, columns: dict[str, str]) -> None:
    shares = {name: event.pop(column) for name, column in columns.items() if column in event}
    if any(share is not None for share in shares.values()):
        event[field] = shares


def _reads_as(written: object, time: float) -> bool:
    """A time stays as it is written if the service would read it rightly."""
    try:
        return abs(read_time(written) - time) < 1e-3
    except BadRecord:
        return False


def _known(time: float) -> float | None:
    return None if math.isnan(time) else time


def _written(label: list[float], task: Task) -> object:
    if math.isnan(label[0]):
        return None
    if task.kind == "regression":
        return label if task.outputs > 1 else label[0]
    return task.classes[int(label[0])] if task.classes else int(label[0])
