"""The best blend: the fixed weights that would have had the least squared error over the labels remembered.

With e the experts' errors on one event and S = Σ decayᵃᵍᵉ e eᵀ, it minimises wᵀSw over weights that sum to 1. As
wᵀSw = Σ wᵢ lossᵢ − ½ Σ wᵢ wⱼ ‖pᵢ − pⱼ‖², this weighs performance and disagreement in one exact objective.

Sources: Bates and Granger, "The combination of forecasts", 1969; Breiman, "Stacked regressions", 1996.
"""

from typing import Annotated, NamedTuple

import numpy as np

from reweigh.experts.learning.compiled import kernel, routine
from reweigh.experts.learning.rules.blend.by_segment import blend_quantised, publish_quantised, segments_within_budget
from reweigh.experts.learning.rules.blend.moments import multiply, refit, refit_weights, triangle
from reweigh.experts.learning.rules.blend.simplex import Solver, descend
from reweigh.experts.learning.rules.member import FLOOR, Member, MemberOutput, blend_or_share
from reweigh.experts.learning.rules.rule import Run
from reweigh.experts.learning.segments import with_room
from reweigh.experts.learning.steps import Floats, Ints
from reweigh.experts.learning.stored import ExpertMap, State, from_state, require, to_state


class BestBlendState(NamedTuple):
    """Row 0 is the whole stream's, and each later row a segment's."""

    moments: Annotated[Floats, "rows memories cells"]
    """S, for each half-life."""
    mass: Annotated[Floats, "rows memories"]
    """How many labels each memory holds, after fading."""
    weights: Annotated[Floats, "rows experts"]
    labels: Annotated[Floats, "rows"]


class BestBlendScratch(NamedTuple):
    errors: Floats
    products: Floats
    pooled: Floats
    stand_in: Floats
    solver: Solver


class BestBlend(Member):
    """Pools one memory per half-life, which is in labels, shortest first."""

    def __init__(self, experts: int, *half_lives: float) -> None:
        self._decay = 0.5 ** (1 / np.array(half_lives))
        self._max_slot = 0
        self._state = BestBlendState(
            moments=np.zeros((1, len(half_lives), triangle(experts))),
            mass=np.zeros((1, len(half_lives))),
            weights=np.full((1, experts), 1 / experts),
            labels=np.zeros(1),
        )

    @property
    def kind(self) -> str:
        return f"{type(self).__name__} {len(self._decay)}"

    def run(self, run: Run, out: MemberOutput) -> None:
        self._run(run, out, np.zeros_like(run.slot))

    def publish(self) -> State:
        return {"weights": self._state.weights[0] + FLOOR}

    def dump(self) -> State:
        return to_state(self._state)

    def load(self, state: State, experts: ExpertMap) -> None:
        sizes = {"experts": experts.former, "cells": triangle(experts.former), "memories": len(self._decay)}
        stored = from_state(BestBlendState, state, **sizes)
        require(len(stored.labels), "a best blend has no rows")
        self._state = stored = BestBlendState._make(array[: self._max_slot + 1] for array in stored)
        if not experts.unchanged:
            moments = refit(stored.moments, experts.source, stored.weights[:, None])
            self._state = stored._replace(moments=moments, weights=refit_weights(stored.weights, experts.source))

    def _run(self, run: Run, out: MemberOutput, rows: Ints) -> None:
        experts, width = run.answers.shape[1:]
        products, pooled = np.empty((2, triangle(experts)))
        scratch = BestBlendScratch(np.empty(experts), products, pooled, np.empty(width), Solver.for_experts(experts))
        _run(run, out, rows, self._decay, self._state, scratch)


class SegmentBlend(BestBlend):
    """A best blend for each segment. It sleeps for a segment with no labels yet, and for events with no segment."""

    def __init__(self, experts: int, *half_lives: float) -> None:
        super().__init__(experts, *half_lives)
        self._max_slot = segments_within_budget(experts)

    def run(self, run: Run, out: MemberOutput) -> None:
        rows = np.where((run.slot > 0) & (run.slot <= self._max_slot), run.slot, -1)
        self._state = with_room(self._state, rows, self._max_slot)
        self._run(run, out, rows)

    def publish(self) -> State:
        return publish_quantised(self._state.weights, self._state.labels > 0)


@kernel
def _run(
    run: Run, out: MemberOutput, rows: Ints, decay: Floats, state: BestBlendState, scratch: BestBlendScratch
) -> None:
    """Step k uses row `rows[k]` of the state, or none if that is -1."""
    weights, labels = state.weights, state.labels
    for k in range(len(rows)):
        row = rows[k]
        if row > 0 and run.reassigned[k]:
            _clear(state, row)
        if run.serve[k] and row == 0:
            blend_or_share(weights[0], run.answers[k], out.weights[k], out.predictions[k])
        elif run.serve[k] and row > 0 and labels[row] > 0:
            blend_quantised(weights[row], run.answers[k], out.weights[k], out.predictions[k])
        if not run.teach[k] or row < 0:
            continue
        blend_or_share(weights[row], run.answers[k], scratch.errors, scratch.stand_in)
        if np.isnan(scratch.stand_in[0]):
            continue
        multiply(run.answers[k], scratch.stand_in, run.label[k], scratch.errors, scratch.products)
        undoing = run.weight[k] < 0
        was_empty = labels[row] == 0
        labels[row] = max(labels[row] + (-1 if undoing else 1), 0)
        for h in range(len(decay)):
            keep, left = (1.0, decay[h] ** run.since[k]) if undoing else (decay[h], 1.0)
            if labels[row] == 0:
                keep = left = 0.0
            state.mass[row, h] = max(keep * state.mass[row, h] + (-left if undoing else left), 0.0)
            memory, amount = state.moments[row, h], left * run.weight[k]
            for cell in range(len(memory)):
                memory[cell] = keep * memory[cell] + amount * scratch.products[cell]
        # One label hardly moves a long memory, so that is solved only now and then.
        if undoing or int(labels[row]) % int(min(1 + state.mass[row, 0] / 32, 8)) == 0:
            _solve(state, row, was_empty or labels[row] == 0, scratch)


@routine
def _solve(state: BestBlendState, row: int, from_equal: bool, scratch: BestBlendScratch) -> None:
    weights, pooled = state.weights[row], scratch.pooled
    for h in range(state.mass.shape[1]):
        memory, share = state.moments[row, h], 1 / max(state.mass[row, h], 0.01)
        for cell in range(len(memory)):
            pooled[cell] = share * memory[cell] + (pooled[cell] if h else 0.0)
    if from_equal:
        for i in range(len(weights)):
            weights[i] = 1 / len(weights)
    descend(pooled, weights, scratch.solver, min(2 + len(weights) // 12, 6))  # More experts need more steps.


@routine
def _clear(state: BestBlendState, row: int) -> None:
    state.labels[row] = 0.0
    for h in range(state.mass.shape[1]):
        state.mass[row, h] = 0.0
        for cell in range(state.moments.shape[2]):
            state.moments[row, h, cell] = 0.0
    for i in range(state.weights.shape[1]):
        state.weights[row, i] = 0.0
