"""How long predictions stall when a worker is added, stopped, restarted or killed, beside Kafka Streams.

Each job holds many pending events and has one standby copy, while simulated events and labels keep coming. A stall is
the longest time from an event being sent to its prediction being read, from the change until the group has settled.
"""

import argparse
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from confluent_kafka import KafkaException

from benchmarks.size import disk_bytes, fill
from benchmarks.speed.contenders import Reweigh, Streams
from benchmarks.speed.job import PATIENCE_SECONDS, Job, JobFailed
from benchmarks.speed.measures import labels_late
from benchmarks.speed.traffic import number_in
from reweigh.streams.broker import Broker
from reweigh.streams.kafka.client.driver import HEARTBEAT_MS, SESSION_TIMEOUT_MS

JOBS = {"reweigh": Reweigh, "streams": Streams}
RATE = 1000
QUIET_SECONDS = 3
STREAMS_FOR_AVAILABILITY = {
    "consumer.session.timeout.ms": SESSION_TIMEOUT_MS,
    "consumer.heartbeat.interval.ms": HEARTBEAT_MS,
    "transaction.timeout.ms": SESSION_TIMEOUT_MS,  # a dead worker's transaction holds up its successor
    "probing.rebalance.interval.ms": 60_000,  # the least that it allows
    "max.warmup.replicas": 4,
}


class Watch(threading.Thread):
    """Keeps events and labels coming, and times each event's prediction."""

    def __init__(self, job: Job) -> None:
        super().__init__(daemon=True)
        self.traffic = job.traffic
        self.unpredicted: dict[int, float] = {}
        self.longest = 0.0
        self.repeats = 0
        self.stopping = False

    def run(self) -> None:
        sent = self.traffic.events
        with closing(self.traffic.stream(RATE, deque(), lag=RATE)) as predictions:
            for prediction in predictions:
                now = time.monotonic()
                self.unpredicted |= dict.fromkeys(range(sent, self.traffic.events), now)
                sent = self.traffic.events
                if prediction:
                    sent_at = self.unpredicted.pop(number_in(prediction["id"].encode()), None)
                    self.repeats += sent_at is None
                    self.longest = max(self.longest, now - (sent_at or now))
                if self.stopping:
                    return

    def stall(self, job: Job, change: Callable[[], object]) -> float:
        """`job` is a worker that runs throughout."""
        self.longest = 0.0
        change()
        time.sleep(QUIET_SECONDS)
        since, last = time.monotonic(), self.traffic.events
        while min(self.unpredicted.copy(), default=last) < last:
            job.check(since)
            time.sleep(0.1)
        job.require(not self.repeats, f"{self.repeats} predictions were repeated")
        return self.longest


def with_standbys(kind: type[Job], broker: Broker, standbys: int) -> Job:
    job = kind(broker.address, "throughput")
    if kind is Reweigh:
        job.settings = {"standby": bool(standbys)}
    else:
        job.settings = STREAMS_FOR_AVAILABILITY | {"num.standby.replicas": standbys}
    return job


def join(job: Job) -> None:
    """Start a second worker, and wait until it has half of the partitions that have state."""
    job.start()
    name, since = job.traffic.name, time.monotonic()
    topic = f"{name}-routed" if isinstance(job, Reweigh) else f"{name}-events"
    while True:
        job.check(since, 4 * PATIENCE_SECONDS)
        time.sleep(0.5)
        with suppress(KafkaException):
            members = job.traffic.admin.describe_consumer_groups([name])[name].result().members
            shares = [sum(place.topic == topic for place in member.assignment.topic_partitions) for member in members]
            if shares == [job.traffic.partitions // 2] * 2:
                return


@contextmanager
def watching(job: Job) -> Iterator[Watch]:
    watch = Watch(job)
    watch.start()
    try:
        yield watch
    finally:
        watch.stopping = True
        watch.join()


def measure_stalls(kind: type[Job], broker: Broker, pending: int) -> None:
    with with_standbys(kind, broker, 1) as first:
        first.start()
        fill(first, pending)
        if kind is Streams:  # it filled quickly, and is now to answer soon
            first.stop()
            first.tuning = "latency"
            first.start()
            first.traffic.load_events(RATE)
            first.settle()
        with first.another() as second, watching(first) as watch:
            watch.stall(first, lambda: None)  # warms up
            stalls = [watch.stall(first, lambda: None)]
            began = time.monotonic()
            stalls.append(watch.stall(first, lambda: join(second)))
            joined = time.monotonic() - began - QUIET_SECONDS
            stalls.append(watch.stall(first, second.stop))
            stalls.append(watch.stall(first, lambda: join(second)))
            stalls.append(watch.stall(second, first.kill))
    print(f"| {kind.title} | {pending:,} | {' | '.join(f'{s:.1f} s' for s in stalls)} | {joined:.0f} s |", flush=True)


def measure_cost(kind: type[Job], broker: Broker, standbys: int, pairs: int) -> None:
    with with_standbys(kind, broker, standbys) as first, first.another() as second:
        first.start()
        join(second)
        labels_late(first, kind.warm_up)
        time.sleep(QUIET_SECONDS)
        before = first.cpu_seconds() + second.cpu_seconds()
        labels_late(first, pairs)
        time.sleep(QUIET_SECONDS)  # standbys finish a moment later
        speed = pairs / (first.cpu_seconds() + second.cpu_seconds() - before)
        memory = first.peak_megabytes() + second.peak_megabytes()
        for worker in (first, second):
            worker.stop()
        disk = disk_bytes([first.folder / "state", second.folder / "state"]) / 1e6
    print(f"| {kind.title} | {standbys} | {speed:,.0f} | {memory:,.0f} MB | {disk:,.0f} MB |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks.stalls", description=__doc__)
    parser.add_argument("--pending", type=int, nargs="*", default=[1_000_000, 10_000_000], help="events to hold")
    parser.add_argument("--pairs", type=int, default=500_000, help="to measure a standby's cost with; 0 skips that")
    parser.add_argument("--only", choices=JOBS)
    options = parser.parse_args()
    kinds = [kind for name, kind in JOBS.items() if options.only in (None, name)]
    with tempfile.TemporaryDirectory(prefix="reweigh-benchmark-") as folder, Broker(Path(folder)) as broker:
        try:
            for kind in kinds:
                kind.prepare(broker.address)
            print("| | pending | no change | add | stop | start again | kill | an added worker has its share after |")
            print("|---|--:|--:|--:|--:|--:|--:|--:|")
            for pending in options.pending:
                for kind in kinds:
                    measure_stalls(kind, broker, pending)
            if options.pairs:
                print("\n| two workers | standbys | pairs per CPU-second | peak memory | disk |\n|---|--:|--:|--:|--:|")
                for kind in kinds:
                    for standbys in (0, 1):
                        measure_cost(kind, broker, standbys, options.pairs)
        except JobFailed as failure:
            sys.exit(f"FAILED {failure}")


if __name__ == "__main__":
    main()
