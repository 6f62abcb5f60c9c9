"""The speed of the whole `reweigh replay` command on simulated binary logs, after start-up.

Start-up is the time that the command takes on 1,000 rows. Each time is the least of several runs.
"""

import argparse
import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb

START_UP_ROWS = 1000
CASES = [
    (6, 100_000, "csv"),
    (6, 1_000_000, "csv"),
    (6, 1_000_000, "parquet"),
    (6, 1_000_000, "jsonl"),
    (66, 100_000, "csv"),
    (500, 10_000, "csv"),
]


def simulate(path: Path, experts: int, rows: int) -> Path:
    answers = ", ".join(
        f"round(least(1, greatest(0, chance + (random() - 0.5) * {(k + 1) / experts})), 6) as model_{k}"
        for k in range(experts)
    )
    duckdb.execute(
        f"""select setseed(0);
        copy (
            select 'tx-' || k as id, 1767225600 + 2 * k as time, (random() < chance)::int as label, {answers}
            from (select range as k, random() ** 20 as chance from range({rows}))
        ) to '{path}'"""
    )
    return path


def seconds(path: Path, runs: int) -> tuple[float, float]:
    """Return the least wall time and the least CPU time."""
    command = [sys.executable, "-c", "from reweigh.streams.cli import main; main()", "replay", str(path)]
    walls, cpus = [], []
    for _ in range(runs):
        start, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run([*command, "--delay", "1h", "--json"], check=True, capture_output=True)
        walls.append(time.perf_counter() - start)
        cpus.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used)
    return min(walls), min(cpus)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs = parser.parse_args().runs
    print("| experts | rows | format | rows a second | rows a CPU-second |\n|---|---|---|---|---|")
    with TemporaryDirectory() as folder:
        start_up = seconds(simulate(Path(folder, "small.csv"), 6, START_UP_ROWS), runs + 1)
        for experts, rows, kind in CASES:
            whole = seconds(simulate(Path(folder, f"log.{kind}"), experts, rows), runs)
            wall, cpu = (rows / (total - fixed) for total, fixed in zip(whole, start_up, strict=True))
            print(f"| {experts} | {rows:,} | {kind} | {wall:,.0f} | {cpu:,.0f} |", flush=True)
    print(f"\nStart-up takes {start_up[0]:.1f} s, and {start_up[1]:.1f} s of CPU.")


if __name__ == "__main__":
    main()
