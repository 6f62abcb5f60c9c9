"""What an event passes on to its prediction besides its id and time: carried fields, its key and trace headers."""

from collections.abc import Sequence
from itertools import repeat
from operator import attrgetter

import msgspec
import orjson

from reweigh.experts.adapters.fields import column_getter
from reweigh.streams.config import Config
from reweigh.streams.core.codecs.envelopes import RecordFields
from reweigh.streams.core.codecs.fields import InputRecord
from reweigh.streams.core.codecs.values import BadRecord, Reason

MAX_CARRIED_BYTES = 64 << 10
"""Of the carried fields as JSON, and the key."""
MAX_HEADER_BYTES = 2 << 10
"""Headers beyond it are not passed on. A trace is not worth an event."""


class Echo(msgspec.Struct, array_like=True, gc=False):
    """Stored in `EventRows.echo`, so a change to it is a new version of the routed and pending formats."""

    event: bytes | None = None
    """A JSON object."""
    key: bytes | None = None
    headers: list[tuple[str, bytes | None]] = []


_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(Echo).decode


class EchoWriter:
    def __init__(self, config: Config) -> None:
        self._carried = {name: column_getter(name) for name in config.events.carry}
        self._keeps_key = config.predictions.key == "event"
        self._headers = {name.lower() for name in config.predictions.headers}

    def column(self, events: list[RecordFields], records: Sequence[InputRecord]) -> list[bytes | None] | None:
        if not (self._carried or self._keeps_key or any(map(attrgetter("headers"), records))):
            return None
        return list(map(self._echo, self._events(events), records))

    def largest(self) -> bytes:
        """An echo at least as large as any that this config gives."""
        key = b"-" * MAX_CARRIED_BYTES if self._keeps_key else None
        # In Avro a number takes nine bytes, however few it took in JSON.
        event = b'{"":"%b"}' % (b"-" * (MAX_CARRIED_BYTES + 9 * len(self._carried))) if self._carried else None
        return _encode(Echo(event, key, [("", b"-" * MAX_HEADER_BYTES)]))

    def _events(self, events: list[RecordFields]) -> Sequence[bytes | None]:
        if not self._carried:
            return [None] * len(events)
        rows = zip(*(read(events) for read in self._carried.values()), strict=True)
        try:
            return list(map(orjson.dumps, map(dict, map(zip, repeat(self._carried), rows))))
        except orjson.JSONEncodeError:
            detail = "a carried field nests over 250 deep, or holds an integer of over 64 bits"
            raise BadRecord(Reason.TOO_LARGE, detail) from None

    def _echo(self, event: bytes | None, record: InputRecord) -> bytes | None:
        key = record.key if self._keeps_key else None
        if len(event or b"") + len(key or b"") > MAX_CARRIED_BYTES:
            raise BadRecord(Reason.TOO_LARGE, f"the carried fields and the key take over {MAX_CARRIED_BYTES:,} bytes")
        headers, room = [], MAX_HEADER_BYTES
        for name, value in record.headers:
            if name.lower() in self._headers and (size := len(name) + len(value or b"") + 10) <= room:
                headers.append((name, value))
                room -= size
        return None if event is None and key is None and not headers else _encode(Echo(event, key, headers))


def read_echoes(column: list[bytes | None] | None, events: int) -> list[Echo]:
    nothing = Echo()
    return [_decode(echo) if echo else nothing for echo in column] if column else [nothing] * events
