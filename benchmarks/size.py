"""What millions of pending events cost one worker: memory, speed, disk, restoring, and the disk after expiry."""

import argparse
import math
import random
import shutil
import sys
import tempfile
import time
from collections import deque
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path

from benchmarks.speed.contenders import Reweigh
from benchmarks.speed.job import Job, JobFailed
from benchmarks.speed.measures import labels_late, pairs_per_cpu_second, seconds_to_ready
from reweigh.streams.broker import Broker

CHUNK = 1_000_000
TRICKLE_RATE = 100
SHRINK_SECONDS = 180
BROKER_PROPERTIES = {
    # Kafka frees disk on timers of minutes. Hurry them, so that the benchmark need not wait.
    "log.retention.check.interval.ms": 2000,
    "log.segment.delete.delay.ms": 1000,
    "log.cleaner.backoff.ms": 2000,
}


def disk_bytes(folders: Iterable[Path]) -> int:
    """Blocks in use: Kafka's index files are sparse, and RocksDB reserves space ahead."""
    total = 0
    for path in (path for folder in folders for path in folder.rglob("*")):
        try:
            total += path.stat().st_blocks * 512
        except FileNotFoundError:  # compacted away meanwhile
            continue
    return total


def report(figure: str, value: str) -> None:
    print(f"| {figure} | {value} |", flush=True)


def fill(job: Job, events: int) -> None:
    while job.traffic.events < events:
        job.traffic.load_events(min(CHUNK, events - job.traffic.events))
    job.settle(patience=3600)


def scattered_labels(job: Job, pairs: int, among: range) -> None:
    """New events, and as many labels for old ones drawn from all over the store, where no cache helps."""
    job.traffic.load_events(pairs)
    job.settle()
    job.traffic.load_labels(random.Random(0).sample(among, pairs))
    job.settle()


def measure_speed(job: Reweigh, pending: int, pairs: int) -> None:
    labels_late(job, min(job.warm_up, pairs))
    few = pairs_per_cpu_second(job, labels_late, pairs)
    report(f"pairs per CPU-second, with up to {job.traffic.events:,} pending", f"{few:,.0f}")
    first = job.traffic.events
    fill(job, pending)
    old = range(first, job.traffic.events)
    for labels, work in {
        "the newest events": labels_late,
        "events of every age": lambda job, pairs: scattered_labels(job, pairs, old),
    }.items():
        many = pairs_per_cpu_second(job, work, pairs)
        report(f"the same with {pending:,} pending, labels for {labels}", f"{many:,.0f} ({many / few:.0%})")
    report("peak memory", f"{job.peak_megabytes():,.0f} MB")


def measure_restore(job: Reweigh) -> None:
    report("start to first predictions, with the state folder", f"{seconds_to_ready(job):.1f} s")
    job.stop()
    shutil.rmtree(job.folder / "state")
    report("the same without it, restoring from Kafka", f"{seconds_to_ready(job):.1f} s")
    job.settle()
    report("peak memory while restoring", f"{job.peak_megabytes():,.0f} MB")
    held = job.status().tally.pending
    job.require(held == job.traffic.events, f"it holds {held} events of {job.traffic.events}")
    job.verify_learning({})
    job.stop()


def measure_expiry(job: Reweigh, places: dict[str, list[Path]]) -> None:
    """Restart with a ttl that every event has outlived."""
    before = {name: disk_bytes(folders) for name, folders in places.items()}
    job.shorten_ttl("1s")
    start = time.monotonic()
    job.start()
    while job.status().tally.pending:
        job.check(start, patience=3600)
        time.sleep(0.5)
    report("start to all expired, with a ttl of 1 s", f"{time.monotonic() - start:.0f} s")
    start = time.monotonic()
    while time.monotonic() - start < SHRINK_SECONDS:
        if all(disk_bytes(folders) < before[name] / 20 for name, folders in places.items()):
            break
        time.sleep(1)
    for name, folders in places.items():
        sizes = f"{before[name] / 1e6:,.1f} MB, then {disk_bytes(folders) / 1e6:,.1f} MB"
        report(f"{name}, before expiry and {time.monotonic() - start:.0f} s after", sizes)


def measure_trickle(broker: Broker) -> None:
    """At a low rate each batch holds an event or two, and its bookkeeping outweighs them."""
    with Reweigh(broker.address, "throughput") as job:
        job.start()
        job.traffic.load_events(100)
        job.settle()
        logs = list(broker.folder.glob(f"data/{job.traffic.name}-pending-*"))
        before, first = disk_bytes(logs), job.traffic.events
        with closing(job.traffic.stream(TRICKLE_RATE, deque(), lag=math.inf)) as predictions:
            while job.traffic.events < first + 20 * TRICKLE_RATE:
                next(predictions)
        job.settle()
        each = (disk_bytes(logs) - before) / (job.traffic.events - first)
        report(f"pending topic, per event at {TRICKLE_RATE} a second", f"{each:.0f} bytes")


def measure(broker: Broker, pending: int, pairs: int) -> None:
    Reweigh.prepare(broker.address)
    with Reweigh(broker.address, "throughput") as job:
        print("| | |\n|---|--:|")
        job.start()
        measure_speed(job, pending, pairs)
        job.stop()
        places = {
            "state folder": [job.folder / "state"],
            "pending topic": list(broker.folder.glob(f"data/{job.traffic.name}-pending-*")),
        }
        for name, folders in places.items():
            report(f"{name}, per pending event", f"{disk_bytes(folders) / job.traffic.events:.0f} bytes")
        measure_restore(job)
        measure_expiry(job, places)
    measure_trickle(broker)


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks.size", description=__doc__)
    parser.add_argument("--pending", type=int, default=10_000_000, help="events to hold")
    pending = parser.parse_args().pending
    if pending < 1000:
        parser.error("--pending must be at least 1000")
    with (
        tempfile.TemporaryDirectory(prefix="reweigh-benchmark-") as folder,
        Broker(Path(folder), properties=BROKER_PROPERTIES) as broker,
    ):
        try:
            measure(broker, pending, pairs=min(pending // 10, 300_000))
        except JobFailed as failure:
            sys.exit(f"FAILED {failure}")


if __name__ == "__main__":
    main()
