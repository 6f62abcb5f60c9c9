"""The learner's speed and size, in CPU time on one core, on simulated binary streams."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.trials import Trial, odds, print_row
from reweigh.experts.learning.steps import Receipts, Step

BATCH = 5000


def seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """The least CPU time of several runs."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def measure(name: str, trial: Trial) -> None:
    count, events, plan, learner = len(trial.time), trial.events(), trial.plan(), trial.learner()
    receipts = learner.replay(events, plan.steps, plan.rows).receipts
    parts = [np.s_[start : start + BATCH] for start in range(0, len(plan.rows), BATCH)]
    batches = [
        (
            plan.steps.take(part),
            Receipts(receipts.layout, receipts.rows[plan.rows[part]]),
        )
        for part in parts
    ]

    def learn() -> None:
        fresh = trial.learner()
        for batch in batches:
            fresh.learn(*batch)

    weights = learner.weights()
    few, many = (events.take(np.arange(min(size, count))) for size in (5, BATCH))
    outcomes = np.isin(plan.steps.step, (Step.LABELLED, Step.SILENT)).sum()
    print_row(
        name,
        f"{outcomes / seconds(learn):,.0f}",
        f"{count / seconds(lambda: trial.learner().replay(events, plan.steps, plan.rows)):,.0f}",
        f"{1e6 * seconds(partial(weights.serve, many), 20) / len(many.segment):.2f}",
        f"{1e6 * seconds(partial(weights.serve, few), 50):.0f}",
        f"{receipts.rows.shape[1]:,}",
        f"{len(weights.dump()) / 1000:,.1f}",
        f"{len(learner.dump()) / 1e6:.1f}",
    )


def stream(experts: int, events: int, segments: int = 0) -> Trial:
    segment = np.random.default_rng(0).integers(1, segments + 1, events) if segments else 0
    return odds(np.linspace(0.5, 2, experts), events, delay=events / 20).but(segment=segment)


def main() -> None:
    silent = stream(6, 100_000, 20)
    silent = silent.but(delay=np.where(silent.truth[:, 0] > 0, 5000, np.inf), silence="negative", ttl=10_000.0)
    speeds = ("outcomes learned a second", "rows replayed a second", "µs to serve an event, in bulk", "µs to serve 5")
    print_row("stream", *speeds, "receipt, bytes", "weights, kB", "state, MB", header=True)
    for name, trial in {
        "6 experts": stream(6, 50_000),
        "6 experts, ten times the rows": stream(6, 500_000),
        "6 experts, 10,000 segments": stream(6, 100_000, 10_000),
        "6 experts, 20 segments, silence negative": silent,
        "66 experts": stream(66, 5000),
        "500 experts": stream(500, 500),
    }.items():
        measure(name, trial)


if __name__ == "__main__":
    main()
