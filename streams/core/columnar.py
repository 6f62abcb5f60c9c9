"""Batches held as columns, so that numpy can work on a whole batch with no object for each row."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, Self

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple
from numpy.typing import NDArray


class Columnar(Struct, array_like=True):
    """A field that is a list, an array or another `Columnar` has one entry for each row, and the first field is one.

    Any other field describes the whole batch. A list that no row needs may be None.
    """

    def __len__(self) -> int:
        return len(getattr(self, self.__struct_fields__[0]))

    def __getitem__(self, rows: slice | NDArray[np.intp]) -> Self:
        if isinstance(rows, slice):
            return type(self)(*(field[rows] if isinstance(field, _COLUMNS) else field for field in astuple(self)))
        listed = rows.tolist()
        return type(self)(*(_take(field, rows, listed) for field in astuple(self)))

    def where(self, chosen: NDArray[np.bool_]) -> Self:
        return self if chosen.all() else self[np.flatnonzero(chosen)]

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """Put one or more batches end to end."""
        if len(parts) == 1:
            return parts[0]
        return cls(*(_join(fields, parts) for fields in zip(*map(astuple, parts), strict=True)))

    def check_lengths(self) -> None:
        if len({len(field) for field in astuple(self) if isinstance(field, _COLUMNS)}) > 1:
            raise ValueError(f"the columns of {type(self).__name__} differ in length")


_COLUMNS = (list, np.ndarray, Columnar)


def _take(field: Any, rows: NDArray[np.intp], listed: list[int]) -> Any:
    if isinstance(field, list):
        return [field[row] for row in listed]
    if isinstance(field, np.ndarray):
        return field.take(rows, axis=0)
    return field[rows] if isinstance(field, Columnar) else field


def _join(fields: Sequence[Any], parts: Sequence[Columnar]) -> Any:
    if any(isinstance(field, list) for field in fields):
        filled = ([None] * len(part) if field is None else field for field, part in zip(fields, parts, strict=True))
        return list(chain.from_iterable(filled))
    if isinstance(fields[0], np.ndarray):
        return np.concatenate(fields)
    return type(fields[0]).join(fields) if isinstance(fields[0], Columnar) else fields[0]
