"""Segments get numbered slots, first come first served, so that members can keep them in arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from reweigh.experts.learning.compiled import kernel, routine
from reweigh.experts.learning.rules.blend.moments import triangle
from reweigh.experts.learning.rules.member import Flags, Ints, blend
from reweigh.experts.learning.steps import Floats

MAX_SEGMENTS = 10_000
Hashes = NDArray[np.uint64]
_BUCKETS = 32_768
_WHOLE = 65_535


class Segments:
    def __init__(self, hashes: Hashes, limit: int = MAX_SEGMENTS) -> None:
        self.count = 0
        self._limit = max(limit, len(hashes))
        self._hashes = np.zeros(self._limit + 1, np.uint64)
        self._buckets = np.zeros(_BUCKETS, np.uint16)
        self.admit(hashes)

    @property
    def hashes(self) -> Hashes:
        return self._hashes[1 : self.count + 1].copy()

    def admit(self, hashes: Hashes) -> Ints:
        """Return each hash's slot, giving new ones a slot while there is room, and 0 after that."""
        slots = np.empty(len(hashes), np.int64)
        self.count = _look_up(np.array(hashes), slots, self._hashes, self._buckets, self.count, self._limit)
        return slots

    def find(self, hashes: Hashes) -> Ints:
        slots = np.empty(len(hashes), np.int64)
        _look_up(np.array(hashes), slots, self._hashes, self._buckets, self.count, 0)
        return slots


def segments_within_budget(experts: int) -> int:
    """A segment's memory grows with the square of the experts, so past 19 of them fewer segments fit."""
    return min(MAX_SEGMENTS, 2_000_000 // triangle(experts))


def rough(weights: Floats, known: Flags) -> NDArray[np.uint16]:
    """Segments' weights as workers get them, in two bytes each. A last row of zeros stands for all later slots."""
    rows = np.flatnonzero(known)
    table = np.zeros((rows.max(initial=-1) + 2, weights.shape[1]), np.uint16)
    table[rows] = np.rint(weights[rows] * _WHOLE)
    return table


@routine
def blend_roughly(weights: Floats, answers: Floats, used: Floats, said: Floats) -> None:
    """Blend as workers will, with the weights that `rough` gives them."""
    for i in range(len(weights)):
        used[i] = np.rint(weights[i] * _WHOLE)
    blend(used, answers, used, said)


def with_room(array: NDArray[Any], slots: Ints) -> NDArray[Any]:
    """Lengthen an array of one row per slot with zeros, to the power of two that holds these slots."""
    needed = int(slots.max(initial=0)) + 1
    if needed <= len(array):
        return array
    longer = np.zeros((min(1 << (needed - 1).bit_length(), MAX_SEGMENTS + 1), *array.shape[1:]), array.dtype)
    longer[: len(array)] = array
    return longer


@kernel
def _look_up(wanted: Hashes, slots: Ints, hashes: Hashes, buckets: NDArray[np.uint16], count: int, limit: int) -> int:
    for k in range(len(wanted)):
        bucket = np.int64((wanted[k] * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(49))
        while buckets[bucket] and hashes[buckets[bucket]] != wanted[k]:
            bucket = (bucket + 1) % _BUCKETS
        if wanted[k] and not buckets[bucket] and count < limit:
            count += 1
            buckets[bucket], hashes[count] = count, wanted[k]
        slots[k] = buckets[bucket]
    return count
