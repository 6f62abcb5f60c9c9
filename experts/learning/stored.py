"""The learner's state as named arrays, and how it is fitted to other experts."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

State = dict[str, NDArray[Any]]
"""Named arrays: all that one part of the learner remembers."""


def carry(old: NDArray[Any], new: NDArray[Any], source: NDArray[np.int64], axes: int = 1) -> NDArray[Any]:
    """Copy `old` into `new`, whose last `axes` axes run over experts. `source` is each one's old place, or -1."""
    kept = np.flatnonzero(source >= 0)
    to, of = (np.ix_(*[columns] * axes) for columns in (kept, source[kept]))
    new[..., *to] = old[..., *of]  # type: ignore[index, arg-type]
    return new


def places(names: Sequence[Hashable], among: Sequence[Hashable]) -> NDArray[np.int64]:
    """Where each name stands in `among`, or -1."""
    place = {name: index for index, name in enumerate(among)}
    return np.array([place.get(name, -1) for name in names], dtype=np.int64)
