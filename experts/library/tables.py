"""Many events at once: a pandas frame, a list of events, or a matrix. pandas is imported only if it was used."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from reweigh.experts.errors import UsageError
from reweigh.experts.learning.steps import Floats
from reweigh.experts.library.values import field_reader


def is_frame(data: Any) -> bool:
    return hasattr(data, "iloc") and hasattr(data, "columns")


def records_of(frame: Any) -> list[dict[str, Any]]:
    return _with_none(frame).to_dict("records")


def values_of(column: Any, name: str, count: int | None = None) -> list[Any]:
    """A series, an array or a list as plain values, with None for what pandas counts as missing."""
    if hasattr(column, "iloc"):
        column = _with_none(column).to_numpy()
    elif hasattr(column, "isna"):  # one of pandas's own arrays
        column = np.where(column.isna(), None, column.astype(object))
    if isinstance(column, np.ndarray) and column.dtype.kind == "M":
        column = column.astype("datetime64[us]")  # whose `tolist` gives datetimes
    values = column.tolist() if hasattr(column, "tolist") else column
    if not isinstance(values, list | tuple | range) or count not in (None, len(values)):
        raise UsageError(f"{name} must be a list, an array or a series with a value for each row")
    return list(values)


class Table:
    def __init__(self, data: Any) -> None:
        if not is_frame(data) and not isinstance(data, list | np.ndarray):
            raise UsageError(f"events must be a pandas DataFrame, a list or an array, not a {type(data).__name__}")
        self.data = data

    def __len__(self) -> int:
        return len(self.data)

    @cached_property
    def rows(self) -> Sequence[Any]:
        """Each event as `predict` would be given it; a frame's are dicts."""
        return records_of(self.data) if is_frame(self.data) else self.data

    def floats(self, name: str) -> Floats | None:
        """A frame's column, if it is there and holds plain floats."""
        column = self.data.get(name) if is_frame(self.data) else None
        return column.to_numpy() if getattr(column, "dtype", None) == np.float64 and column is not None else None

    def column(self, given: Any, name: str) -> list[Any]:
        """An argument that is a column's name, a value for each row, or None."""
        if given is None:
            return [None] * len(self)
        if not isinstance(given, str):
            return values_of(given, name, len(self))
        if is_frame(self.data) and given in self.data.columns:
            return values_of(self.data[given], name)
        values = list(map(field_reader(given), self.rows))
        if values and values.count(None) == len(values):
            raise UsageError(f"{name}: there is no column {given!r}")
        return values

    def shaped(self, predictions: Floats, classes: Sequence[Any]) -> Any:
        """A frame's predictions keep its index. NaN is no prediction."""
        if not is_frame(self.data):
            return predictions if predictions.shape[1] > 1 else predictions[:, 0]
        frame = type(self.data)(predictions, index=self.data.index, columns=list(classes) or None)
        return frame if predictions.shape[1] > 1 else frame[0].rename("prediction")


def _with_none(data: Any) -> Any:
    return data.astype(object).where(data.notna(), None)
