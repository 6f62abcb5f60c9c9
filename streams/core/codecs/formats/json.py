"""Reading JSON."""

from collections.abc import Callable, Iterable
from typing import Any, TypedDict

import msgspec
import orjson
from pydantic_core import from_json

from reweigh.streams.core.codecs.values import BadRecord, Reason

BatchReader = Callable[[list[Any]], list[dict[str, Any]] | None]
"""Reads a batch of values that are all JSON objects, and returns None for any other."""


def read_json(value: bytes) -> Any:
    try:
        return orjson.loads(value)
    except orjson.JSONDecodeError as error:
        # Python's json writes a failed model's score as NaN or Infinity. That costs the answer, not the event.
        try:
            return from_json(value, allow_inf_nan=True)
        except ValueError:
            raise BadRecord(Reason.BAD_JSON, str(error)) from None


def read_objects(values: list[Any]) -> list[dict[str, Any]] | None:
    try:
        objects = list(map(orjson.loads, values))
    except orjson.JSONDecodeError:
        return None
    return objects if set(map(type, objects)) == {dict} else None


def narrow_reader(wanted: Iterable[str], unwanted: Iterable[str]) -> BatchReader:
    """Build only the `wanted` fields of each object. An `unwanted` one that is not null fails the batch.

    The names must be ASCII: msgspec 0.23 never matches any other key of a TypedDict.
    """
    types = dict.fromkeys(wanted, Any) | dict.fromkeys(unwanted, None)
    decode = msgspec.json.Decoder(TypedDict("Wanted", types, total=False)).decode  # type: ignore[operator]

    def read(values: list[Any]) -> list[dict[str, Any]] | None:
        try:
            return list(map(decode, values))
        except (ValueError, TypeError, RecursionError):
            return None

    return read
