"""The stored join state of each id, and a fast path for the two commonest transitions.

Nearly every id is one event and then at most one timely label. Such a state is stored as a fixed record, which numpy
reads and writes for a whole batch with no object per event. Anything else that happens to an id takes `Lifecycle`,
after which its state is stored as MessagePack. The first byte names the layout, so a new layout takes a new byte.

| first byte | the rest |
|---|---|
| `o`, open | the event's stamp; its receipt |
| `l`, labelled | the event's stamp; the label's stamp, time (NaN for none), weight and value; the receipt |
| any other | a `JoinState`, as `RowFormat` writes it |
"""

import math
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reweigh.experts.formats import RowFormat
from reweigh.experts.learning.steps import Floats, Step, Steps
from reweigh.experts.lifecycle import TRANSITIONS, JoinState, Label, PendingEvent, as_vectors
from reweigh.experts.task import Task
from reweigh.streams.core.ledger.keyed_state import KeyedState, Store
from reweigh.streams.core.ledger.layouts import LAYOUT_BYTES, OutcomeBatch, StoredReceipts
from reweigh.streams.core.rows import LabelRows

PREFIX = b"c"
OPEN, LABELLED = b"ol"

_HEAD = struct.Struct("<Bd")


class OpenEvent(NamedTuple):
    stamp: float
    receipt: memoryview


class JoinStateFormat(RowFormat[JoinState]):
    def __init__(self, outputs: int) -> None:
        super().__init__("a pending event", JoinState)
        self._label = struct.Struct(f"<{3 + outputs}d")

    def decode(self, data: bytes) -> JoinState:
        if data[0] not in (OPEN, LABELLED):
            return super().decode(data)
        state, stamp = _HEAD.unpack_from(data)
        if state == OPEN:
            return JoinState([PendingEvent(stamp, data[_HEAD.size :])])
        label = label_from(*self._label.unpack_from(data, _HEAD.size))
        return JoinState([PendingEvent(stamp, data[_HEAD.size + self._label.size :], label, label.stamp)])


def label_from(stamp: float, time: float, weight: float, *numbers: float) -> Label:
    value = None if math.isnan(numbers[0]) else numbers[0] if len(numbers) == 1 else list(numbers)
    return Label(stamp, value, None if math.isnan(time) else time, weight)


def label_numbers(labels: LabelRows) -> Floats:
    """A row for each label, as `label_from` takes it and a labelled record holds it."""
    return np.column_stack([labels.stamp, labels.time, labels.weight, labels.value])


class JoinStates(KeyedState[JoinState]):
    def __init__(self, store: Store, task: Task, ttl: float) -> None:
        super().__init__(store, PREFIX, JoinState, JoinStateFormat(task.outputs))
        self._task, self._ttl = task, ttl

    def begin(
        self, ids: list[bytes], stamps: Floats, receipts: StoredReceipts
    ) -> tuple[NDArray[np.bool_], list[OutcomeBatch]]:
        """Open a state for each event whose id is unknown, and return which those are."""
        keys, stored = self._look_up(ids)
        plain = _firsts(ids)
        if any(stored):
            plain &= np.array([data is None for data in stored])
        stamps, receipts = stamps[plain], receipts[plain]
        if not (count := len(stamps)):
            return plain, []
        self._write(keys, plain, OPEN, stamps[:, None], receipts)
        served, nothing = np.full(count, Step.SERVED, np.uint8), np.zeros((count, self._task.width))
        return plain, [OutcomeBatch(Steps(served, stamps, stamps, nothing, np.ones(count)), receipts)]

    def join(self, labels: LabelRows) -> tuple[NDArray[np.bool_], list[OutcomeBatch]]:
        """Join each label that finds a lone open event and is in time for it, and return which those are."""
        keys, stored = self._look_up(labels.key)
        if not (sample := next((data for data in stored if data and data[0] == OPEN), None)):
            return np.zeros(len(keys), np.bool_), []
        size, blank = len(sample), bytes(len(sample))
        held = b"".join([data if data and len(data) == size else blank for data in stored])
        records = np.frombuffer(held, [("state", "u1"), ("stamp", "<f8"), ("receipt", "u1", size - _HEAD.size)])
        layout = np.frombuffer(sample, np.uint8, LAYOUT_BYTES, _HEAD.size)

        plain = _firsts(labels.key) & (records["state"] == OPEN) & ~np.isnan(labels.value[:, 0])
        plain &= (records["receipt"][:, :LAYOUT_BYTES] == layout).all(axis=1)
        plain &= (records["stamp"] <= labels.stamp) & (labels.stamp <= records["stamp"] + self._ttl)
        records, labels = records[plain], labels.where(plain)
        if not (count := len(labels)):
            return plain, []
        served_at, receipts = records["stamp"], records["receipt"]
        self._write(keys, plain, LABELLED, np.column_stack([served_at, label_numbers(labels)]), receipts)
        columns = (labels.stamp, served_at, as_vectors(labels.value, self._task), labels.weight)
        steps = TRANSITIONS["open", "label"]
        return plain, [OutcomeBatch(Steps(np.full(count, step, np.uint8), *columns), receipts) for step in steps]

    @contextmanager
    def edit_open_events(self, ids: list[bytes]) -> Iterator[dict[bytes, OpenEvent | None]]:
        """Yield each stored id's event, whose receipt may be changed in place; None unless it is a lone open one."""
        keys, stored = self._look_up(ids)
        events: dict[bytes, OpenEvent | None] = {}
        for id_, data in zip(ids, stored, strict=True):
            if data and data[0] == OPEN:
                events[id_] = OpenEvent(_HEAD.unpack_from(data)[1], memoryview(bytearray(data[_HEAD.size :])))
            elif data:
                events[id_] = None
        yield events
        for id_, key, data in zip(ids, keys, stored, strict=True):
            if data and (event := events[id_]) and (edited := data[: _HEAD.size] + event.receipt) != data:
                self._changed[key] = edited

    def _write(
        self, keys: list[bytes], chosen: NDArray[np.bool_], state: int, numbers: Floats, receipts: StoredReceipts
    ) -> None:
        states = np.full((len(numbers), 1), state, np.uint8)
        records = np.concatenate([states, np.ascontiguousarray(numbers, "<f8").view(np.uint8), receipts], axis=1)
        values = records.view(f"V{records.shape[1]}").ravel().tolist()
        self._changed.update(zip(compress(keys, chosen.tolist()), values, strict=True))


def _firsts(ids: list[bytes]) -> NDArray[np.bool_]:
    """Whether each is the first of its id."""
    if len(set(ids)) == len(ids):
        return np.ones(len(ids), np.bool_)
    firsts = np.zeros(len(ids), np.bool_)
    firsts[list(dict(zip(reversed(ids), reversed(range(len(ids))), strict=True)).values())] = True
    return firsts
