"""Measure reweigh and its peers on one broker, verify their output, and print a table. Linux only."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.speed import measures, report
from benchmarks.speed.contenders import CONTENDERS, VARIANTS, Reweigh
from benchmarks.speed.job import Job, JobFailed
from reweigh.streams.broker import Broker

MEASURES = ("late", "at-once", "latency", "load", "partitions")


def measure(kind: type[Job], brokers: str, name: str, scale: float) -> measures.Figures:
    match name:
        case "late" | "at-once":
            with kind(brokers, "throughput") as job:
                return measures.throughput(
                    job, measures.labels_late if name == "late" else measures.labels_at_once, scale
                )
        case "latency" | "load":
            with kind(brokers, "latency") as job:
                return (measures.responsiveness if name == "latency" else measures.load_curve)(job, scale)
        case _:
            with kind(brokers, "throughput", measures.MANY_PARTITIONS) as job:
                figures = measures.throughput(job, measures.labels_late, scale)
            with kind(brokers, "latency", measures.MANY_PARTITIONS) as job:
                return figures | measures.steady(job, scale)


def run(brokers: str, options: argparse.Namespace) -> bool:
    """Return whether everything could be measured. One contender's failure costs no other's figures."""
    results: report.Results = {}
    whole = True
    for kind in map((CONTENDERS | VARIANTS).get, options.only):
        kind.prepare(brokers)
        results[kind.title] = {}
        for name in options.measure:
            if name == "partitions" and kind is not Reweigh:
                continue
            start = time.monotonic()
            try:
                results[kind.title][name] = measure(kind, brokers, name, options.scale)
                print(f"{kind.title}, {name}: verified, {time.monotonic() - start:.0f} s", file=sys.stderr)
            except JobFailed as failure:
                print(f"FAILED {name}: {failure}", file=sys.stderr)
                whole = False
    print(report.table(results))
    if options.plot:
        report.plot(results, options.plot)
    return whole


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks.speed", description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=CONTENDERS | VARIANTS, default=list(CONTENDERS), help="who is measured"
    )
    parser.add_argument("--measure", nargs="+", choices=MEASURES, default=MEASURES, help="what is measured")
    parser.add_argument("--scale", type=float, default=1, help="multiplies sizes and times; below 1 is only a trial")
    parser.add_argument("--plot", type=Path, metavar="SVG", help="where to draw latency against load")
    parser.add_argument("--brokers", metavar="HOST:PORT", help="a running Kafka, in place of a private one")
    options = parser.parse_args()
    if not options.scale > 0:
        parser.error("--scale must be above 0")
    if options.plot and "load" not in options.measure:
        parser.error("--plot needs the measure named load")
    if options.brokers:
        sys.exit(not run(options.brokers, options))
    with tempfile.TemporaryDirectory(prefix="reweigh-benchmark-") as folder, Broker(Path(folder)) as broker:
        sys.exit(not run(broker.address, options))


main()
