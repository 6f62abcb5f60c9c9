"""Reading answers from a model's output tensor, for ONNX and HTTP experts."""

from typing import Any

import numpy as np

from reweigh.experts.adapters.answers import column_order
from reweigh.experts.adapters.model import CallFailed
from reweigh.experts.adapters.settings import ExpertSettings
from reweigh.experts.errors import UsageError
from reweigh.experts.task import Task


def require_column_order(task: Task, settings: ExpertSettings) -> None:
    if task.classes and not column_order(task, settings):
        raise UsageError(f"classes is missing; give the order of the model's columns, often {sorted(task.classes)}")


def answers_in(tensor: Any, events: int, task: Task, settings: ExpertSettings) -> list[Any]:
    """One answer for each event. In a binary task, the second of two columns is the probability of 1."""
    rows = np.asarray(tensor)
    if rows.dtype.kind not in "fiub":
        raise CallFailed("invalid", "its output held something other than numbers")
    if rows.shape[:1] != (events,):
        raise CallFailed("invalid", "its output did not have one row for each event")
    rows = rows.reshape(events, -1).astype(np.float64)
    if task.kind == "binary" and rows.shape[1] == 2:
        rows = rows[:, 1:]
    if rows.shape[1] != task.width:
        raise CallFailed("invalid", f"its output had {rows.shape[1]} columns where {task.width} belong")
    return (rows if task.width > 1 else rows[:, 0]).tolist()
