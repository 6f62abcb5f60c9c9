"""An expert's smoothed agreement with its peers, and its opposite, diversity. Neither looks at the label."""

from collections.abc import Callable, Iterator

import numpy as np

from reweigh.experts.learning.rules.earcp.agreement import Comparison, Profile, in_spreads
from reweigh.experts.learning.rules.earcp.batch import LabelledBatch
from reweigh.experts.learning.rules.earcp.memory import Memory, Smoother
from reweigh.experts.learning.steps import Floats

PeerChoice = Callable[[Floats], Iterator[Floats]]
"""Yields the profiles again and again, each time with a peer's in every expert's place."""


def all_peers(profiles: Floats) -> Iterator[Floats]:
    experts = profiles.shape[1]
    twice = np.concatenate([profiles, profiles], axis=1)
    return (twice[:, shift : shift + experts] for shift in range(1, experts))


class SampledPeers:
    """Random peers among those awake, with replacement. Draws depend on the seed, the count so far and the names."""

    def __init__(self, memory: Memory, count: int, seed: int) -> None:
        self._count = count
        self._seed = seed
        self._by_name = np.argsort(memory.experts)
        self._drawn = memory.shared("drawn", np.zeros(1))

    def __call__(self, profiles: Floats) -> Iterator[Floats]:
        rows, experts, _ = profiles.shape
        profiles, back = profiles.take(self._by_name, axis=1), np.argsort(self._by_name)
        bits = np.random.PCG64(self._seed).advance(int(self._drawn[0]))
        draws = np.random.Generator(bits).random((rows, experts, self._count))
        self._drawn += draws.size
        awake = ~np.isnan(profiles[:, :, 0])
        awake_first = np.argsort(~awake, axis=1, kind="stable")
        place, present = awake.cumsum(axis=1) - 1, np.maximum(awake.sum(axis=1, keepdims=True), 1)
        row = np.arange(rows)[:, None]
        for draw in np.moveaxis(draws, 2, 0):
            peer = awake_first[row, (place + 1 + (draw * (present - 1)).astype(int)) % present]
            yield np.where(present[:, :, None] > 1, profiles[row, peer], np.nan).take(back, axis=1)


class Coherence:
    def __init__(self, memory: Memory, alpha: float, profile: Profile, compare: Comparison, peers: PeerChoice) -> None:
        self._profile = profile
        self._compare = compare
        self._peers = peers
        self._smooth = Smoother(memory, [alpha], start=0.5, newcomer=0.5)

    def __call__(self, batch: LabelledBatch) -> Floats:
        profiles = self._profile(batch.answers)
        total, count = np.zeros((2, *batch.awake.shape))
        for peer in self._peers(profiles):
            agreement = self._compare(profiles, peer)
            known = ~np.isnan(agreement)
            total += np.where(known, agreement, 0.0)
            count += known
        return self._smooth(total / np.where(count, count, np.nan), batch.unweighted())

    def level(self) -> Floats:
        return self._smooth.level()


class Diversity:
    """The smoothed squared distance from the row's mean answer, in units of the row's spread."""

    def __init__(self, memory: Memory, alpha: float) -> None:
        self._smooth = Smoother(memory, [alpha])

    def __call__(self, batch: LabelledBatch) -> Floats:
        return self._smooth(np.square(in_spreads(batch.answers)).sum(axis=-1), batch.unweighted())
