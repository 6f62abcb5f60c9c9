"""A file's rows as the events and labels that a config's topics would carry."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from reweigh.experts.errors import UsageError
from reweigh.experts.task import Task
from reweigh.streams.config import Config
from reweigh.streams.files.log import Log, Roles, find_roles, read_log
from reweigh.streams.files.table import Positions, Table

Record = dict[str, Any]


class Row(NamedTuple):
    id: str
    event: Record | None
    """None if the row brings only a label."""
    time: float | None
    label: Record | None
    """As sent to a labels topic. None if no label came; a withdrawal has `"label": None`."""
    label_time: float | None


def read_events(table: Table, roles: Roles, config: Config, rows: Positions) -> Iterator[list[Record]]:
    """Yield these rows in batches, with fields spelt as in the config, and with nothing that gives the label away."""
    fields = [config.events.id, config.events.time, config.events.segment, *config.learner.context_fields]
    fields += [expert.field for expert in config.experts.values()]
    names: dict[str, str | None] = {
        column: field for field in filter(None, fields) if (column := table.find(field)) and column != field
    }
    names |= dict.fromkeys(filter(None, (roles.label, roles.label_time, roles.label_weight)))
    return table.records(rows, names)


def read_rows(table: Table, config: Config) -> Iterator[Row]:
    """Check the whole file, then return its rows, oldest first."""
    roles = find_roles(table, config.events)
    if not roles.id:
        raise UsageError(f"{table.path} has no column {config.events.id!r}; add one, or name another in events.id")
    log = read_log(table, roles, config.target)
    order = log.in_time_order()
    events = (event for batch in read_events(table, roles, config, order) for event in batch)
    return (_row(log, row, event, config) for row, event in zip(order.tolist(), events, strict=True))


def _row(log: Log, row: int, event: Record, config: Config) -> Row:
    name = log.ids[row]
    time, label_time = _known(log.time[row]), _known(log.label_time[row])
    written = event.get(config.events.id)
    if not (type(written) is int and abs(written) < 2**63 and str(written) == name):
        written = name
    if config.events.id in event:
        event[config.events.id] = written
    if config.events.time in event:
        event[config.events.time] = time
    label: Record | None = None
    if log.withdrawn[row]:
        label = {"id": written, "label": None}
    elif not math.isnan(log.label[row, 0]):
        label = {"id": written, "label": _written(log.label[row].tolist(), config.target)}
        if log.label_weight[row] != 1:
            label["weight"] = float(log.label_weight[row])
    if label and label_time is not None:
        label["time"] = label_time
    return Row(name, event if log.is_event[row] else None, time, label, label_time)


def _known(time: float) -> float | None:
    return None if math.isnan(time) else float(time)


def _written(label: list[float], task: Task) -> object:
    if task.kind == "regression":
        return label if task.outputs > 1 else label[0]
    return task.classes[int(label[0])] if task.classes else int(label[0])
