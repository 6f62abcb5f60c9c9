"""Reading named fields, nested or not, from events."""

from collections.abc import Callable
from typing import Any

Event = dict[str, Any]


def getter(path: str) -> Callable[[Event], object]:
    """Read a field, or None if it is missing. `scores.rules` is a field of that very name, else one inside `scores`."""
    if "." not in path:
        return lambda event: event.get(path)
    names = path.split(".")

    def get(event: Event) -> object:
        if path in event:
            return event[path]
        value: object = event
        for name in names:
            if not isinstance(value, dict):
                return None
            value = value.get(name)
        return value

    return get


def column_getter(path: str) -> Callable[[list[Event]], list[Any]]:
    """Like `getter`, for a batch; a plain name is read without a call for each event."""
    if "." not in path:
        return lambda events: [event.get(path) for event in events]
    get = getter(path)
    return lambda events: list(map(get, events))
