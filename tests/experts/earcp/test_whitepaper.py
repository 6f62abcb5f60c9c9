import csv
from math import exp

import numpy as np
import pytest

from benchmarks.parts import loss_of
from reweigh.experts.task import Task
from reweigh.streams.replay.stream import Timing, read_stream
from tests.experts.earcp.played import BINARY, CLASSES, REGRESSION, Played


def transcription(kind, answers, labels, alpha_p=0.9, alpha_c=0.85, beta=0.7, eta=5, w_min=0.05, gamma=1, s_max=10):
    """The published steps in plain floats. Yields the weights, P and C after each label."""

    def agreement(p, q):
        if kind == "regression":
            return exp(-gamma * sum((a - b) ** 2 for a, b in zip(p, q, strict=True)))
        return (p[0] > 0.5) == (q[0] > 0.5) if kind == "binary" else p.index(max(p)) == q.index(max(q))

    def normalise(values):
        low, high = min(values), max(values)
        return [0.5 if high - low < 1e-8 else (v - low) / (high - low + 1e-8) for v in values]

    experts = len(answers[0])
    performance, coherence = [0.0] * experts, [0.5] * experts
    for row, label in zip(answers, labels, strict=True):
        for i, p in enumerate(row):
            loss = min(sum((a - y) ** 2 for a, y in zip(p, label, strict=True)) / len(label), 1)
            performance[i] = alpha_p * performance[i] - (1 - alpha_p) * loss
            agreed = sum(agreement(p, q) for j, q in enumerate(row) if j != i) / (experts - 1)
            coherence[i] = alpha_c * coherence[i] + (1 - alpha_c) * agreed
        pairs = zip(normalise(performance), normalise(coherence), strict=True)
        weights = [exp(eta * max(min(beta * p + (1 - beta) * c, s_max), -s_max)) for p, c in pairs]
        weights = [max(w / sum(weights), w_min) for w in weights]
        yield [w / sum(weights) for w in weights], list(performance), list(coherence)


def simulated(task, count=200, experts=5):
    random = np.random.default_rng(3)
    if task.classes:
        return list(random.dirichlet([1, 1, 1], (experts, count))), np.eye(3)[random.integers(3, size=count)]
    if task.kind == "binary":
        return list(random.random((experts, count)).round(1)), random.integers(2, size=count)
    return list(random.normal(size=(experts, count, task.width))), random.normal(size=(count, task.width))


TUNED = {"alpha_p": 0.8, "alpha_c": 0.7, "beta": 0.6, "eta": 7, "w_min": 0.1, "gamma": 0.3, "s_max": 0.8}


@pytest.mark.parametrize(
    ("task", "table"),
    [(BINARY, {}), (CLASSES, {}), (REGRESSION, {}), (Task("regression", outputs=3), {}), (REGRESSION, TUNED)],
)
def test_it_equals_a_plain_transcription(task, table):
    trial = Played(task, *simulated(task), "whitepaper", lag=7, **table)
    expected = transcription(task.kind, trial.answers.tolist(), trial.labels.tolist(), **table)
    weights, performance, coherence = map(np.array, zip(*expected, strict=True))

    assert trial.weights[:8] == pytest.approx(0.2)
    assert trial.weights[8:] == pytest.approx(weights[:-8], abs=1e-9)
    assert trial.last("performance") == pytest.approx(performance[-1])
    assert trial.last("coherence") == pytest.approx(coherence[-1])
    assert trial.last("performance_history") == pytest.approx(performance[-50:].T)
    assert trial.last("coherence_history") == pytest.approx(coherence[-50:].T)
    whole, last = trial.learner.diagnostics(), weights[-1]
    assert (whole.max_weight, whole.min_weight) == pytest.approx((last.max(), last.min()))
    assert (whole.entropy, whole.effective_experts) == pytest.approx((-last @ np.log(last), 1 / (last @ last)))
    assert (whole.performance_std, whole.mean_coherence) == pytest.approx((performance[-1].std(), coherence[-1].mean()))


def test_it_matches_the_reference_losses_on_files_without_blanks(data):
    matched = 0
    for row in csv.DictReader((data / "yardsticks.csv").read_text().splitlines()):
        stream = read_stream(data / row["file"], Timing(delay=float(row["delay_s"])))
        if not np.isnan(stream.events.answers).any():
            assert loss_of(stream, "whitepaper", {}) == pytest.approx(float(row["whitepaper"]), rel=1e-4), row["file"]
            matched += 1
    assert matched
