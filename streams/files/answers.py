"""With no config: which columns are experts, and what the task is."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from reweigh.experts.errors import UsageError
from reweigh.experts.learning.settings import MAX_EXPERTS
from reweigh.experts.learning.steps import Floats
from reweigh.experts.task import Task, TaskKind
from reweigh.streams.files.labels import FILE_TRUTHS, label_words
from reweigh.streams.files.options import Ambiguous, listed
from reweigh.streams.files.source import LogSource
from reweigh.streams.files.spelling import WITHDRAWN
from reweigh.streams.files.table import FileTable, plain

NINES = [sign * (10**digits - end) for digits in range(2, 10) for end in (1, 0.1, 0.01) for sign in (-1, 1)]
"""99, 999.9, -9999 and the like."""
BLANK_CODES = [*NINES, -1, -9, -777, -888, -7777, -8888, -999.25, -32767, -32768]
FAR_RANGES = 10
FEWEST_REPEATS = 3

ExpertColumns = dict[str, list[str]]
"""Each expert's column, or its column for each class."""


def infer(
    source: LogSource, named: Sequence[str] = (), kind: TaskKind | None = None, most: float = MAX_EXPERTS
) -> tuple[Task, ExpertColumns]:
    """Return the task, and the columns that could be experts: those that are named, or else the numeric ones."""
    source.require("label")
    table, label = source.table, source.roles.label or ""
    kind = kind or ("binary" if source.options.positive else None)
    kinds = {column: table.kind(column) for column in source.long_experts or source.spare_columns}
    numeric = [column for column in kinds if kinds[column] in ("number", "empty")]
    if kind in (None, "multiclass") and (by_class := _by_class(source, label, numeric)):
        loose = [column for column in numeric if not any(column in columns.values() for columns in by_class.values())]
        if loose and not named:
            raise Ambiguous(f"{table.path}: column {loose[0]!r} names no class", "--experts", ",".join(by_class))
        return _multiclass(table, {name: by_class[name] for name in _chosen(table, list(by_class), named, most)})
    label_kind = source.labels.kind(label)
    words = label_words(source, label) if label_kind == "text" or kind == "multiclass" else []
    if kind == "multiclass" or (not kind and len({FILE_TRUTHS.get(word.lower(), word.lower()) for word in words}) > 2):
        raise UsageError(
            f"{source.labels.path}: column {label!r} holds {listed(sorted(words))}; say which is 1 with --positive, "
            "or give each expert a column for each class, named as in model:CLASS"
        )
    usable = [column for column in kinds if kinds[column] == "list"] if label_kind == "list" else numeric
    experts = {column: [column] for column in _chosen(table, list(kinds) if named else usable, named, most)}
    if label_kind == "list":
        first = next(text for text in source.labels.texts(label) if text and text.startswith("["))
        return Task("regression", outputs=first.count(",") + 1), experts
    return Task(kind or ("binary" if words else _scalar_kind(source, label, list(experts)))), experts


def read_answers(table: FileTable, task: Task, columns: list[str]) -> Floats:
    """Return one expert's answers as written, in the shape (rows, width)."""
    if task.outputs > 1:
        return table.vectors(columns[0], task.outputs)
    return np.column_stack([table.numbers(column) for column in columns])


def blank_codes(values: Floats, labels: Floats) -> list[float]:
    """Return the codes such as -9999 that lie far from these values' and labels' others, and so stand for a blank."""
    coded = np.isin(values, BLANK_CODES)
    codes, counts = np.unique(values[coded], return_counts=True)
    if not codes.size:
        return []
    others = np.concatenate([values.ravel(), labels.ravel()])
    others = others[np.isfinite(others) & ~np.isin(others, BLANK_CODES)]
    if others.size < 10:
        return []
    gaps, spread = np.array([np.abs(others - code).min() for code in codes]), np.ptp(others)
    far = np.isin(codes, NINES) & ((gaps > FAR_RANGES * spread) | ((codes < 0) & (others.min() >= 0)))
    # A code that recurs among real values needs only to stand clear of them. 99 may be a percentage.
    recurs = (counts >= FEWEST_REPEATS) & np.isfinite(values[~coded]).any() & (gaps > max(spread / 10, 10))
    return [code for code in codes[far | recurs].tolist() if not 0 < code < 100]


