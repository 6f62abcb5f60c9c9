"""The library's cost for one `predict` and its `learn`, beside river's EWARegressor, and what its lag costs in loss.

    uv run python -m benchmarks.library

Six experts are fields of simulated events. Times are CPU time, the best of several runs in turn.
"""

import time
from functools import partial

import numpy as np
import pandas
from river import base, ensemble

from reweigh.experts import Ensemble

EVENTS, RUNS = 20_000, 3
NAMES = list("abcdef")


class Field(base.Regressor):
    def __init__(self, name):
        self.name = name

    def learn_one(self, x, y):
        pass

    def predict_one(self, x):
        return x[self.name]


def simulate(stream):
    """Return the events and their labels."""
    random = np.random.default_rng(0)
    truth, errors = random.normal(size=EVENTS), random.normal(size=(EVENTS, 6)) * np.linspace(0.5, 2, 6)
    if stream == "drifting regression":  # all are off by an amount that wanders, and they take turns to be best
        wander = np.convolve(random.normal(size=EVENTS), 0.98 ** np.arange(300))[:EVENTS] / 5
        errors = np.array([np.roll(row, number // 2000) for number, row in enumerate(errors)]) + wander[:, None]
    answers = truth[:, None] + errors
    if stream == "binary":
        answers, truth = 1 / (1 + np.exp(4 - answers)), 1.0 * (random.random(EVENTS) < 1 / (1 + np.exp(4 - truth)))
    return [dict(zip(NAMES, row, strict=True)) for row in answers.tolist()], truth.tolist()


def with_river(task, events, labels):
    model, predictions = ensemble.EWARegressor(list(map(Field, NAMES)), learning_rate=0.01), []
    for x, label in zip(events, labels, strict=True):
        predictions.append(model.predict_one(x))
        model.learn_one(x, label)
    return predictions


def one_by_one(task, events, labels, **options):
    model, predictions = Ensemble(NAMES, task, **options), []
    for number, (x, label) in enumerate(zip(events, labels, strict=True)):
        predictions.append(model.predict(x, number))
        model.learn(number, label)
    return predictions


def by_frames(task, events, labels):
    model, frame, predictions = Ensemble(NAMES, task), pandas.DataFrame(events), []
    for start in range(0, len(events), 1000):
        part = frame[start : start + 1000]
        predictions += model.predict_many(part, part.index).tolist()
        model.learn_many(part.index, labels[start : start + 1000])
    return predictions


CONTENDERS = {
    "river": with_river,
    "reweigh": one_by_one,
    'reweigh, rule="blend"': partial(one_by_one, rule="blend"),
    "reweigh, max_lag=0": partial(one_by_one, max_lag=0),
    "reweigh, frames of 1,000": by_frames,
}


def main():
    print("| stream | contender | µs an event | times river | mean squared error |\n|---|---|---|---|---|")
    for stream in ("steady regression", "drifting regression", "binary"):
        task, (events, labels) = stream.split()[-1], simulate(stream)
        seconds, losses = dict.fromkeys(CONTENDERS, np.inf), {}
        for run in range(RUNS):
            for name, contender in CONTENDERS.items():
                if run and "max_lag" in name:
                    continue
                contender(task, events[:300], labels[:300])  # compiles
                started = time.process_time()
                predictions = contender(task, events, labels)
                seconds[name] = min(seconds[name], time.process_time() - started)
                losses[name] = np.mean((np.array(predictions) - labels) ** 2)
        for name, took in seconds.items():
            figures = f"{took / EVENTS * 1e6:.1f} | {took / seconds['river']:.1f} | {losses[name]:.4g}"
            print(f"| {stream} | {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
