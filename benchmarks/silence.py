"""Learning where only fraud is reported: `uv run python -m benchmarks.silence --data FOLDER`.

On the Fraud Detection Handbook's simulated transactions, with log-normal delays (median 15 days, σ 0.9, at most 60)
and a ttl of 60 days. Each cell is Brier × 1000 (average precision), the mean over seeds.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.trials import DAY, Trial, print_row
from reweigh.streams.replay.measures import average_precision

TTL = 60 * DAY
RULES: dict[str, dict[str, Any]] = {
    "mean": {"rule": "mean"},
    "whitepaper (learns on arrival)": {"rule": "whitepaper"},
    "mlpol (waits for the ttl)": {"rule": "mlpol"},
    "auto, no guard": {"guard": False},
    "auto": {},
}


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
        "half the negatives reported in a day": (steady.but(delay=np.where(fraud, delay, cleared)), 0),
        "labels of days 70 to 100 lost": (steady.but(delay=np.where(abs(arrival - 85) < 15, np.inf, steady.delay)), 0),
        "from day 80, the best model turned to noise": (
            steady.with_answers(broken, random.random(trial.answers[broken].shape)),
            80,
        ),
    }


def score(trial: Trial, first_day: int, settings: dict[str, Any]) -> tuple[float, float]:
    scored = trial.time >= trial.time[0] + first_day * DAY
    prediction, truth = trial.replay(**settings).prediction[scored], trial.truth[scored]
    return 1000 * ((prediction - truth) ** 2).mean(), average_precision(prediction, truth, np.ones(len(truth))) or 0.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of public evaluation streams")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    trial = Trial.read(arguments.data / "handbook_fraud_experts.csv.gz", 0)
    seeded = [scenarios(trial, seed) for seed in range(arguments.seeds)]
    print_row("rule", *seeded[0], header=True)
    for name, settings in RULES.items():
        scores = np.mean([[score(*scenario, settings) for scenario in each.values()] for each in seeded], axis=0)
        print_row(name, *(f"{brier:.2f} ({precision:.3f})" for brier, precision in scores))


if __name__ == "__main__":
    main()
