"""Records on their way to the rejects topic: where each came from, why it is there, and how it is written."""

from typing import NamedTuple

from msgspec import Struct, msgpack

from reweigh.experts.lifecycle import Label
from reweigh.streams.core.codecs.values import Reason
from reweigh.streams.core.topics.routed import OFFSET, SOURCE, Original, Rows, Section

HEADER_BYTES = 1536
MAX_WAITING_LABELS = 100
"""For one id. Past it one that could not win is rejected, so that a stuck id cannot grow without bound."""
UNHEARD = {
    Reason.LATE_LABEL: "the label came after its event's ttl had ended",
    Reason.ORPHAN_LABEL: "no event with this id came within ttl of the label",
    Reason.TOO_MANY_LABELS: f"more than {MAX_WAITING_LABELS} labels were waiting for this id",
}


class Origin(Struct, array_like=True, gc=False):
    topic: str
    partition: int
    offset: int
    original: Original


class Reject(NamedTuple):
    reason: Reason
    detail: str
    origin: Origin

    def record(self, record_bytes: int) -> tuple[bytes | None, bytes | None, list[tuple[str, bytes | None]]]:
        """Its key, value and headers."""
        origin = self.origin
        original = origin.original.fitted(record_bytes - HEADER_BYTES)
        said = {
            "reason": self.reason,
            "detail": self.detail,
            "topic": origin.topic,
            "partition": origin.partition,
            "offset": origin.offset,
        }
        if original.cut_from:
            said["truncated_from"] = original.cut_from
        own = [header for header in original.headers if header[0] not in said]
        return original.key, original.value, [*own, *((name, str(value).encode()) for name, value in said.items())]


def origin_of(section: Section, text: bytes, numbers: list[float]) -> Origin:
    partition = section.sources[int(numbers[SOURCE])].partition
    return Origin(section.topic, partition, int(numbers[OFFSET]), msgpack.decode(text, type=Original))


def bad_records(section: Section, rows: Rows) -> list[Reject]:
    """Those that intake could not read."""
    return [
        Reject(*msgpack.decode(why, type=tuple[Reason, str]), origin_of(section, text, numbers))
        for why, text, numbers in rows.each()
    ]


def unheard(label: Label, reason: Reason) -> Reject:
    """A label that waited for its event in vain."""
    return Reject(reason, UNHEARD[reason], msgpack.decode(label.record or b"", type=Origin))
