"""Writing which models were asked. That is nearly always the same for a whole batch, and is then encoded once."""

from collections.abc import Callable

from reweigh.streams.core.rows import EventRows, Models


def models_column(events: EventRows, write: Callable[[Models], bytes], absent: bytes) -> list[bytes]:
    column = events.models or [None]
    if column.count(first := column[0]) == len(column):
        return [write(first) if first else absent] * len(events)
    return [write(models) if models else absent for models in column]
