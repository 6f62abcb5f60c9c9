"""Runs a rule over simulated answers and labels."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.trials import Trial
from reweigh.experts.learning.learner import Learner
from reweigh.experts.learning.settings import LearnerSettings
from reweigh.experts.task import Task

BINARY, REGRESSION, CLASSES = Task("binary"), Task("regression"), Task("multiclass", ("H", "D", "A"))


def new_learner(task, experts, rule="earcp", folder=Path(), **table):
    settings = LearnerSettings.model_validate({"rule": rule} | ({rule: table} if table else {}))
    return Learner(task, list(experts), settings, folder=folder)


class Played:
    """`answers` has a column for each expert, named a, b, c…. Each label comes `lag` events, or seconds, late."""

    def __init__(self, task, answers, labels, rule="earcp", *, lag=0, weight=1.0, context=None, **table):
        count = len(labels)
        self.answers = np.stack(answers, axis=1).reshape(count, len(answers), task.width).astype(float)
        self.labels = np.reshape(labels, (count, task.width)).astype(float)
        self.learner = new_learner(task, [chr(97 + i) for i in range(len(answers))], rule, **table)
        stream = Trial(task, self.answers, self.labels, np.arange(count, dtype=float), lag + 0.5, label_weight=weight)
        plan, events = stream.plan(), stream.events()
        if context is not None:
            events = replace(events, context=context[:, None])
        served = self.learner.replay(events, plan.steps, plan.rows)
        self.weights, self.prediction = served.weights, served.prediction
        self.losses = np.square(served.prediction - self.labels).sum(axis=1)

    @property
    def settled(self):
        """The mean weights over the second half."""
        return self.weights[len(self.weights) // 2 :].mean(axis=0)

    def last(self, figure):
        return np.array([getattr(expert, figure) for expert in self.learner.diagnostics().experts.values()])


def noisy(*spreads, count=1000, seed=0):
    """Numbers to predict, and experts that miss them by noise of these spreads."""
    random = np.random.default_rng(seed)
    labels = random.normal(size=count)
    return [labels + spread * random.normal(size=count) for spread in spreads], labels


def coins(chance, count=2000):
    return (np.random.default_rng(1).random(count) < chance) * 1.0
