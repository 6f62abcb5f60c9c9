"""Segments get numbered slots, so that rules can keep them in arrays.

Slots are given first come, first served. Once all are taken, a segment with none takes over a slot when it has lately
been seen more than twice as often as the slot's holder. So a value that comes once never displaces anything, and
segments in use displace those that are not. Counts are capped, and halved now and then, so that only recent use counts.

Source: Einziger, Friedman and Manes, "TinyLFU: a highly efficient cache admission policy", 2017.
"""

from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reweigh.experts.learning.compiled import kernel, routine
from reweigh.experts.learning.steps import Flags, Floats, Hashes, Ints, Records, Step, Steps
from reweigh.experts.learning.stored import Fields, State, from_state, record_type, require, to_state

MAX_SEGMENTS = 10_000
_BUCKETS = 32_768
_CANDIDATES = 4096
_MOST_USES = 15
_HOLDERS_COMPARED = 8
_HALVING_EVENTS = 10
"""Counts are halved after this many events for each slot."""

HOLDER = record_type(
    uses=int,
    since=float,  # when it took the slot over. Events served earlier were not counted in it
)
CANDIDATE = record_type(hash=np.uint64, uses=int)
SEGMENT_COUNTERS = record_type(
    slots=int,  # in use
    events=int,  # with a segment, since counts were halved
    cursor=int,  # where the search for a little-used slot goes on
)


class SegmentState(NamedTuple):
    hashes: Annotated[Hashes, "slots"]
    """Slot 0 stands for no segment."""
    holders: Annotated[Records, "slots", HOLDER]
    candidates: Annotated[Records, "candidates", CANDIDATE]
    """Segments that want a slot. Those that share an entry wear each other's count down."""
    counters: Annotated[Records, "1", SEGMENT_COUNTERS]


class SegmentSteps(NamedTuple):
    segment: Hashes
    step: NDArray[np.uint8]
    served_at: Floats


class SlotIndex:
    """Finds the slots of the segments that were published. The first hash has slot 1."""

    def __init__(self, hashes: Hashes) -> None:
        self.hashes = np.concatenate([np.zeros(1, np.uint64), hashes])
        self.buckets = np.zeros(_BUCKETS, np.uint16)
        _index(self.hashes, self.buckets)

    def find(self, segments: Hashes) -> Ints:
        slots = np.empty(len(segments), np.int64)
        _find(np.array(segments), self.hashes, self.buckets, slots)
        return slots


class Segments:
    def __init__(self, limit: int) -> None:
        holders = np.zeros(limit + 1, HOLDER)
        holders["since"] = -np.inf
        candidates, counters = np.zeros(_CANDIDATES, CANDIDATE), np.zeros(1, SEGMENT_COUNTERS)
        self._state = SegmentState(np.zeros(limit + 1, np.uint64), holders, candidates, counters)
        self._buckets = np.zeros(_BUCKETS, np.uint16)

    @property
    def count(self) -> int:
        return int(self._state.counters[0]["slots"])

    @property
    def hashes(self) -> Hashes:
        return self._state.hashes[1 : self.count + 1].copy()

    def assign(self, segments: Hashes, steps: Steps) -> tuple[Ints, Flags]:
        """Return each step's slot, and whether the slot has just passed to its segment from another."""
        slots, reassigned = np.zeros(len(segments), np.int64), np.zeros(len(segments), np.bool_)
        if segments.any():
            of_segments = SegmentSteps(np.array(segments), steps.step, steps.served_at)
            _assign(of_segments, self._state, self._buckets, slots, reassigned)
        return slots, reassigned

    def dump(self) -> State:
        state, used = self._state, slice(self.count + 1)
        return to_state(state._replace(hashes=state.hashes[used], holders=state.holders[used]))

    def load(self, state: State) -> None:
        """If the limit has fallen, the segments in the last slots lose them."""
        stored = from_state(SegmentState, state, candidates=_CANDIDATES)
        require(len(stored.hashes), "there is no slot 0")
        check_hashes(stored.hashes[1:])
        used = slice(min(len(stored.hashes), len(self._state.hashes)))
        self._state.hashes[used], self._state.holders[used] = stored.hashes[used], stored.holders[used]
        self._state = self._state._replace(candidates=stored.candidates, counters=stored.counters)
        self._state.counters["slots"] = used.stop - 1
        _index(self._state.hashes[used], self._buckets)


def check_hashes(hashes: Hashes) -> None:
    require(hashes.dtype == np.uint64 and hashes.ndim == 1 and len(hashes) <= MAX_SEGMENTS, "too many segments")
    require(hashes.all() and len(np.unique(hashes)) == len(hashes), "a segment has two slots")


