"""The long form of the fault suite, on a three-node cluster.

uv run python -m benchmarks.faults soak [--faults 300] [--seed 1] [--workers-only]
uv run python -m benchmarks.faults sabotage
uv run python -m benchmarks.faults operators
"""

import shutil
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated

import pytest
import typer

from reweigh.streams.broker import Broker, cluster
from tests.service import faults, sabotage
from tests.service.harness import Ensemble, Kafka
from tests.service.trial import Trial

TTL_SECONDS = 60
WORKERS_DECK = [*faults.REQUEST_FAULTS * 12, *faults.HAND_OVERS * 6, *faults.SLOW_FAULTS]
DECK = [*WORKERS_DECK, *faults.CLUSTER_FAULTS, *faults.SERVER_FAULTS, *[faults.kill_a_server] * 3]
"""The faults of one trial, so that every kind comes up. The quicker a kind, the more often."""
PROVOCATIONS = {
    "fencing": ([faults.pause] * 10, "are repeats|did not reach the learner once|not learned once"),
    # The successor joins before the dead worker's session ends, so the rebalance is long, and polls are dropped.
    "the gap check": ([faults.kill, Trial.assemble] * 2, "have no prediction|not learned once"),
    "the new epoch": ([faults.commit_late] * 3, "have no prediction|not learned once"),
}
"""For each safeguard: the faults that it guards against, and how the checks must fail without it."""

app = typer.Typer(help=__doc__, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@contextmanager
def a_cluster(size: int) -> Iterator[list[Broker]]:
    folder = Path(tempfile.mkdtemp(prefix="reweigh-faults-"))
    print(f"Logs and data are in {folder}, and stay there only if the run fails.", flush=True)
    nodes = cluster(folder, size, {"auto.create.topics.enable": "false"})
    with ExitStack() as stack:
        for node in nodes:
            stack.callback(node.kill)
            node.launch()
        for node in nodes:
            node.wait_until_ready()
        yield nodes
    shutil.rmtree(folder)


@contextmanager
def a_trial(nodes: list[Broker], seed: int, servers: int = 0, without: str | None = None) -> Iterator[Trial]:
    kafka = Kafka(",".join(node.address for node in nodes))
    with Ensemble(kafka, nodes[0].folder.parent / f"seed-{seed}") as ensemble:
        if without:
            ensemble.command = sabotage.command(without)
        with Trial(ensemble, seed, TTL_SECONDS, nodes, servers=servers) as trial:
            yield trial
    kafka.delete(*(topic for topic in kafka.topics() if topic.startswith(ensemble.name)))


@app.command()
def soak(count: Annotated[int, typer.Option("--faults")] = 300, seed: int = 1, workers_only: bool = False) -> None:
    """Throw every kind of fault at a loaded ensemble, and check each promise after every deck of them.

    SIGTERM ends it early, once it has checked the faults so far. `--workers-only` needs less CPU: it has one
    broker and no servers, and so none of their faults.
    """
    stopping = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stopping.set())
    started, done, events, stalls = time.monotonic(), Counter[str](), 0, []
    deck, brokers, servers = (WORKERS_DECK, 1, 0) if workers_only else (DECK, 3, 2)
    with a_cluster(brokers) as nodes:
        while done.total() < count and not stopping.is_set():
            with a_trial(nodes, seed + done.total(), servers) as trial:
                for fault in trial.random.sample(deck, min(len(deck), count - done.total())):
                    if stopping.is_set():
                        break
                    done[fault.__name__] += 1
                    print(f"{done.total():4} {time.strftime('%X')} {fault.__name__}", flush=True)
                    result = faults.inflict(trial, fault)
                    if fault is faults.freeze_the_coordinator:
                        stalls.append(result)
                events += trial.judge()["tally"]["predictions"]
            minutes = (time.monotonic() - started) / 60
            print(f"Passed: {done.total()} faults and {events:,} events in {minutes:.0f} minutes.", flush=True)
    print(dict(done.most_common()))
    if stalls:
        print(f"A frozen coordinator stalled predictions for {min(stalls):.0f} to {max(stalls):.0f} s.")


@app.command("sabotage")
def show_that_it_can_fail(seed: int = 1) -> None:
    """Take each safeguard out of the workers in turn. The checks must notice."""
    for safeguard, (provocations, symptom) in PROVOCATIONS.items():
        with a_cluster(1) as nodes, a_trial(nodes, seed, without=safeguard) as trial:
            with pytest.raises(AssertionError, match=symptom) as broken:  # noqa: PT012 (any step may be the one to notice)
                for fault in provocations:
                    fault(trial)
                    trial.ensemble.predictions()
                trial.judge()
            print(f"Without {safeguard}: {str(broken.value).splitlines()[0]}\n", flush=True)


@app.command()
def operators() -> None:
    """Run the cases that need an ensemble of their own, the slow ones included."""
    sys.exit(pytest.main([str(Path(faults.__file__).parent), "--slow"]))


if __name__ == "__main__":
    app()
