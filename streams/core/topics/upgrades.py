"""Upgrade steps for version 1 of the rows, which kept all their numbers in one unnamed table."""

from typing import Any

import numpy as np
import orjson
from msgspec import msgpack

from reweigh.streams.core.rows import AnswerRows, AnyRows, EventRows, LabelRows, RejectRows


def name_routed_columns(batch: Any) -> Any:
    columns, sections, watermarks = batch
    upgraded = [
        [topic, sources, _rows(kind, keys, texts, np.frombuffer(numbers, "<f8").reshape(len(keys), -1), columns)]
        for kind, topic, sources, keys, texts, numbers in sections
    ]
    return [columns, upgraded, watermarks]


def name_held_fields(gathering: Any) -> Any:
    held, answers = gathering
    events = [(_rows("events", [b""], [text], np.array([numbers]), names), names) for _, text, numbers, names in held]
    return [[_held(row, names) for row, names in events if isinstance(row, EventRows)], answers]


def _held(row: EventRows, columns: Any) -> list[Any]:
    arrays = (row.stamp, row.id_is_number, row.segment, row.answers, row.context)
    stamp, id_is_number, segment, answers, context = (array[0].tolist() for array in arrays)
    return [stamp, id_is_number, row.time[0], None, segment, answers, context, columns]


def _rows(kind: str, keys: list[bytes], texts: list[bytes], numbers: Any, columns: Any) -> AnyRows:
    source, offset, stamp = numbers[:, 0].astype(np.int64), numbers[:, 1].astype(np.int64), numbers[:, 2]
    rest = numbers[:, 3:]
    if kind == "labels":
        return LabelRows(source, offset, stamp, keys, rest[:, 0], rest[:, 1], rest[:, 2:], texts)
    if kind == "answers":
        return AnswerRows(source, offset, stamp, keys, [name.decode() for name in texts], rest)
    if kind == "rejects":
        reasons, details = zip(*map(msgpack.decode, keys), strict=True)
        return RejectRows(source, offset, stamp, list(reasons), list(details), texts)
    (_, classes, outputs), experts, _ = columns
    end = 1 + len(experts) * (len(classes) or outputs)
    echoed = [orjson.loads(text + b"}") for text in texts]  # the start of the prediction's JSON
    id_is_number, times = np.array([type(echo["id"]) is int for echo in echoed]), [echo["time"] for echo in echoed]
    segment, answers = rest[:, 0].astype(np.uint64), rest[:, 1:end].reshape(len(keys), len(experts), -1)
    return EventRows(source, offset, stamp, keys, id_is_number, times, None, segment, answers, rest[:, end:])
