"""The context gate: w(x) = (1 − share) w + share g(x), with g a network of one tanh layer and a softmax.

It takes one gradient step a label on the squared error of that blend. Fields are standardised as they come, and each
step is divided by the recent steps' size, so neither the fields' units nor the target's matter.

Source: the gating network of Jacobs, Jordan, Nowlan and Hinton, "Adaptive mixtures of local experts", 1991.
"""

import math
from typing import Annotated, NamedTuple

import numpy as np

from reweigh.experts.learning.compiled import kernel
from reweigh.experts.learning.rules.member import MemberOutput, blend
from reweigh.experts.learning.rules.rule import Run
from reweigh.experts.learning.steps import Floats
from reweigh.experts.learning.stored import State, from_state, require

MEMORY = 10_000
"""Labels over which fields' means and spreads, and the size of steps, are averaged."""
OUTLIER = 5.0
"""Standardised fields and steps are cut to this size."""
LARGEST = 1e40


class Network(NamedTuple):
    field_count: Annotated[Floats, "fields"]
    field_mean: Annotated[Floats, "fields"]
    field_variance: Annotated[Floats, "fields"]
    hidden: Annotated[Floats, "units inputs"]
    """The last column is the bias, here and in `output`."""
    output: Annotated[Floats, "experts outputs"]
    share: Annotated[Floats, "1"]
    floor: Annotated[Floats, "1"]


class PublishedGate(NamedTuple):
    weights: Annotated[Floats, "experts"]
    """The rule's own, which the gate's are mixed with."""
    gate: Network


class Optimiser(NamedTuple):
    rate: float
    step_count: Floats
    step_square: Floats
    """The mean square of the steps' sizes."""


class Pass(NamedTuple):
    """Room for one event's way through the network."""

    inputs: Floats
    units: Floats
    gate: Floats
    weights: Floats
    slopes: Floats
    prediction: Floats

    @classmethod
    def through(cls, network: Network, width: int = 0) -> "Pass":
        experts, units = network.output.shape
        gate, weights, slopes = np.empty((3, experts))
        return cls(np.ones(network.hidden.shape[1]), np.ones(units), gate, weights, slopes, np.empty(width))


def is_gated(published: State) -> bool:
    return "gate.hidden" in published


def check_gate(published: State, experts: int, fields: int) -> None:
    network = from_state(PublishedGate, published, experts=experts, fields=fields, inputs=fields + 1).gate
    require(network.output.shape[1] == len(network.hidden) + 1, "the gate's layers do not fit each other")


def propose(published: State, context: Floats) -> Floats:
    """Each event's weights, from what a gated member published."""
    network = Network._make(published[f"gate.{name}"] for name in Network._fields)
    table = np.empty((len(context), len(network.output)))
    _propose(network, published["weights"], np.array(context, np.float64, order="C"), Pass.through(network), table)
    return table


def take_steps(network: Network, optimiser: Optimiser, run: Run, history: Floats, out: MemberOutput) -> None:
    """Serve and learn in order. `history` holds the rule's weights before the first label and after each."""
    _run(network, optimiser, run, history, Pass.through(network, run.label.shape[1]), out)


@kernel
def _propose(network: Network, base: Floats, context: Floats, room: Pass, table: Floats) -> None:
    for event in range(len(table)):
        _forward(network, base, context[event], room)
        for expert in range(len(base)):
            table[event, expert] = room.weights[expert]


@kernel
def _run(network: Network, optimiser: Optimiser, run: Run, history: Floats, room: Pass, out: MemberOutput) -> None:
    labels = 0
    for k in range(len(run.step)):
        if run.serve[k] or run.teach[k]:
            _forward(network, history[labels], run.context[k], room)
        if run.serve[k]:
            blend(room.weights, run.answers[k], out.weights[k], out.predictions[k])
        if run.teach[k]:
            labels += 1
            blend(room.weights, run.answers[k], room.slopes, room.prediction)
            size = _slopes(run.answers[k], room.prediction, run.label[k], run.weight[k], room.slopes)
            if size > 0:
                _descend(network, room, optimiser.rate / _divisor(optimiser, size))
            if run.weight[k] > 0:
                _follow_fields(network, run.context[k])


@kernel
def _forward(network: Network, base: Floats, context: Floats, room: Pass) -> None:
    for field in range(len(context)):
        z = (context[field] - network.field_mean[field]) / math.sqrt(network.field_variance[field])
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
    share, floor = network.share[0], network.floor[0]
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
def _divisor(optimiser: Optimiser, size: float) -> float:
    """Count this step's size among the recent ones, and return what to divide it by."""
    count, square = optimiser.step_count, optimiser.step_square
    usual = math.sqrt(square[0])
    count[0] = min(count[0] + 1, MEMORY)
    square[0] += ((min(size, 100 * usual) if usual > 0 else size) ** 2 - square[0]) / count[0]
    return max(math.sqrt(square[0]), size / OUTLIER)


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
def _follow_fields(network: Network, context: Floats) -> None:
    """Follow each field's mean and variance. One absurd value moves them only so far."""
    for field in range(len(context)):
        count, mean, variance = network.field_count[field], network.field_mean[field], network.field_variance[field]
        if abs(context[field]) < LARGEST:
            reach = 20 * math.sqrt(variance) if variance > 0 else np.inf
            gap = min(max(context[field] - mean, -reach), reach)
            network.field_count[field] = count = min(count + 1, MEMORY)
            network.field_mean[field] = mean + gap / count
            network.field_variance[field] = (1 - 1 / count) * (variance + gap * gap / count)


@kernel
def _dot(left: Floats, right: Floats) -> float:
    total = 0.0
    for place in range(len(left)):
        total += left[place] * right[place]
    return total
