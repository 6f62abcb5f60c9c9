"""The long form of the fault suite, on a three-node cluster.

uv run python -m benchmarks.faults soak [--faults 110] [--seed 1]
uv run python -m benchmarks.faults takeover [--kills 10]
uv run python -m benchmarks.faults sabotage
uv run python -m benchmarks.faults operators
"""

import shutil
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated

import pytest
import typer

from reweigh.streams.broker import cluster
from tests.service import faults, sabotage
from tests.service.harness import Ensemble, Kafka
from tests.service.trial import Trial

TTL_SECONDS = 60
TAKEOVER_TARGET_SECONDS = 20
PROVOCATIONS = {
    "fencing": ([faults.pause] * 10, "are repeats|did not reach the learner once|not learned once"),
    # The successor joins before the dead worker's session ends, so the rebalance is long, and polls are dropped.
    "the gap check": ([faults.kill, Trial.assemble] * 2, "have no prediction|not learned once"),
}
"""For each safeguard: the faults that it guards against, and how the checks must fail without it."""

app = typer.Typer(help=__doc__, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@contextmanager
def on_a_cluster(seed: int, size: int = 3, without: str | None = None) -> Iterator[Trial]:
    folder = Path(tempfile.mkdtemp(prefix="reweigh-faults-"))
    print(f"Seed {seed}. Logs and data are in {folder}, and stay there only if the run fails.", flush=True)
    nodes = cluster(folder, size, {"auto.create.topics.enable": "false"})
    with ExitStack() as stack:
        for node in nodes:
            stack.callback(node.kill)
            node.launch()
        for node in nodes:
            node.wait_until_ready()
        ensemble = stack.enter_context(Ensemble(Kafka(",".join(node.address for node in nodes)), folder / "ensemble"))
        if without:
            ensemble.command = sabotage.command(without)
        yield stack.enter_context(Trial(ensemble, seed, TTL_SECONDS, nodes))
    shutil.rmtree(folder)


@app.command()
def soak(count: Annotated[int, typer.Option("--faults")] = 110, seed: int = 1) -> None:
    """Throw every kind of fault at a loaded ensemble, then check each promise."""
    started, done, stalls = time.monotonic(), Counter[str](), []
    with on_a_cluster(seed) as trial:
        # Dealt from shuffled decks, so that every kind comes up. Faults of workers are in each deck twice.
        deck = [*faults.WORKER_FAULTS * 2, *faults.CLUSTER_FAULTS]
        dealt = [fault for _ in range(0, count, len(deck)) for fault in trial.random.sample(deck, len(deck))]
        for number, fault in enumerate(dealt[:count], 1):
            print(f"{number:4} {time.strftime('%X')} {fault.__name__}", flush=True)
            if stall := faults.inflict(trial, fault):
                stalls.append(stall)
            done[fault.__name__] += 1
        status = trial.judge()
    print(f"\n{count} faults in {(time.monotonic() - started) / 60:.0f} minutes: {dict(done.most_common())}")
    print(f"One prediction per event, {status['learned']:,} labels learned once, and the table equals a replay.")
    print(status["tally"])
    if stalls:
        print(f"A frozen coordinator stalled predictions for {min(stalls):.0f} to {max(stalls):.0f} s.")


@app.command()
def takeover(kills: int = 10, seed: int = 1) -> None:
    """Time from a kill -9 of one of two workers until new events are predicted on every partition."""
    seconds = []
    with on_a_cluster(seed) as trial:
        for _ in range(kills):
            trial.assemble()
            trial.recover()
            name, worker = trial.pick()
            worker.kill()
            seconds.append(trial.recover())
            print(f"{seconds[-1]:.1f} s", flush=True)
            trial.launch(name)
        trial.judge()
    print(f"Takeover, restore included: median {statistics.median(seconds):.1f} s, longest {max(seconds):.1f} s.")
    if max(seconds) > TAKEOVER_TARGET_SECONDS:
        sys.exit(f"That misses the target of {TAKEOVER_TARGET_SECONDS} s.")


@app.command("sabotage")
def show_that_it_can_fail(seed: int = 1) -> None:
    """Take each safeguard out of the workers in turn. The checks must notice."""
    for safeguard, (provocations, symptom) in PROVOCATIONS.items():
        with on_a_cluster(seed, size=1, without=safeguard) as trial:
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
