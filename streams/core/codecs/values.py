"""Reading the values in users' records: JSON, ids, times and labels."""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from enum import StrEnum
from typing import Any

import orjson
from pydantic_core import from_json

from reweigh.experts.lifecycle import LabelValue
from reweigh.experts.task import Task

MAX_ID_BYTES = 1024
MAX_TIME_CHARACTERS = 64
MAX_ECHO_BYTES = 256
MAX_MAGNITUDE = 1e100
"""Of a label. Its square, summed over any stream, still fits a float."""
MAX_WEIGHT = 1e15
MILLISECONDS_FROM = 1e11
"""As seconds this is the year 5138, and as milliseconds 1973."""


class Reason(StrEnum):
    """Why a record went to rejects."""

    TOMBSTONE = "tombstone"
    BAD_JSON = "bad_json"
    NOT_AN_OBJECT = "not_an_object"
    NO_ID = "no_id"
    BAD_ID = "bad_id"
    BAD_TIME = "bad_time"
    BAD_LABEL = "bad_label"
    BAD_WEIGHT = "bad_weight"
    NO_PREDICTION = "no_prediction"
    LATE_LABEL = "late_label"
    ORPHAN_LABEL = "orphan_label"
    TOO_MANY_LABELS = "too_many_labels"


class BadRecord(Exception):
    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


def read_objects(values: list[Any]) -> list[dict[str, Any]]:
    with suppress(orjson.JSONDecodeError):
        objects = list(map(orjson.loads, values))
        if set(map(type, objects)) == {dict}:
            return objects
    return list(map(_read_object, values))


def _read_object(value: bytes | None) -> dict[str, Any]:
    if value is None:
        raise BadRecord(Reason.TOMBSTONE, "the record has no value")
    try:
        fields = orjson.loads(value)
    except orjson.JSONDecodeError as error:
        # Python's json writes a failed model's score as NaN or Infinity. That costs the answer, not the event.
        try:
            fields = from_json(value, allow_inf_nan=True)
        except ValueError:
            raise BadRecord(Reason.BAD_JSON, str(error)) from None
    if type(fields) is not dict:
        raise BadRecord(Reason.NOT_AN_OBJECT, "the value must be a JSON object")
    return fields


def read_ids(written: list[Any]) -> list[bytes]:
    if set(map(type, written)) == {str}:
        keys = list(map(str.encode, written))
        if all(keys) and max(map(len, keys)) <= MAX_ID_BYTES:
            return keys
    return list(map(read_id, written))


def read_id(written: object) -> bytes:
    """Return the one spelling of an id: `7` and `"7"` give the same bytes."""
    if type(written) is str:
        key = written.encode()
    elif type(written) is int and -(2**63) <= written < 2**64:
        key = b"%d" % written
    elif written is None:
        raise BadRecord(Reason.NO_ID, "the record has no id")
    else:
        raise BadRecord(Reason.BAD_ID, "an id must be text, or an integer of at most 64 bits")
    if not 0 < len(key) <= MAX_ID_BYTES:
        raise BadRecord(Reason.BAD_ID, f"an id must have 1 to {MAX_ID_BYTES} bytes")
    return key


def read_time(written: object) -> float:
    """Return epoch seconds, from epoch seconds or milliseconds, or ISO 8601, which is UTC if it names no zone."""
    if (type(written) is float or type(written) is int) and abs(written) < 1000 * MILLISECONDS_FROM:
        return written / 1000 if abs(written) >= MILLISECONDS_FROM else float(written)
    if type(written) is str and len(written) <= MAX_TIME_CHARACTERS:
        try:
            moment = datetime.fromisoformat(written)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        except ValueError:
            pass
    raise BadRecord(Reason.BAD_TIME, "time must be epoch seconds or milliseconds, or ISO 8601")


def check_echoes(written: list[Any]) -> None:
    """Check events' times, which are only echoed, and so may be any small values."""
    with suppress(orjson.JSONEncodeError):
        if set(map(type, written)) <= {float} or max(map(len, map(orjson.dumps, written))) <= MAX_ECHO_BYTES:
            return
    raise BadRecord(Reason.BAD_TIME, f"an event's time may take at most {MAX_ECHO_BYTES} bytes")


def read_weight(written: object) -> float:
    if (type(written) is float or type(written) is int) and 0 <= written <= MAX_WEIGHT:
        return float(written)
    raise BadRecord(Reason.BAD_WEIGHT, f"weight must be a number from 0 to {MAX_WEIGHT:g}")


def label_reader(task: Task) -> Callable[[Any], LabelValue]:
    """Return the function that checks a label of this task. The label must not be null."""
    positions = {name: float(position) for position, name in enumerate(task.classes)}

    def binary(written: Any) -> float:
        if written == 0 or written == 1:
            return float(written)
        raise BadRecord(Reason.BAD_LABEL, "a binary label must be 0, 1, false, true or null")

    def multiclass(written: Any) -> float:
        if type(written) in (str, int) and str(written) in positions:
            return positions[str(written)]
        raise BadRecord(Reason.BAD_LABEL, "the label is not one of the config's classes")

    def number(written: Any) -> float:
        if type(written) in (float, int) and abs(written) <= MAX_MAGNITUDE:
            return float(written)
        raise BadRecord(Reason.BAD_LABEL, f"the label must be a number within ±{MAX_MAGNITUDE:g}")

    def vector(written: Any) -> list[float]:
        if type(written) is list and len(written) == task.outputs:
            return [number(part) for part in written]
        raise BadRecord(Reason.BAD_LABEL, f"the label must be a list of {task.outputs} numbers")

    if task.kind == "regression":
        return number if task.outputs == 1 else vector
    return binary if task.kind == "binary" else multiclass
