"""Writing predictions as the JSON that users read.

A column is encoded in one call and cut into its values, which then fill a template. That is four times quicker than
building and encoding a dictionary for each event.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import orjson

from reweigh.experts.learning.steps import Floats
from reweigh.experts.task import Task

_encode_lines = msgspec.json.Encoder().encode_lines


class _Echo(msgspec.Struct, gc=False):
    id: str | int
    time: Any


def echoes(ids: list[Any], times: list[Any]) -> list[bytes]:
    """The start of each event's prediction: an object that is not closed yet."""
    return _encode_lines(map(_Echo, ids, times)).split(b"}\n")[:-1]


def render(
    task: Task,
    experts: Sequence[str],
    echoed: list[bytes],
    answers: Floats,
    predictions: Floats,
    weights: Floats,
    version: int,
) -> list[bytes]:
    by_expert = _object(experts)
    if (weights == weights[0]).all():
        shown_weights = [by_expert % tuple(_numbers(weights[0]))] * len(echoed)
    else:
        shown_weights = _fill(by_expert, *map(_numbers, weights.T))
    return _fill(
        b'%b,"prediction":%b,"experts":' + by_expert + b',"weights":%%b,"version":%d}' % version,
        echoed,
        _vectors(task, predictions),
        *(_vectors(task, answers[:, expert]) for expert in range(len(experts))),
        shown_weights,
    )


def _object(names: Sequence[str]) -> bytes:
    """Return the template of a JSON object with these keys."""
    return b"{" + b",".join(orjson.dumps(name).replace(b"%", b"%%") + b":%b" for name in names) + b"}"


def _fill(template: bytes, *columns: list[bytes]) -> list[bytes]:
    return list(map(template.__mod__, zip(*columns, strict=True)))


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
