"""What the guard saves and what it costs: `uv run python -m benchmarks.guard --data FOLDER`."""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.trials import DELAYS, Trial, print_row
from reweigh.experts.learning.settings import LearnerSettings

BROKEN = ("ulb_fraud_experts", "handbook_fraud_experts", "epf_prices", "bike_hourly_experts", "elec2_experts")


def breaks(trial: Trial) -> list[str]:
    """The best expert breaks half-way, and labels are a quarter of the stream late.

    Each cell is the loss without and with the guard, over the loss with that expert removed at the break, from the
    end of any patience until the first label about the break.
    """
    half, best, binary = len(trial.time) // 2, trial.expert_losses().argmin(), trial.task.kind == "binary"
    trial, after = trial.but(delay=np.ptp(trial.time) / 4), np.s_[half:, best]
    since = trial.time - trial.time[half]
    window = (since >= (LearnerSettings().patience if binary else 0)) & (since < trial.delay)
    answers = trial.answers[after]
    noise = np.random.default_rng(0).uniform(*((0, 1) if binary else (answers.min(), answers.max())), answers.shape)
    removed = trial.with_answers(after, np.nan).errors()[window].mean()
    cells = []
    for fault in (noise, 0.0, 1 - answers if binary else 10 * answers):
        broken = trial.with_answers(after, fault)
        without, guarded = (broken.errors(guard=guard)[window].mean() / removed for guard in (False, True))
        cells.append(f"{without:.2f} → {guarded:.2f}")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of public evaluation streams")
    folder = parser.parse_args().data
    trials = {name: Trial.read(folder / f"{name}.csv.gz", delay) for name, delay in DELAYS.items()}
    print_row("stream", "turns to noise", "stuck at 0", "inverted, or × 10", header=True)
    for name in BROKEN:
        print_row(name, *breaks(trials[name]))
    print_row("healthy stream", "change in loss", "benchings", "answers benched", header=True)
    for name, trial in trials.items():
        learner = trial.learner()
        served = trial.replay(learner)
        change = ((served.prediction - trial.truth) ** 2).sum() / trial.errors(guard=False).sum() - 1
        benchings = sum(expert.benchings for expert in learner.diagnostics().experts.values())
        print_row(name, f"{change:+.2%}", benchings, f"{served.benched.mean():.2%}")


if __name__ == "__main__":
    main()
