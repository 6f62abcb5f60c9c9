"""ONNX models, run by onnxruntime."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from reweigh.experts.adapters.fields import Event
from reweigh.experts.adapters.health import HealthTracker
from reweigh.experts.adapters.kinds.onnx import OnnxSettings
from reweigh.experts.adapters.model import CallFailed, LoadContext, Score
from reweigh.experts.adapters.runtimes.extras import require
from reweigh.experts.adapters.runtimes.features import Features, numbers
from reweigh.experts.adapters.runtimes.tensors import answers_in, require_column_order
from reweigh.experts.errors import UsageError
from reweigh.experts.task import Task
from reweigh.experts.usercode import describe

DTYPES = {
    "tensor(float)": "float32",
    "tensor(double)": "float64",
    "tensor(int64)": "int64",
    "tensor(int32)": "int32",
    "tensor(bool)": "bool",
    "tensor(string)": "object",
}


def load(settings: OnnxSettings, context: LoadContext) -> Score:
    task = context.task
    session = _open(context.model_file(settings.onnx))
    read = _reader(session.get_inputs(), settings, context.tracker)
    outputs = {output.name: output for output in session.get_outputs()}
    name = settings.output or list(outputs)[-1]
    if name not in outputs:
        raise UsageError(f"the model has no output {name!r}; it has {', '.join(outputs)}")
    if not outputs[name].type.startswith("seq(map(string"):
        require_column_order(task, settings)
    labels_are_text = any(output.type == "tensor(string)" for output in outputs.values())
    unclear = settings.positive or (task.kind == "binary" and labels_are_text and not settings.range)
    if unclear and not outputs[name].type.startswith("seq(map("):
        raise UsageError(
            "the model's output does not name its classes, so `positive` cannot be used; "
            "write range = [0, 1] if its second column means 1, or range = [1, 0] if its first does"
        )
    one_at_a_time = any(tensor.shape[:1] == [1] for tensor in session.get_inputs())

    def score(events: list[Event]) -> list[Any]:
        if one_at_a_time and len(events) > 1:
            return [value for event in events for value in score([event])]
        [output] = session.run([name], read(events))
        if isinstance(output, list):  # of {class: probability}, as converters write classifiers by default
            if not settings.classes or set(map(str, output[0])) == set(task.classes):
                return _named_answers(output, task, settings)
            output = [[row[key] for key in sorted(row)] for row in output]
        return answers_in(output, len(events), task, settings)

    return score


def _open(path: Path) -> Any:
    runtime = require("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1  # its pools spin, and workers scale by process
    options.log_severity_level = 4  # its errors come as exceptions too
    try:
        return runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:
        raise UsageError(f"cannot load {path}: {describe(error, text=True)}") from error


def _reader(
    inputs: list[Any], settings: OnnxSettings, tracker: HealthTracker
) -> Callable[[list[Event]], dict[str, Any]]:
    """A model takes all its features as one matrix, or each as an input of its own."""
    for tensor in inputs:
        if tensor.type not in DTYPES or len(tensor.shape) > 2:
            raise UsageError(f"the input {tensor.name!r} is not a table of numbers or text; call the model from Python")
    single = len(inputs) == 1
    if single and not settings.features:
        raise UsageError("features is missing; list the fields that the model takes, in its order")
    features = Features(settings.features or [tensor.name for tensor in inputs], tracker)
    expected = (inputs[0].shape[1:] or [None])[0] if single else len(inputs)
    if isinstance(expected, int) and len(features.names) != expected:
        raise UsageError(f"features has {len(features.names)} fields, but the model takes {expected}")
    by_name = {tensor.name for tensor in inputs} == set(features.names)
    fields = [
        features.names if single else (tensor.name if by_name else features.names[place],)
        for place, tensor in enumerate(inputs)
    ]

    def read(events: list[Event]) -> dict[str, Any]:
        columns = features.columns(events)
        feed = {}
        for tensor, names in zip(inputs, fields, strict=True):
            table = np.column_stack([_column(name, columns[name], DTYPES[tensor.type]) for name in names])
            feed[tensor.name] = table[:, 0] if len(tensor.shape) == 1 else table
        return feed

    return read


def _column(name: str, values: list[Any], dtype: str) -> Any:
    if dtype == "object":
        return np.array(["" if value is None else str(value) for value in values], object)
    column = numbers(name, values)
    with np.errstate(all="ignore"):
        cast = column.astype(dtype)
    if not dtype.startswith("float") and (cast != column).any():
        raise CallFailed("error", f"the field {name!r} was missing or did not fit the model's {dtype}")
    return cast


def _named_answers(rows: list[dict[Any, float]], task: Task, settings: OnnxSettings) -> list[Any]:
    names = [str(name) for name in rows[0]]
    table = [list(row.values()) for row in rows]
    if task.kind == "binary" and (positive := settings.positive or "1") in names:
        return answers_in([row[names.index(positive)] for row in table], len(rows), task, settings)
    if sorted(names) != sorted(task.classes):
        fix = "say which means 1 as `positive`" if task.kind == "binary" else "name them, in order, in `classes`"
        raise CallFailed("invalid", f"the model's classes are {names[:20]}; {fix}")
    return [dict(zip(names, row, strict=True)) for row in answers_in(table, len(rows), task, settings)]
