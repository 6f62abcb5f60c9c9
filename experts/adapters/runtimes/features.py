"""Turning events into what a fitted model takes."""

from collections.abc import Sequence
from decimal import Decimal
from types import NoneType
from typing import Any

import numpy as np

from reweigh.experts.adapters.answers import number_in
from reweigh.experts.adapters.fields import Event, column_getter
from reweigh.experts.adapters.health import HealthTracker
from reweigh.experts.adapters.model import CallFailed
from reweigh.experts.learning.steps import Floats

NUMERIC = {float, int, bool, Decimal, NoneType, np.float64, np.float32, np.int64, np.int32}
ALERT_AFTER_EVENTS = 100


class Features:
    """Reads a model's fields. A missing one is passed on as missing, which some models can use and others refuse."""

    def __init__(self, names: Sequence[str], tracker: HealthTracker) -> None:
        self.names = tuple(names)
        self._getters = [column_getter(name) for name in names]
        self._tracker = tracker
        self._never_seen = set(names)
        self._events = 0

    def columns(self, events: list[Event]) -> dict[str, list[Any]]:
        columns = {name: get(events) for name, get in zip(self.names, self._getters, strict=True)}
        if self._never_seen:
            self._look_for_misspellings(columns, len(events))
        # A model that can do without any one feature would make up an answer from none at all.
        bare: Sequence[int] = range(len(events))
        for column in columns.values():
            bare = [row for row in bare if column[row] is None]
        if bare:
            raise CallFailed("error", f"an event had none of its features, such as {self.names[0]!r}")
        return columns

    def matrix(self, events: list[Event]) -> Floats:
        """Shape (events, features), with NaN for what is missing."""
        columns = self.columns(events)
        return np.column_stack([numbers(name, columns[name]) for name in self.names])

    def _look_for_misspellings(self, columns: dict[str, list[Any]], events: int) -> None:
        self._events += events
        self._never_seen = {name for name in self._never_seen if all(value is None for value in columns[name])}
        if not self._never_seen:
            self._tracker.alert("features", None)
        elif self._events >= ALERT_AFTER_EVENTS:
            self._tracker.alert(
                "features", f"has seen no event with the field {min(self._never_seen)!r}; check its name"
            )


def numbers(name: str, column: list[Any]) -> Floats:
    """A column as numbers, which may be written as text."""
    try:
        if not NUMERIC.issuperset(map(type, column)):
            column = [
                value if type(value) in NUMERIC else None if value == "" else number_in(value) for value in column
            ]
        return np.fromiter(column, np.float64, len(column))
    except ValueError:
        raise CallFailed("error", f"the field {name!r} was not a number") from None
    except OverflowError:
        raise CallFailed("error", f"the field {name!r} was too large") from None