def _scalar_kind(source: LogSource, label: str, experts: list[str]) -> TaskKind:
    labels = source.labels.numbers(label, skip=source.labels.says(label, WITHDRAWN))
    values = np.unique(labels[~np.isnan(labels)])
    if np.isin(values, (0, 1)).all():
        return "binary"
    if (values != np.round(values)).any():
        return "regression"
    answers = list(map(source.table.numbers, experts))
    shares = [
        column for column in answers if np.nanmin(column, initial=0) >= 0 and np.nanmax(column, initial=0) < 1.001
    ]
    if len(values) == 2 and shares:
        problem = f"{source.labels.path}: column {label!r} holds {values[0]:g} and {values[1]:g}; say which is 1"
        raise Ambiguous(f"{problem}, or give --task regression", "--positive", f"{values[1]:g}")
    models, rest = divmod(len(shares), len(values))
    by_class = models and not rest and np.nanmax(np.abs(np.sum(shares, axis=0) - models), initial=0) < 0.03 * models
    by_name = len(labels) > 10 * len(values) and all(np.isin(a[~np.isnan(a)], values).all() for a in answers)
    if by_class or (by_name and len(values) <= 10):
        raise UsageError(
            f"{source.labels.path}: the {len(values)} values of column {label!r} look like classes; name each expert's "
            f"probabilities as in model:{values[0]:g} and list them in --experts, or give --task regression"
        )
    # Whole labels beside nothing but probabilities are a binary task with a stray label, which is then reported.
    return "binary" if len(shares) == len(answers) else "regression"


def _by_class(source: LogSource, label: str, columns: list[str]) -> dict[str, dict[str, str]]:
    """Group `model:CLASS`, or a nested `model.CLASS`, by model; but `model:v2` beside `model:v1` names no class."""
    for separator in ":." if source.labels.kind(label) == "text" else ":":
        grouped: dict[str, dict[str, str]] = defaultdict(dict)
        for column in columns:
            name, found, class_name = column.rpartition(separator)
            if found:
                grouped[name.strip()][class_name.strip()] = column
        classes = {class_name.casefold() for group in grouped.values() for class_name in group}
        if len(classes) > 1:
            words = {word.casefold() for word in label_words(source, label)}
            if len(words & classes) * 2 >= len(words):
                return grouped
    return {}


def _multiclass(table: FileTable, grouped: dict[str, dict[str, str]]) -> tuple[Task, ExpertColumns]:
    classes = tuple(dict.fromkeys(class_name for group in grouped.values() for class_name in group))
    for name, group in grouped.items():
        if missing := [class_name for class_name in classes if class_name not in group]:
            column = f"{name}:{missing[0]}"
            raise UsageError(f"{table.path} has no column {column!r}; add it, or list the other experts in --experts")
    return Task("multiclass", classes), {name: [group[c] for c in classes] for name, group in grouped.items()}


def _chosen(table: FileTable, candidates: list[str], named: Sequence[str], most: float) -> list[str]:
    if not candidates:
        raise UsageError(f"{table.path} has no column of answers; add one per expert, or run models with --config")
    chosen = []
    for name in named:
        matches = [name] if name in candidates else [other for other in candidates if plain(other) == plain(name)]
        if len(matches) != 1:
            raise UsageError(f"--experts: {table.path} has no expert {name!r}; choose from {listed(candidates)}")
        chosen += matches
    chosen = list(dict.fromkeys(chosen)) or candidates
    if len(chosen) > most:
        raise UsageError(f"{table.path} has {len(chosen):,} experts; list at most {most} in --experts")
    return chosen
