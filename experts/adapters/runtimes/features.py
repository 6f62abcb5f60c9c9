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
        self._getters = {name: column_getter(name) for name in names}
        self._tracker = tracker
        self._never_seen = set(names)
        self._events = 0

    def columns(self, events: list[Event]) -> dict[str, list[Any]]:
        if self._never_seen:
            self._look_for_spaces(events)
        columns = {name: get(events) for name, get in self._getters.items()}
        if self._never_seen:
            self._look_for_misspellings(columns, len(events))
        # A model that can do without any one feature would make up an answer from none at all.
        featureless: Sequence[int] = range(len(events))
        for column in columns.values():
            featureless = [row for row in featureless if column[row] is None]
        if featureless:
            raise CallFailed("error", f"an event had none of its features, such as {self.names[0]!r}")
        return columns

    def vector(self, event: Event) -> Floats:
        """One event's features, with NaN for what is missing."""
        columns = self.columns([event])
        return np.concatenate([numbers(name, columns[name]) for name in self.names])

    def mapping(self, event: Event) -> dict[str, Any]:
        """One event's features by name, without those that are missing."""
        return {name: value for name, (value,) in self.columns([event]).items() if value is not None}

    def _look_for_spaces(self, events: list[Event]) -> None:
        """LightGBM stores the name `card age` as `card_age`, so a field with spaces stands in for an absent one."""
        fields = set().union(*events)
        for field in fields:
            if " " in str(field) and (name := field.replace(" ", "_")) in self._never_seen and name not in fields:
                self._getters[name] = column_getter(field)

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
