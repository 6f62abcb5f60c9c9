"""A file's rows, encoded for `reweigh feed` before any is sent, so that a bad row stops it with nothing half done."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

import orjson

from reweigh.experts.adapters.fields import getter
from reweigh.experts.errors import UsageError
from reweigh.streams.config import Config
from reweigh.streams.files.rows import Row, read_rows
from reweigh.streams.files.table import open_table
from reweigh.streams.kafka.commands.feed import Pair

MAX_RECORD_BYTES = 1_000_000
"""With its key, just under what Kafka takes by default."""


@dataclass
class Spool:
    """One line per row: the id, the event and the label as JSON, which has no raw tabs, with tabs between."""

    lines: IO[bytes]
    events: int = 0
    labels: int = 0

    def add(self, row: Row, path: Path) -> None:
        try:
            event, label = (orjson.dumps(part) if part else b"" for part in (row.event, row.label))
        except orjson.JSONEncodeError as error:
            raise UsageError(
                f"{path}: the row with id {row.id!r} cannot be sent as JSON: {error}; correct it"
            ) from None
        if len(event) > MAX_RECORD_BYTES:
            raise UsageError(
                f"{path}: the row with id {row.id!r} is over {MAX_RECORD_BYTES:,} bytes as JSON; shorten it"
            )
        self.lines.write(b"%s\t%s\t%s\n" % (orjson.dumps(row.id), event, label))
        self.events += bool(event)
        self.labels += bool(label)

    def __iter__(self) -> Iterator[Pair]:
        self.lines.seek(0)
        for line in self.lines:
            id_, event, label = line[:-1].split(b"\t")
            yield Pair(orjson.loads(id_).encode(), event, label)


@contextmanager
def spooled(path: Path, config: Config) -> Iterator[Spool]:
    fields = [expert.field for expert in config.experts.values() if expert.field]
    getters = list(map(getter, fields))
    answerable = len(fields) < len(config.experts)
    with TemporaryFile() as lines:
        spool = Spool(lines)
        with open_table(path) as table:
            for row in read_rows(table, config):
                spool.add(row, path)
                answerable = answerable or any(get(row.event or {}) is not None for get in getters)
        # These ids would be spent on empty predictions, and sending the right file afterwards would change nothing.
        if spool.events and not answerable:
            raise UsageError(
                f"{path} has no answer for any expert; add a column such as {fields[0]!r}, or fix the config"
            )
        yield spool