def with_room(state: Fields, slots: Ints, max_slot: int) -> Fields:
    """Lengthen arrays of one row per slot with zeros, to the power of two that holds these slots."""
    rows, needed = len(state[0]), int(slots.max(initial=0)) + 1
    if needed <= rows:
        return state
    more = min(1 << (needed - 1).bit_length(), max_slot + 1) - rows
    return state._make(np.concatenate([array, np.zeros((more, *array.shape[1:]), array.dtype)]) for array in state)


@routine
def _home(segment: np.uint64) -> int:
    return np.int64((segment * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(49))  # type: ignore[return-value]


@routine
def _bucket(segment: np.uint64, hashes: Hashes, buckets: NDArray[np.uint16]) -> int:
    """The bucket that holds this segment's slot, or the empty one where it belongs."""
    bucket = _home(segment)
    while buckets[bucket] and hashes[buckets[bucket]] != segment:
        bucket = (bucket + 1) % _BUCKETS
    return bucket


@routine
def _remove(segment: np.uint64, hashes: Hashes, buckets: NDArray[np.uint16]) -> None:
    """Empty its bucket, then place afresh the segments after it, whose search may have led through that bucket."""
    bucket = _bucket(segment, hashes, buckets)
    buckets[bucket] = 0
    while buckets[(bucket + 1) % _BUCKETS]:
        bucket = (bucket + 1) % _BUCKETS
        slot, buckets[bucket] = buckets[bucket], 0
        buckets[_bucket(hashes[slot], hashes, buckets)] = slot


@kernel
def _index(hashes: Hashes, buckets: NDArray[np.uint16]) -> None:
    for slot in range(1, len(hashes)):
        buckets[_bucket(hashes[slot], hashes, buckets)] = slot


@kernel
def _find(segments: Hashes, hashes: Hashes, buckets: NDArray[np.uint16], slots: Ints) -> None:
    for k in range(len(segments)):
        slots[k] = buckets[_bucket(segments[k], hashes, buckets)]


@routine
def _challenge(segment: np.uint64, state: SegmentState) -> int:
    """Count one use of a segment that has no slot. Return the slot that it has earned, or 0."""
    candidate, counters = state.candidates[_home(segment) % _CANDIDATES], state.counters[0]
    if candidate["hash"] != segment and candidate["uses"] > 0:
        candidate["uses"] -= 1
        return 0
    candidate["hash"], candidate["uses"] = segment, min(candidate["uses"] + 1, _MOST_USES)
    if candidate["uses"] < 2:
        return 0
    weakest = 0
    for _ in range(_HOLDERS_COMPARED):
        slot = counters["cursor"] % counters["slots"] + 1
        counters["cursor"] = slot
        if not weakest or state.holders[slot]["uses"] < state.holders[weakest]["uses"]:
            weakest = slot
    if candidate["uses"] <= 2 * state.holders[weakest]["uses"]:
        return 0
    state.holders[weakest]["uses"], candidate["uses"] = candidate["uses"] - 1, 0
    return weakest


@routine
def _count_event(slot: int, state: SegmentState) -> None:
    counters = state.counters[0]
    if slot:
        state.holders[slot]["uses"] = min(state.holders[slot]["uses"] + 1, _MOST_USES)
    counters["events"] += 1
    if counters["events"] >= _HALVING_EVENTS * len(state.holders):
        counters["events"] = 0
        for index in range(len(state.holders)):
            state.holders[index]["uses"] //= 2
        for index in range(_CANDIDATES):
            state.candidates[index]["uses"] //= 2


@routine
def _admit(segment: np.uint64, served: bool, state: SegmentState, buckets: NDArray[np.uint16]) -> int:
    """Give a segment a free slot or, if there is none, one that it has earned. Return the slot, or 0."""
    counters = state.counters[0]
    if counters["slots"] < len(state.hashes) - 1:
        counters["slots"] += 1
        slot: int = counters["slots"]
    else:
        slot = _challenge(segment, state) if served and counters["slots"] else 0
        if slot == 0:
            return 0
        _remove(state.hashes[slot], state.hashes, buckets)
    state.hashes[slot] = segment
    buckets[_bucket(segment, state.hashes, buckets)] = slot
    return slot


@kernel
def _assign(
    steps: SegmentSteps, state: SegmentState, buckets: NDArray[np.uint16], slots: Ints, reassigned: Flags
) -> None:
    for k in range(len(slots)):
        segment, served = steps.segment[k], steps.step[k] == Step.SERVED
        if segment == 0:
            continue
        slots[k] = buckets[_bucket(segment, state.hashes, buckets)]
        if slots[k] == 0:
            full = state.counters[0]["slots"] == len(state.hashes) - 1
            slots[k] = _admit(segment, served, state, buckets)
            if full and slots[k] > 0:
                state.holders[slots[k]]["since"], reassigned[k] = steps.served_at[k], True
        if served:
            _count_event(slots[k], state)
        if steps.served_at[k] < state.holders[slots[k]]["since"]:
            slots[k] = 0
