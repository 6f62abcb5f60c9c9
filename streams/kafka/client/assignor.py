"""Sharing out the partitions that have no state on a worker. Faust's assignor would do so unevenly."""

from collections import Counter
from collections.abc import Mapping

Assignment = dict[str, list[int]]
"""A worker's partitions, by topic."""


def share_out(
    counts: Mapping[str, int],
    readers: Mapping[str, set[str]],
    before: Mapping[str, Assignment],
    ledgers: Mapping[str, int],
) -> dict[str, Assignment]:
    """Spread every topic evenly over the workers that read it, moving as few partitions as that allows.

    Partitions left over go to the workers with the fewest, counting the `ledgers` that each has.
    """
    shares: dict[str, Assignment] = {worker: {} for worker in readers}
    load = Counter(ledgers)
    for topic, count in sorted(counts.items()):
        held = {worker: before[worker].get(topic, []) for worker in readers if topic in readers[worker]}
        least, spare = divmod(count, len(held))
        ranked = sorted(held, key=lambda worker: (len(held[worker]) <= least, load[worker], worker))
        quotas = {worker: least + (rank < spare) for rank, worker in enumerate(ranked)}
        free = set(range(count))
        for worker in ranked:
            shares[worker][topic] = sorted(free.intersection(held[worker]))[: quotas[worker]]
            free -= set(shares[worker][topic])
        for worker in ranked:
            while len(shares[worker][topic]) < quotas[worker]:
                shares[worker][topic].append(free.pop())
            load[worker] += quotas[worker]
    return {worker: {topic: sorted(own) for topic, own in share.items() if own} for worker, share in shares.items()}
