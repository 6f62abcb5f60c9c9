"""Records on their way to the rejects topic: where each came from, why it is there, and how it is written."""

from typing import NamedTuple

from msgspec import Struct, msgpack

from reweigh.streams.core.codecs.predictions import OutputRecord
from reweigh.streams.core.codecs.values import Reason
from reweigh.streams.core.rows import LabelRows, Original, RejectRows
from reweigh.streams.core.topics.routed import Section

HEADER_BYTES = 1536


class Origin(Struct, array_like=True, gc=False):
    topic: str
    partition: int
    offset: int
    original: Original


class Reject(NamedTuple):
    reason: Reason
    detail: str
    origin: Origin

    def record(self, record_bytes: int, compacted: bool = False) -> OutputRecord:
        """Compaction refuses a record with no key, and erases one with no value or whose key comes again. So on a
        `compacted` topic the key says where the record came from, and its own key goes into a header."""
        origin = self.origin
        place = f"{origin.topic}/{origin.partition}/{origin.offset}".encode() if compacted else b""
        original = origin.original.truncated(record_bytes - HEADER_BYTES - len(place))
        added = {
            "reason": self.reason,
            "detail": self.detail,
            "topic": origin.topic,
            "partition": origin.partition,
            "offset": origin.offset,
        }
        if original.cut_from:
            added["truncated_from"] = original.cut_from
        own = [header for header in original.headers if header[0] not in added]
        headers = [*own, *((name, str(value).encode()) for name, value in added.items())]
        if compacted:
            return place, original.value or b"", headers if original.key is None else [*headers, ("key", original.key)]
        return original.key, original.value, headers


def origin_of(section: Section, rows: LabelRows | RejectRows, row: int) -> Origin:
    partition = section.sources[rows.source.item(row)].partition
    return Origin(section.topic, partition, rows.offset.item(row), msgpack.decode(rows.original[row], type=Original))


def bad_records(section: Section, rows: RejectRows) -> list[Reject]:
    """Those that intake could not read."""
    return [
        Reject(Reason(rows.reason[row]), rows.detail[row], origin_of(section, rows, row)) for row in range(len(rows))
    ]
