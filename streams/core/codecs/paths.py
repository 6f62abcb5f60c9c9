"""Where a field's name points: into a record's value, its key or one of its headers."""

from typing import Any, NamedTuple

import orjson

KEY = "@key"
HEADER = "@header."


class Written(NamedTuple):
    key: bytes | None
    value: bytes
    headers: list[tuple[str, bytes]]


def is_in_key(name: str) -> bool:
    return name == KEY or name.startswith(f"{KEY}.")


def write_record(fields: dict[str, Any], key: bytes | None = None) -> Written:
    """Return the JSON record in which a worker finds these fields. `key` is used unless a field names the key.

    A dotted name is written as it is, since a field of that very name is looked for before a nested one.
    """
    value, headers, key_fields = {}, [], {}
    for name, held in fields.items():
        if name == KEY:
            key = None if held is None else _text(held)
        elif is_in_key(name):
            key_fields[name.removeprefix(f"{KEY}.")] = held
        elif not name.startswith(HEADER):
            value[name] = held
        elif held is not None:
            headers.append((name.removeprefix(HEADER), _text(held)))
    return Written(orjson.dumps(key_fields) if key_fields else key, orjson.dumps(value), headers)


def _text(value: object) -> bytes:
    return value.encode() if isinstance(value, str) else orjson.dumps(value)
