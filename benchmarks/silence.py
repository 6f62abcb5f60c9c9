"""Learning where only fraud is reported: `uv run python -m benchmarks.silence --data FOLDER`.

First, real card fraud with chargebacks about 2 hours late and a ttl of 6 hours, scored from hour 8.

Then the Fraud Detection Handbook's simulated transactions, with log-normal delays (median 15 days, σ 0.9, at most 60)
and a ttl of 60 days. Each cell is Brier × 1000 (average precision). Every figure is the mean over seeds.
"""

import argparse
import csv
import gzip
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.trials import DAY, HOUR, Trial, print_row
from reweigh.experts.learning.steps import Floats
from reweigh.streams.replay.measures import alerted

TTL = 60 * DAY
RULES: dict[str, dict[str, Any]] = {
    "mean": {"rule": "mean"},
    "whitepaper (learns on arrival)": {"rule": "whitepaper"},
    "mlpol (waits for the ttl)": {"rule": "mlpol"},
    "blend": {"rule": "blend"},
    "auto, no guard": {"guard": False},
    "auto": {},
}


def miscalibrated(trial: Trial, random: np.random.Generator) -> Trial:
    """One expert stays as it is, one gives its percentile as rule points, and the others' odds are 10 to 500 times."""
    points, kept, *_ = random.permutation(len(trial.names))
    factors = 10 * 50 ** random.random(len(trial.names))
    factors[kept] = 1
    answers = trial.answers[:, points]
    early = np.sort(answers[: len(answers) // 20, 0])
    return trial.inflated(factors).with_answers(
        np.s_[:, points], (np.searchsorted(early, answers) / len(early)).round(3)
    )


def scenarios(trial: Trial, seed: int) -> dict[str, tuple[Trial, int]]:
    """Each with the day from which it is scored."""
    random, count, day = np.random.default_rng(seed), len(trial.time), (trial.time - trial.time[0]) / DAY
    delay = np.minimum(random.lognormal(np.log(15 * DAY), 0.9, count), TTL)
    fraud, arrival = trial.truth[:, 0] > 0, day + delay / DAY
    steady = trial.but(delay=np.where(fraud, delay, np.inf), silence="negative", ttl=TTL)
    broken = np.s_[np.searchsorted(day, 80) :, trial.expert_losses().argmin()]
    cleared = np.where(random.random(count) < 0.5, DAY, np.inf)
    return {
        "steady": (steady, 0),
        "miscalibrated, from day 60": (miscalibrated(steady, random), 60),
        "half the negatives reported in a day": (steady.but(delay=np.where(fraud, delay, cleared)), 0),
        "labels of days 70 to 100 lost": (steady.but(delay=np.where(abs(arrival - 85) < 15, np.inf, steady.delay)), 0),
        "from day 80, the best model turned to noise": (
            steady.with_answers(broken, random.random(trial.answers[broken].shape)),
            80,
        ),
    }


def score(trial: Trial, first_day: int, settings: dict[str, Any]) -> tuple[float, float]:
    scored = trial.time >= trial.time[0] + first_day * DAY
    prediction = trial.predictions(**settings)
    return 1000 * ((prediction - trial.truth)[scored] ** 2).mean(), trial.precision(prediction, scored)


def chargebacks(trial: Trial, seeds: int) -> None:
    """Print average precision, and the frauds among the highest 0.4% of scores. The first expert is the champion."""
    champion, fraud, scored = trial.answers[:, 0], trial.truth[:, 0] > 0, trial.time >= trial.time[0] + 8 * HOUR
    delays = [np.random.default_rng(seed).lognormal(np.log(2 * HOUR), 0.5, len(fraud)) for seed in range(seeds)]
    late = [np.where(fraud, np.minimum(delay, 6 * HOUR), np.inf) for delay in delays]
    declined = champion[:, 0] >= np.quantile(champion, 0.996)

    def cell(*runs: Floats) -> str:
        caught = [alerted(scores[scored, 0], round(0.004 * scored.sum())) @ fraud[scored] for scores in runs]
        return f"{np.mean([trial.precision(scores, scored) for scores in runs]):.3f}, {np.mean(caught):.0f}"

    print_row(
        f"of {fraud[scored].sum()} frauds", "every event can be labelled", "the top 0.4% are declined", header=True
    )
    print_row("the champion alone", *[cell(champion)] * 2)
    for rule in ("mean", "blend", "auto"):
        both = [trial.but(silence="negative", ttl=6 * HOUR, withdrawn=withdrawn) for withdrawn in (False, declined)]
        print_row(rule, *(cell(*(each.but(delay=delay).predictions(rule=rule) for delay in late)) for each in both))


def sleepers(trial: Trial) -> None:
    """Print false alerts on events that one expert missed ÷ on the others. It misses a fifth; the top 1% are alerts."""
    count, innocent = len(trial.time), trial.truth[:, 0] == 0
    missed, scored = np.random.default_rng(0).random(count) < 0.2, np.arange(count) > count // 3
    print_row("missing", *trial.names, header=True)
    for rule in ("blend", "auto"):
        runs = [trial.with_answers((missed, i), np.nan).predictions(rule=rule)[:, 0] for i in range(len(trial.names))]
        alerts = [scores >= np.quantile(scores[scored], 0.99) for scores in runs]
        print_row(rule, *(a[scored & innocent & missed].mean() / a[scored & innocent & ~missed].mean() for a in alerts))


def real_delays(folder: Path) -> None:
    """Print Brier × 1000 (average precision) on the streams that record when each positive came."""
    print_row("stream", "blend", "auto", header=True)
    for name, ttl in {"talkingdata_clicks": DAY, "commit_defects": 365 * DAY}.items():
        trial = Trial.read(folder / f"{name}.csv.gz", 0)
        known = {row["id"]: float(row["label_time"]) for row in _rows(folder / "label_times" / f"{name}.csv.gz")}
        arrival = np.array([known.get(row["id"], np.inf) for row in _rows(folder / f"{name}.csv.gz")])
        trial = trial.but(delay=np.maximum(arrival - trial.time, 0), silence="negative", ttl=ttl)
        print_row(name, *("{:.2f} ({:.3f})".format(*score(trial, 0, {"rule": rule})) for rule in ("blend", "auto")))


def _rows(path: Path) -> list[dict[str, str]]:
    with gzip.open(path, "rt") as file:
        return list(csv.DictReader(file))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of public evaluation streams")
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    cards = Trial.read(arguments.data / "ulb_champion.csv.gz", 2 * HOUR)
    chargebacks(cards, arguments.seeds)
    sleepers(cards)
    real_delays(arguments.data)
    trial = Trial.read(arguments.data / "handbook_fraud_experts.csv.gz", 0)
    seeded = [scenarios(trial, seed) for seed in range(arguments.seeds)]
    print_row("rule", *seeded[0], header=True)
    for name, settings in RULES.items():
        scores = np.mean([[score(*scenario, settings) for scenario in each.values()] for each in seeded], axis=0)
        print_row(name, *(f"{brier:.2f} ({precision:.3f})" for brier, precision in scores))


if __name__ == "__main__":
    main()
