"""The context gate: w(x) = (1 − share) w + share g(x), with g a network of one tanh layer and a softmax.

It takes one gradient step a label on the squared error of that blend. Fields are standardised as they come, and each
step is divided by the recent steps' size, so neither the fields' units nor the target's matter.
"""

import math
from typing import NamedTuple

import numpy as np

from reweigh.experts.learning.compiled import kernel
from reweigh.experts.learning.rules.member import Flags, Run, blend
from reweigh.experts.learning.steps import Floats
from reweigh.experts.learning.stored import State

MEMORY = 10_000
"""Labels over which fields' means and spreads, and the size of steps, are averaged."""
OUTLIER = 5.0
"""Standardised fields and steps are cut to this size."""
LARGEST = 1e40


class Network(NamedTuple):
    fields: Floats
    """Each field's count, mean and variance."""
    hidden: Floats
    """Shape (hidden, fields + 1); the last column is the bias."""
    output: Floats
    """Shape (experts, hidden + 1)."""
    mix: Floats
    """The gate's share, and the floor."""


class Pass(NamedTuple):
    """Room for one event's way through the network."""

    inputs: Floats
    units: Floats
    gate: Floats
    weights: Floats
    slopes: Floats

    @classmethod
    def through(cls, network: Network) -> "Pass":
        experts, units = network.output.shape
        return cls(np.ones(network.hidden.shape[1]), np.ones(units), *(np.empty(experts) for _ in range(3)))


def propose(published: State, context: Floats) -> Floats:
    """Each event's weights, from what a gated member published."""
    network = Network(*(published[f"gate {name}"] for name in Network._fields))
    table = np.empty((len(context), len(network.output)))
    _propose(network, published["weights"], np.array(context, np.float64, order="C"), Pass.through(network), table)
    return table


def take_steps(
    network: Network, pace: Floats, rate: float, run: Run, discount: Floats, history: Floats, used: Floats, said: Floats
) -> None:
    """Serve and learn in order. `history` holds the rule's weights before the first lesson and after each."""
    weight, room, scratch = run.weight * discount, Pass.through(network), np.empty(run.label.shape[1])
    context = np.ascontiguousarray(run.context)
    _run(
        network,
        pace,
        rate,
        run.serve,
        run.teach,
        run.answers,
        run.label,
        weight,
        context,
        history,
        room,
        scratch,
        used,
        said,
    )


@kernel
def _propose(network: Network, base: Floats, context: Floats, room: Pass, table: Floats) -> None:
    for event in range(len(table)):
        _forward(network, base, context[event], room)
        for expert in range(len(base)):
            table[event, expert] = room.weights[expert]


@kernel
def _run(
    network: Network,
    pace: Floats,
    rate: float,
    serve: Flags,
    teach: Flags,
    answers: Floats,
    label: Floats,
    weight: Floats,
    context: Floats,
    history: Floats,
    room: Pass,
    prediction: Floats,
    used: Floats,
    said: Floats,
) -> None:
    lessons = 0
    for k in range(len(serve)):
        if serve[k] or teach[k]:
            _forward(network, history[lessons], context[k], room)
        if serve[k]:
            blend(room.weights, answers[k], used[k], said[k])
        if teach[k]:
            lessons += 1
            blend(room.weights, answers[k], room.slopes, prediction)
            size = _slopes(answers[k], prediction, label[k], weight[k], room.slopes)
            if size > 0:
                _descend(network, room, rate / _pace(pace, size))
            if weight[k] > 0:
                _watch(network.fields, context[k])


@kernel
def _forward(network: Network, base: Floats, context: Floats, room: Pass) -> None:
    for field in range(len(context)):
        z = (context[field] - network.fields[field, 1]) / math.sqrt(network.fields[field, 2])
        room.inputs[field] = 0.0 if np.isnan(z) else min(max(z, -OUTLIER), OUTLIER)
    for unit in range(len(network.hidden)):
        room.units[unit] = math.tanh(_dot(network.hidden[unit], room.inputs))
    top, total = -np.inf, 0.0
    for expert in range(len(base)):
        room.gate[expert] = _dot(network.output[expert], room.units)
        top = max(top, room.gate[expert])
    for expert in range(len(base)):
        room.gate[expert] = math.exp(room.gate[expert] - top)
        total += room.gate[expert]
    share, floor = network.mix[0], network.mix[1]
    for expert in range(len(base)):
        room.gate[expert] /= total
        room.weights[expert] = (1 - share) * base[expert] + share * (
            floor + (1 - len(base) * floor) * room.gate[expert]
        )


@kernel
def _slopes(answers: Floats, prediction: Floats, label: Floats, weight: float, slopes: Floats) -> float:
    """Set how the loss rises with each expert's weight, and return the steepest slope's size."""
    size = 0.0
    for expert in range(len(answers)):
        slope = 0.0
        for d in range(len(label)):
            slope += weight * (prediction[d] - label[d]) * (answers[expert, d] - prediction[d])
        slopes[expert] = 0.0 if np.isnan(slope) else slope
        size = max(size, abs(slopes[expert]))
    return size


@kernel
def _pace(pace: Floats, size: float) -> float:
    """Keep the count and mean square of steps' sizes, and return what to divide this step by."""
    usual = math.sqrt(pace[1])
    pace[0] = min(pace[0] + 1, MEMORY)
    pace[1] += ((min(size, 100 * usual) if usual > 0 else size) ** 2 - pace[1]) / pace[0]
    return max(math.sqrt(pace[1]), size / OUTLIER)


@kernel
def _descend(network: Network, room: Pass, rate: float) -> None:
    mean = _dot(room.gate, room.slopes)
    for expert in range(len(room.gate)):
        room.slopes[expert] = rate * room.gate[expert] * (room.slopes[expert] - mean)
    for unit in range(len(room.units)):
        back = 0.0
        for expert in range(len(room.gate)):
            back += room.slopes[expert] * network.output[expert, unit]
            network.output[expert, unit] -= room.slopes[expert] * room.units[unit]
        if unit < len(network.hidden):
            for field in range(len(room.inputs)):
                network.hidden[unit, field] -= back * (1 - room.units[unit] ** 2) * room.inputs[field]


@kernel
def _watch(fields: Floats, context: Floats) -> None:
    """Follow each field's mean and variance. One absurd value moves them only so far."""
    for field in range(len(context)):
        count, mean, variance = fields[field, 0], fields[field, 1], fields[field, 2]
        if abs(context[field]) < LARGEST:
            reach = 20 * math.sqrt(variance) if variance > 0 else np.inf
            gap = min(max(context[field] - mean, -reach), reach)
            fields[field, 0] = count = min(count + 1, MEMORY)
            fields[field, 1] = mean + gap / count
            fields[field, 2] = (1 - 1 / count) * (variance + gap * gap / count)


@kernel
def _dot(left: Floats, right: Floats) -> float:
    total = 0.0
    for place in range(len(left)):
        total += left[place] * right[place]
    return total
