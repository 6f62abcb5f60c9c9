"""Where each ledger partition and its standby copy go, so that no prediction waits for a restore.

As in Kafka Streams (KIP-441), the group's leader first chooses a balanced goal. A partition then moves towards it only
to a worker whose copy is warm. Until then it stays where it is, and the other worker follows its changelog. A worker
whose copies have caught up asks for another rebalance, which takes the next step.

The goal is a minimum-cost assignment of partitions to an even number of places on each worker, where the cost is how
much a worker would have to read.
"""

from collections.abc import Mapping

import numpy as np
from msgspec import Struct
from scipy.optimize import linear_sum_assignment

OWNS, WARM, FURTHEST, PARTIAL, EMPTY = 0, 1, 4, 6, 10
"""The costs of a place, by what the worker has of the partition."""
UNEVEN, FORBIDDEN = 1e5, 1e9


class Holdings(Struct):
    """What a worker has of the ledger as it joins a rebalance."""

    generation: int = -1
    """Of its last assignment."""
    serving: set[int] = set()
    warm: set[int] = set()
    """Standby copies that have caught up."""
    offsets: dict[int, int] = {}
    """How far each copy has read the changelog, those that only lie in its state folder included."""


class Duties(Struct):
    """What a worker is to do for the ledger."""

    owned: set[int] = set()
    standby: set[int] = set()
    warming: set[int] = set()
    """The standby copies that had not caught up."""
    uncovered: set[int] = set()
    """The owned partitions of which no other worker has a warm copy."""


def place(count: int, holdings: Mapping[str, Holdings], standbys: bool = True) -> dict[str, Duties]:
    """Without `standbys`, a worker follows only the partitions that are to move to it."""
    workers = sorted(holdings)
    costs = np.array([_costs(number, [holdings[worker] for worker in workers]) for number in range(count)], float)
    goal = _balanced(costs)
    spare = goal
    if standbys and len(workers) > 1:
        spare = _balanced(np.where(np.eye(len(workers), dtype=bool)[goal], FORBIDDEN, costs))
    duties = [Duties() for _ in workers]
    for number, (cost, wanted, standby) in enumerate(zip(costs, goal, spare, strict=True)):
        owner = wanted if cost[wanted] <= max(WARM, cost.min()) else int(cost.argmin())
        warm = set(np.flatnonzero(cost <= WARM).tolist()) - {owner}
        followers = {wanted, standby} - {owner}
        if standbys and warm and not followers & warm:
            followers.add(min(warm))  # until the copy that replaces it has caught up
        duties[owner].owned.add(number)
        if not followers & warm:
            duties[owner].uncovered.add(number)
        for follower in followers:
            duties[follower].standby.add(number)
            if follower not in warm:
                duties[follower].warming.add(number)
    return dict(zip(workers, duties, strict=True))


def _costs(number: int, holdings: list[Holdings]) -> list[int]:
    """A worker that wakes from a pause may still claim what it has lost, so only the latest claim counts."""
    latest = max((held.generation for held in holdings if number in held.serving), default=None)
    behind = [held.offsets.get(number, 0) for held in holdings if number not in held.serving | held.warm]

    def cost(held: Holdings) -> int:
        if number in held.serving and held.generation == latest:
            return OWNS
        if number in held.warm:
            return WARM
        if number not in held.offsets:
            return EMPTY
        return FURTHEST if held.offsets[number] >= max(behind, default=0) else PARTIAL

    return list(map(cost, holdings))


def _balanced(costs: np.ndarray) -> list[int]:
    """Return a worker for each partition. Each place that a worker fills beyond an even share costs more than the
    last, and more than any copying."""
    count, workers = costs.shape
    beyond = np.maximum(0, np.arange(count // workers + 2) + 1 - count // workers)
    _, places = linear_sum_assignment(np.concatenate([costs + UNEVEN * extra for extra in beyond], axis=1))
    return (places % workers).tolist()
