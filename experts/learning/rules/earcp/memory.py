"""Where parts keep their state, and the two ways in which they remember: smoothing, and a window."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from xxhash import xxh3_64_intdigest

from reweigh.experts.learning.compiled import kernel
from reweigh.experts.learning.rules.earcp.batch import LabelledBatch
from reweigh.experts.learning.steps import Floats
from reweigh.experts.learning.stored import require


@dataclass(frozen=True)
class _Kept:
    array: Floats
    experts: tuple[str, ...] | None
    """The names along the first axis, if it is one row per expert."""
    newcomer: float | None


@dataclass(frozen=True)
class Memory:
    """Hands parts arrays to change in place, and saves and restores them all, so that no part has to."""

    experts: tuple[str, ...]
    path: str = ""
    kept: dict[str, _Kept] = field(default_factory=dict)

    def under(self, name: str, experts: Sequence[str] | None = None) -> Self:
        return replace(self, path=f"{self.path}{name}/", experts=tuple(experts or self.experts))

    def shared(self, name: str, start: Floats) -> Floats:
        self.kept[self.path + name] = _Kept(start, None, None)
        return start

    def per_expert(self, name: str, *shape: int, start: float = 0.0, newcomer: float | None = None) -> Floats:
        """An expert that a restored state does not know gets `newcomer`, or else the mean of the others."""
        array = np.full((len(self.experts), *shape), start)
        self.kept[self.path + name] = _Kept(array, self.experts, newcomer)
        return array

    def save(self) -> dict[str, Floats]:
        arrays = {key: kept.array.copy() for key, kept in self.kept.items()}
        return arrays | {f"{key}:of": _marks(kept.experts) for key, kept in self.kept.items() if kept.experts}

    def restore(self, saved: dict[str, Floats]) -> None:
        """Fit a saved state to these parts and experts by name. A part whose settings changed shape starts afresh."""
        for key, kept in self.kept.items():
            old = saved.get(key)
            if old is None:
                continue
            require(old.dtype == np.float64, f"{key} has the wrong type")
            if kept.experts is None:
                if old.shape == kept.array.shape:
                    kept.array[...] = old
                continue
            marks = saved.get(f"{key}:of", np.zeros(0))
            require(marks.ndim == 1 and marks.shape == old.shape[:1], f"{key} does not name its experts")
            rows = dict(zip(marks, old, strict=True))
            known = {place: rows[mark] for place, mark in enumerate(_marks(kept.experts)) if mark in rows}
            if known and old.shape[1:] == kept.array.shape[1:]:
                values = np.array(list(known.values()))
                kept.array[...] = values.mean(axis=0) if kept.newcomer is None else kept.newcomer
                kept.array[list(known)] = values


def _marks(names: Sequence[str]) -> Floats:
    """Names as numbers that a float holds exactly, so that a state is nothing but arrays."""
    return np.array([xxh3_64_intdigest(name.encode()) >> 11 for name in names], dtype=float)


class Influence(NamedTuple):
    """The fields of an `LabelledBatch` that say how much each outcome counts."""

    weight: Floats
    since: Floats
    discount: Floats


class Smoother:
    """S ← α S + (1 − α) value for each expert, at each α; gives their mean after every outcome.

    A NaN leaves S as it is. The delay discount shortens the step, and the label's weight scales the value.
    """

    def __init__(
        self, memory: Memory, alphas: Sequence[float], size: int = 1, start: float = 0.0, newcomer: float | None = None
    ) -> None:
        self._alphas = np.array(alphas, dtype=float)
        self._state = memory.per_expert("smooth", size, len(alphas), start=start, newcomer=newcomer)

    def __call__(self, values: Floats, batch: LabelledBatch) -> Floats:
        return self._run(values, batch, 0.0)

    def level(self) -> Floats:
        return self._state.mean(axis=(1, 2))

    def _run(self, values: Floats, batch: LabelledBatch, follow: float) -> Floats:
        columns = np.ascontiguousarray(values).reshape(len(values), -1)
        state = self._state.reshape(-1, len(self._alphas))
        levels = np.zeros_like(columns)
        _smooth(state, self._alphas, columns, Influence(batch.weight, batch.since, batch.discount), follow, levels)
        return levels.reshape(values.shape)


class Standings(Smoother):
    """A smoother in which a sleeper moves with the mean of the others, so that missing a hard spell gains nothing."""

    def __call__(self, values: Floats, batch: LabelledBatch) -> Floats:
        return self._run(values, batch, 1.0)


@kernel
def _smooth(state: Floats, alphas: Floats, values: Floats, labels: Influence, follow: float, levels: Floats) -> None:
    weight, since, discount = labels
    rows, columns = values.shape
    for row in range(rows):
        for memory in range(len(alphas)):
            alpha = alphas[memory]
            step = (1.0 - alpha) * discount[row]
            # An undo takes out what is left of the label by now, and forgets nothing else.
            gain = step * weight[row] * (alpha ** since[row] if weight[row] < 0 else 1.0)
            fade = step if weight[row] > 0 else 0.0
            moved, awake = 0.0, 0
            for column in range(columns):
                if not np.isnan(values[row, column]):
                    move = gain * values[row, column] - fade * state[column, memory]
                    state[column, memory] += move
                    moved += move
                    awake += 1
            for column in range(columns):
                if awake and np.isnan(values[row, column]):
                    state[column, memory] += follow * moved / awake
                levels[row, column] += state[column, memory] / len(alphas)


class Window:
    """Each expert's last `length` values, oldest first, and NaN before there are that many."""

    def __init__(self, memory: Memory, length: int) -> None:
        self.last = memory.per_expert("window", length, start=np.nan, newcomer=np.nan)

    def __call__(self, values: Floats) -> Floats:
        """Add rows of shape (outcomes, experts); return a view of the window after each, with `length` as last axis."""
        length = self.last.shape[1]
        series = np.concatenate([self.last.T[1:], values])
        self.last[...] = series[-length:].T
        return sliding_window_view(series, length, axis=0)
