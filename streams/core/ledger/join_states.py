"""The stored case of each id, and the short cut for those whose life is plain.

Nearly every id is one event and then at most one timely label. Such a case is stored as a fixed record, which numpy
reads and writes for a whole batch with no object per event. Anything else that happens to an id takes `Lifecycle`,
after which its case is stored as MessagePack.

| first byte | the rest |
|---|---|
| `o`, open | the event's stamp; its receipt |
| `l`, labelled | the event's stamp; the label's stamp, time (NaN for none), weight and value; the receipt |
| any other | with it, a `JoinState` in MessagePack |
"""

import math
import struct
from itertools import compress

import numpy as np
from msgspec import msgpack

from reweigh.experts.learning.rules.member import Flags
from reweigh.experts.learning.steps import Floats, Step, Steps
from reweigh.experts.lifecycle import TRANSITIONS, Event, JoinState, Label, as_vectors
from reweigh.experts.task import Task
from reweigh.streams.core.ledger.keyed_state import KeyedState, Store
from reweigh.streams.core.ledger.layouts import LAYOUT_BYTES, Lesson, Stored
from reweigh.streams.core.topics.routed import STAMP, VALUE, WEIGHT, Rows

PREFIX = b"c"
OPEN, LABELLED = b"ol"

_HEAD = struct.Struct("<Bd")
_decode_case = msgpack.Decoder(JoinState).decode


def decode_case(data: bytes, outputs: int) -> JoinState:
    if data[0] not in (OPEN, LABELLED):
        return _decode_case(data)
    state, stamp = _HEAD.unpack_from(data)
    if state == OPEN:
        return JoinState([Event(stamp, data[_HEAD.size :])])
    numbers = struct.unpack_from(f"<{3 + outputs}d", data, _HEAD.size)
    label = label_from(*numbers)
    return JoinState([Event(stamp, data[_HEAD.size + 8 * len(numbers) :], label, label.stamp)])


def label_from(stamp: float, time: float, weight: float, *value: float) -> Label:
    said = None if math.isnan(value[0]) else value[0] if len(value) == 1 else list(value)
    return Label(stamp, said, None if math.isnan(time) else time, weight)


class JoinStates(KeyedState[JoinState]):
    def __init__(self, store: Store, task: Task, ttl: float) -> None:
        super().__init__(store, PREFIX, JoinState, lambda data: decode_case(data, task.outputs))
        self._task, self._ttl = task, ttl

    def begin(self, ids: list[bytes], stamps: Floats, receipts: Stored) -> tuple[Flags, list[Lesson]]:
        """Open a case for each event whose id is unknown, and return which those are."""
        keys, stored = self._look_up(ids)
        plain = _firsts(ids)
        if any(stored):
            plain &= np.array([data is None for data in stored])
        stamps, receipts = stamps[plain], receipts[plain]
        if not (count := len(stamps)):
            return plain, []
        self._write(keys, plain, OPEN, stamps[:, None], receipts)
        served, nothing = np.full(count, Step.SERVED, np.uint8), np.zeros((count, self._task.width))
        return plain, [(Steps(served, stamps, stamps, nothing, np.ones(count)), receipts)]

    def join(self, labels: Rows) -> tuple[Flags, list[Lesson]]:
        """Join each label that finds a lone open event and is in time for it, and return which those are."""
        keys, stored = self._look_up(labels.keys)
        if not (sample := next((data for data in stored if data and data[0] == OPEN), None)):
            return np.zeros(len(keys), np.bool_), []
        size, blank = len(sample), bytes(len(sample))
        held = b"".join([data if data and len(data) == size else blank for data in stored])
        records = np.frombuffer(held, [("state", "u1"), ("stamp", "<f8"), ("receipt", "u1", size - _HEAD.size)])
        layout = np.frombuffer(sample, np.uint8, LAYOUT_BYTES, _HEAD.size)

        served_at, at = records["stamp"], labels.numbers[:, STAMP]
        plain = _firsts(labels.keys) & (records["state"] == OPEN) & ~np.isnan(labels.numbers[:, VALUE])
        plain &= (records["receipt"][:, :LAYOUT_BYTES] == layout).all(axis=1)
        plain &= (served_at <= at) & (at <= served_at + self._ttl)
        records, numbers = records[plain], labels.numbers[plain]
        if not (count := len(numbers)):
            return plain, []
        served_at, receipts = records["stamp"], records["receipt"]
        self._write(keys, plain, LABELLED, np.column_stack([served_at, numbers[:, STAMP:]]), receipts)
        columns = (numbers[:, STAMP], served_at, as_vectors(numbers[:, VALUE:], self._task), numbers[:, WEIGHT])
        steps = TRANSITIONS["open", "label"]
        return plain, [(Steps(np.full(count, step, np.uint8), *columns), receipts) for step in steps]

    def _write(self, keys: list[bytes], chosen: Flags, state: int, numbers: Floats, receipts: Stored) -> None:
        states = np.full((len(numbers), 1), state, np.uint8)
        records = np.concatenate([states, np.ascontiguousarray(numbers, "<f8").view(np.uint8), receipts], axis=1)
        values = records.view(f"V{records.shape[1]}").ravel().tolist()
        self._changed.update(zip(compress(keys, chosen.tolist()), values, strict=True))


def _firsts(ids: list[bytes]) -> Flags:
    """Whether each is the first of its id."""
    if len(set(ids)) == len(ids):
        return np.ones(len(ids), np.bool_)
    firsts = np.zeros(len(ids), np.bool_)
    firsts[list(dict(zip(reversed(ids), reversed(range(len(ids))), strict=True)).values())] = True
    return firsts
