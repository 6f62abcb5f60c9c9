"""Matching a model's classes to the task's."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from reweigh.experts.errors import UsageError
from reweigh.experts.task import Task

_PLAINLY_BINARY = ({"0", "1"}, {"-1", "1"})


def text_of(value: Any) -> str:
    """Classes, categories and ids are compared as text, so that `7`, `7.0` and `"7"` are one."""
    value = value.item() if isinstance(value, np.generic) else value
    return str(int(value) if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()) else value)


def positive_column(own: Sequence[str], positive: str | None) -> int:
    """Which of a binary model's classes means 1. Among 1 and 2 it could be either, so it is never guessed."""
    if len(own) != 2:
        raise UsageError(f"the model has {len(own)} classes, but the task is binary")
    if positive is None and set(own) in _PLAINLY_BINARY:
        return own.index("1")
    if positive not in own:
        raise UsageError(f"the model's classes are {list(own)}; say which one means 1 as `positive`")
    return own.index(positive)


def class_names(own: Sequence[str], task: Task, stated: Sequence[str] | None) -> list[str]:
    """The task's name for each of a multiclass model's columns."""
    if set(own) <= set(task.classes):
        return list(own)
    if stated and len(stated) == len(own):
        return list(stated)
    raise UsageError(f"the model's classes are {own[:20]}, not the task's; give the task's in that order as `classes`")
