"""With no config: which columns are experts, and what the task is."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from reweigh.experts.errors import UsageError
from reweigh.experts.learning.steps import Floats
from reweigh.experts.task import Task, TaskKind
from reweigh.streams.files.log import WITHDRAWN, Roles
from reweigh.streams.files.spelling import BLANKS
from reweigh.streams.files.table import Table, plain

MOSTLY = 0.55
"""A little over half, so that a model which breaks half-way through a file is still an expert."""
FAR_RANGES = 5
FAR_SMALLER = 100

Experts = dict[str, list[str]]
"""Each expert's column, or its column for each class."""


def infer(table: Table, roles: Roles, named: Sequence[str] = (), kind: TaskKind | None = None) -> tuple[Task, Experts]:
    """Every numeric column with no other role is an expert, unless some are named."""
    if not roles.label:
        raise UsageError(f"{table.path} has no column 'label', only {_some(table.columns)}; give the truth that name")
    kinds = {column: table.kind(column) for column in table.columns if column not in roles}
    numeric = [column for column in kinds if kinds[column] in ("number", "empty")]
    if kind in (None, "multiclass") and (by_class := _by_class(table, roles.label, numeric)):
        loose = [column for column in numeric if not any(column in columns.values() for columns in by_class.values())]
        if loose and not named:
            raise UsageError(f"{table.path}: column {loose[0]!r} names no class; list the experts in --experts")
        return _multiclass(table, {name: by_class[name] for name in _chosen(table, list(by_class), named)})
    label_kind = table.kind(roles.label)
    if kind == "multiclass" or (label_kind == "text" and not _words(table, roles.label) <= {"0", "1", "true", "false"}):
        raise UsageError(
            f"{table.path}: column {roles.label!r} holds {_some(sorted(_words(table, roles.label)))}; write 0 and 1 "
            "or numbers, or give each expert a column for each class, named as in model:CLASS"
        )
    usable = [column for column in kinds if kinds[column] == "list"] if label_kind == "list" else numeric
    experts = {column: [column] for column in _chosen(table, list(kinds) if named else usable, named)}
    if label_kind == "list":
        first = next(text for text in table.texts(roles.label) if text and text.startswith("["))
        return Task("regression", outputs=first.count(",") + 1), experts
    return Task(kind or _scalar_kind(table, roles.label, experts)), experts


def read_answers(table: Table, task: Task, columns: list[str]) -> Floats:
    """Return one expert's answers as written, in the shape (rows, width)."""
    if task.outputs > 1:
        return table.vectors(columns[0], task.outputs)
    return np.column_stack([table.numbers(column) for column in columns])


def off_scale(answers: Floats, labels: Floats, task: Task) -> bool:
    """Say whether most answers could not be meant as predictions of these labels."""
    answers, labels = answers[np.isfinite(answers)], labels[np.isfinite(labels)]
    if task.kind != "regression":
        return bool(np.count_nonzero((answers < 0) | (answers > 1)) > MOSTLY * answers.size)
    if not labels.size:
        return False
    low, high = np.quantile(labels, [0.01, 0.99])
    reach = FAR_RANGES * ((high - low) or np.ptp(labels) or abs(high) or np.inf)
    # Zero is a forecast on any scale, but the hour of the day is no forecast of a load in the thousands.
    tiny = (answers != 0) & (np.abs(answers) * FAR_SMALLER < np.quantile(np.abs(labels), 0.05))
    far = (answers < low - reach) | (answers > high + reach) | tiny
    return bool(np.count_nonzero(far) > MOSTLY * answers.size)


def _scalar_kind(table: Table, label: str, experts: Experts) -> TaskKind:
    labels = table.numbers(label, skip=table.says(label, WITHDRAWN))
    labels = labels[~np.isnan(labels)]
    if ((labels == 0) | (labels == 1)).all():
        return "binary"
    # Whole labels beside nothing but probabilities are a binary task with a stray label, which is then reported.
    probabilities = all(_within_unit(table.numbers(column)) for (column,) in experts.values())
    return "binary" if probabilities and (labels == np.round(labels)).all() else "regression"


def _within_unit(values: Floats) -> bool:
    return not ((values < 0) | (values > 1)).any()


def _words(table: Table, label: str) -> set[str]:
    return {text for text in set(table.texts(label)) if text and text.lower() not in (*BLANKS, WITHDRAWN)}


def _by_class(table: Table, label: str, columns: list[str]) -> dict[str, dict[str, str]]:
    """Group `model:CLASS`, or a nested `model.CLASS`, by model; but `model:v2` beside `model:v1` names no class."""
    for separator in ":." if table.kind(label) == "text" else ":":
        grouped: dict[str, dict[str, str]] = defaultdict(dict)
        for column in columns:
            name, found, class_name = column.rpartition(separator)
            if found:
                grouped[name.strip()][class_name.strip()] = column
        classes = {class_name.casefold() for group in grouped.values() for class_name in group}
        if len(classes) > 1:
            words = {word.casefold().removesuffix(".0") for word in _words(table, label)}
            if len(words & classes) * 2 >= len(words):
                return grouped
    return {}


def _multiclass(table: Table, grouped: dict[str, dict[str, str]]) -> tuple[Task, Experts]:
    classes = tuple(dict.fromkeys(class_name for group in grouped.values() for class_name in group))
    for name, group in grouped.items():
        if missing := [class_name for class_name in classes if class_name not in group]:
            column = f"{name}:{missing[0]}"
            raise UsageError(f"{table.path} has no column {column!r}; add it, or list the other experts in --experts")
    return Task("multiclass", classes), {name: [group[c] for c in classes] for name, group in grouped.items()}


def _chosen(table: Table, candidates: list[str], named: Sequence[str]) -> list[str]:
    if not candidates:
        raise UsageError(f"{table.path} has no column of answers; add one per expert, or run models with --config")
    chosen = []
    for name in named:
        matches = [name] if name in candidates else [other for other in candidates if plain(other) == plain(name)]
        if len(matches) != 1:
            raise UsageError(f"--experts: {table.path} has no expert {name!r}; choose from {_some(candidates)}")
        chosen += matches
    return list(dict.fromkeys(chosen)) or candidates


def _some(names: list[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:12]) + (", …" if len(names) > 12 else "")
