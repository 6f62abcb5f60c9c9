"""A receipt is how one event was served, in a fixed number of bytes. Its layout names what is in it."""

from functools import lru_cache
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from reweigh.experts.errors import StateError
from reweigh.experts.formats import Format
from reweigh.experts.learning.steps import Events, Floats, Receipts
from reweigh.experts.learning.stored import places

BENCHED = -1.0
"""Stands in a receipt for the weight of a benched expert."""


class Layout(Struct, frozen=True, array_like=True):
    experts: tuple[str, ...]
    members: tuple[str, ...]
    context_fields: tuple[str, ...]
    width: int


LAYOUT = Format[Layout]("a receipt's layout", b"rwY", Layout, first_named=b"layout")


@lru_cache(64)
def record_type(layout: Layout) -> np.dtype[np.void]:
    experts, width = len(layout.experts), layout.width
    return np.dtype(
        [
            ("version", "<i8"),
            ("segment", "<u8"),
            ("prediction", "<f8", (width,)),
            ("answers", "<f8", (experts, width)),
            ("said", "<f8", (len(layout.members), width)),
            ("context", "<f8", (len(layout.context_fields),)),
            ("weights", "<f2", (experts,)),
        ]
    )


def write(layout: Layout, events: Events, **fields: object) -> Receipts:
    records = np.empty(len(events.segment), record_type(layout))
    given = {"answers": events.answers, "segment": events.segment, "context": events.context}
    for name, value in (given | fields).items():
        records[name] = value
    return Receipts(_sealed(layout), records.view(np.uint8).reshape(len(records), records.itemsize))


def read(receipts: Receipts, wanted: Layout) -> NDArray[np.void]:
    """Return the receipts as records of the wanted layout. What they do not name is NaN."""
    layout, records = _records(receipts)
    if layout == wanted:
        return records
    if layout.width != wanted.width:
        raise StateError("pending events were served for another task; restore the old task, or use a new name")
    fitted = np.empty(len(records), record_type(wanted))
    for name in ("version", "segment", "prediction"):
        fitted[name] = records[name]
    for name, key in {
        "answers": "experts",
        "weights": "experts",
        "said": "members",
        "context": "context_fields",
    }.items():
        fitted[name] = pick(records[name], places(getattr(wanted, key), getattr(layout, key)))
    return fitted


def read_receipt(layout: bytes, row: bytes) -> dict[str, Any]:
    """Spell out one receipt. An answer or prediction is `width` numbers, or None. Weights have 3 digits."""
    names, (record,) = _records(Receipts(layout, np.frombuffer(row, np.uint8)[None]))
    weights = dict(zip(names.experts, record["weights"].tolist(), strict=True))
    return {
        "prediction": _plain(record["prediction"]),
        "experts": dict(zip(names.experts, map(_plain, record["answers"]), strict=True)),
        "weights": {name: float(f"{max(weight, 0.0):.3g}") for name, weight in weights.items()},
        "benched": [name for name, weight in weights.items() if weight == BENCHED],
        "version": int(record["version"]),
    }


def pick(values: Floats, columns: NDArray[np.int64]) -> Floats:
    """Take these columns of the second axis, with NaN for -1."""
    picked = np.full((len(values), len(columns), *values.shape[2:]), np.nan)
    picked[:, columns >= 0] = values[:, columns[columns >= 0]]
    return picked


def _records(receipts: Receipts) -> tuple[Layout, NDArray[np.void]]:
    layout = _unsealed(receipts.layout)
    record = record_type(layout)
    if receipts.rows.shape[1] != record.itemsize:
        raise StateError(f"damaged receipt: {receipts.rows.shape[1]} bytes where its layout has {record.itemsize}")
    return layout, np.ascontiguousarray(receipts.rows).view(record)[:, 0]


def _plain(vector: Floats) -> list[float] | None:
    return None if np.isnan(vector[0]) else vector.tolist()


@lru_cache(64)
def _sealed(layout: Layout) -> bytes:
    return LAYOUT.encode(layout)


@lru_cache(64)
def _unsealed(data: bytes) -> Layout:
    return LAYOUT.decode(data)
