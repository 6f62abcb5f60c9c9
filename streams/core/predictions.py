"""Writing predictions as the JSON that users read.

A column is encoded in one call and cut into its values, which then fill a template. That is four times quicker than
building and encoding a dictionary for each event.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import orjson

from reweigh.experts.learning.outcomes import Floats
from reweigh.experts.task import Task
from reweigh.streams.core.parcels import EventRow

_encode_lines = msgspec.json.Encoder().encode_lines


def render(
    task: Task,
    experts: Sequence[str],
    rows: Sequence[EventRow],
    answers: Floats,
    predictions: Floats,
    weights: Floats,
    version: int,
) -> list[bytes]:
    if not rows:
        return []
    by_expert = _object(experts)
    if (weights == weights[0]).all():
        shown_weights = [by_expert % tuple(_numbers(weights[0]))] * len(rows)
    else:
        shown_weights = _fill(by_expert, *map(_numbers, weights.T))
    return _fill(
        b'{"id":%b,"time":%b,"prediction":%b,"experts":' + by_expert + b',"weights":%%b,"version":%d}' % version,
        _values([row.id for row in rows]),
        _values([row.time for row in rows]),
        _vectors(task, predictions),
        *(_vectors(task, answers[:, expert]) for expert in range(len(experts))),
        shown_weights,
    )


def _object(names: Sequence[str]) -> bytes:
    """Return the template of a JSON object with these keys."""
    return b"{" + b",".join(orjson.dumps(name).replace(b"%", b"%%") + b":%b" for name in names) + b"}"


def _fill(template: bytes, *columns: list[bytes]) -> list[bytes]:
    return list(map(template.__mod__, zip(*columns, strict=True)))


def _values(values: list[Any]) -> list[bytes]:
    return _encode_lines(values).split(b"\n")[:-1]


def _numbers(numbers: Floats) -> list[bytes]:
    """NaN becomes null."""
    return orjson.dumps(np.ascontiguousarray(numbers), option=orjson.OPT_SERIALIZE_NUMPY)[1:-1].split(b",")


def _vectors(task: Task, vectors: Floats) -> list[bytes]:
    """Write each as users do: a number, a list, or probabilities by class."""
    if task.width == 1:
        return _numbers(vectors[:, 0])
    template = _object(task.classes) if task.classes else b"[" + b",".join([b"%b"] * task.width) + b"]"
    shown = _fill(template, *map(_numbers, vectors.T))
    for row in np.flatnonzero(np.isnan(vectors[:, 0])):
        shown[row] = b"null"
    return shown
