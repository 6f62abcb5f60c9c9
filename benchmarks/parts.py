"""What each part of the published system does to the loss: `uv run python -m benchmarks.parts --data FOLDER`.

Prints the table of docs/rules.md. Each cell is a variant's mean squared error ÷ that of `earcp` with its defaults.
"""

import argparse
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np

from benchmarks.trials import DAY, DELAYS, Trial
from reweigh.experts.errors import UsageError
from reweigh.experts.learning.learner import Learner
from reweigh.experts.learning.settings import LearnerSettings
from reweigh.streams.replay.stream import Stream, Timing, read_stream

WRITTEN = """
def total(value):
    return value if isinstance(value, float) else sum(value.tolist())

def asymmetric(answer, label):
    error = answer - label
    return total((1 + 2 * (error < 0)) * error * error)

def overlap(a, b):
    return 1 - total(abs(a - b)) / (total(abs(a) + abs(b)) or 1)
"""

Table = dict[str, Any]


def halves(stream: Stream) -> Table:
    middle = len(stream.experts) // 2
    return {"groups": {"first": stream.experts[:middle], "second": stream.experts[middle:]}}


def priced(stream: Stream) -> Table:
    costs = {name: place for place, name in enumerate(stream.experts)}
    return {"objectives": {"accuracy": 0.7, "cost": 0.3}, "costs": costs}


VARIANTS: dict[str, Table | Callable[[Stream], Table]] = {
    "`beta = 1`: no coherence": {"beta": 1},
    "`beta = 0`: coherence alone": {"beta": 0},
    "`alpha_p = 0.9`: one memory": {"alpha_p": 0.9},
    "`w_min = 0.001`": {"w_min": 0.001},
    **{
        f'`{key} = "{value}"`': {key: value}
        for key, values in {
            "preset": "high_frequency low_frequency noisy adversarial",
            "loss": "absolute cross_entropy",
            "performance": "calibration uniqueness sharpe pareto",
            "agreement": "top_class kl pearson spearman cosine",
            "normalisation": "rolling",
            "update": "multiplicative polynomial linear",
        }.items()
        for value in values.split()
    },
    "own loss: too low costs × 3": {"loss": "written.py:asymmetric"},
    "own agreement: overlap": {"agreement": "written.py:overlap"},
    "`peers = 2`": {"peers": 2},
    "`adaptive_gamma = true`": {"adaptive_gamma": True},
    '`delay_half_life = "7d"`': {"delay_half_life": "7d"},
    "accuracy 0.7, calibration 0.3": {"objectives": {"accuracy": 0.7, "calibration": 0.3}},
    "accuracy 0.7, diversity 0.3": {"objectives": {"accuracy": 0.7, "diversity": 0.3}},
    "accuracy 0.7, cost 0.3": priced,
    "two groups": halves,
    "gate": {"gate": {"fields": ["hour_sin", "hour_cos", "weekday", "level"]}},
}


def with_context(stream: Stream) -> Stream:
    """The files have no features, so a gate gets the time of day, the day of the week and the mean first answer."""
    turn = 2 * np.pi * stream.time / DAY
    level = np.ma.masked_invalid(stream.events.answers[:, :, 0]).mean(axis=1).filled(np.nan)
    context = np.column_stack([np.sin(turn), np.cos(turn), stream.time // DAY % 7, level])
    return replace(stream, events=replace(stream.events, context=context))


def loss_of(stream: Stream, rule: str, table: Table, folder: Path = Path()) -> float:
    settings = LearnerSettings.model_validate({"rule": rule} | ({rule: table} if table else {}))
    if settings.context_fields:
        stream = with_context(stream)
    plan = stream.schedule
    served = Learner(stream.task, stream.experts, settings, folder=folder).replay(stream.events, plan.steps, plan.rows)
    return float(np.nanmean(np.square(served.prediction - plan.truth).sum(axis=1)))


def measure(stream: Stream, folder: Path) -> dict[str, float | None]:
    """Each row's ratio for one file; None where the variant does not apply to its task."""
    default = loss_of(stream, "earcp", {})
    singles = Trial(stream.task, stream.events.answers, stream.schedule.truth, stream.time).expert_losses()
    losses: dict[str, float | None] = {"best single expert": singles.min()}
    losses |= {f'`rule = "{rule}"`': loss_of(stream, rule, {}) for rule in ("mean", "whitepaper", "hedge")}
    losses["`whitepaper` with `beta = 1`"] = loss_of(stream, "whitepaper", {"beta": 1})
    for name, table in VARIANTS.items():
        try:
            losses[name] = loss_of(stream, "earcp", table(stream) if callable(table) else table, folder)
        except UsageError:
            losses[name] = None
    return {name: loss and loss / default for name, loss in losses.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of public streams")
    data = parser.parse_args().data
    columns = {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "written.py").write_text(WRITTEN)
        for file, delay in DELAYS.items():
            stream, words = read_stream(data / f"{file}.csv.gz", Timing(delay=delay)), file.split("_")
            columns[words[-1] if words[0] == "opera" else words[0]] = measure(stream, Path(folder))

    print("| | **all** |", " | ".join(columns), "|")
    print("|---" * (len(columns) + 2) + "|")
    for name in next(iter(columns.values())):
        ratios = [column[name] for column in columns.values()]
        cells = " | ".join(f"{ratio:.2f}" if ratio else "–" for ratio in ratios)
        print(f"| {name} | **{geometric_mean(filter(None, ratios)):.3f}** | {cells} |")


if __name__ == "__main__":
    main()
