"""What the Python peers compute, in plain floats, which are faster than numpy for one row."""

# ruff: noqa: B905  (strict zips would slow the peers)

import math
import operator

EXPERTS = ("e0", "e1", "e2", "e3", "e4", "e5")
COUNT = len(EXPERTS)
FRESH = ([1 / COUNT] * COUNT, [0.0] * COUNT, [0.5] * COUNT, 0)
"""A model: weights, performance, coherence and the number of labels learned."""

answers_in = operator.itemgetter(*EXPERTS)


def predict(event, answers, model):
    weights = model[0]
    return {
        "id": event["id"],
        "time": event["time"],
        "prediction": sum(map(operator.mul, weights, answers)),
        "experts": dict(zip(EXPERTS, answers)),
        "weights": dict(zip(EXPERTS, weights)),
    }


def learn(model, answers, label):
    _, performance, coherence, learned = model
    alarmed = len([answer for answer in answers if answer > 0.5])
    agreement = (0.15 * (COUNT - alarmed - 1) / (COUNT - 1), 0.15 * (alarmed - 1) / (COUNT - 1))
    performance = [0.9 * p - 0.1 * (a - label) * (a - label) for p, a in zip(performance, answers)]
    coherence = [0.85 * c + agreement[a > 0.5] for c, a in zip(coherence, answers)]
    raw = [math.exp(3.5 * p + 1.5 * c) for p, c in zip(_stretch(performance), _stretch(coherence))]
    least = 0.05 * sum(raw)
    floored = [weight if weight > least else least for weight in raw]
    scale = 1 / sum(floored)
    return [weight * scale for weight in floored], performance, coherence, learned + 1


def _stretch(values):
    least = min(values)
    width = max(values) - least
    if width < 1e-8:
        return [0.5] * COUNT
    return [(value - least) / (width + 1e-8) for value in values]
