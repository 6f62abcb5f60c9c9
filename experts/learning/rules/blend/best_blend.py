"""The best blend: the fixed weights that would have had the least squared error over the labels remembered.

As wᵀSw = Σ wᵢ lossᵢ − ½ Σ wᵢ wⱼ ‖pᵢ − pⱼ‖², this weighs performance and disagreement in one exact objective.
"""

import numpy as np

from reweigh.experts.learning.compiled import kernel
from reweigh.experts.learning.rules.blend.moments import multiply, refit, refit_weights, triangle
from reweigh.experts.learning.rules.blend.simplex import descend, workspace
from reweigh.experts.learning.rules.member import FLOOR, Ints, Member, Run, blend_or_share
from reweigh.experts.learning.segments import blend_roughly, rough, segments_within_budget, with_room
from reweigh.experts.learning.steps import Floats
from reweigh.experts.learning.stored import State


class BestBlend(Member):
    """Pools one memory per half-life, which is in labels, shortest first. Row 0 of each array is the whole stream's."""

    def __init__(self, experts: int, *half_lives: float) -> None:
        self._decay = 0.5 ** (1 / np.array(half_lives))
        self._strides = min(2 + experts // 12, 6)  # The solver's steps per label: more experts need more.
        self.state = {
            "moments": np.zeros((1, len(half_lives), triangle(experts))),
            "mass": np.zeros((1, len(half_lives))),
            "weights": np.full((1, experts), 1 / experts),
            "labels": np.zeros(1),
        }

    @property
    def kind(self) -> str:
        return f"{type(self).__name__} {len(self._decay)}"

    def run(self, run: Run, used: Floats, said: Floats) -> None:
        self._run(run, used, said, np.zeros_like(run.slot))

    def publish(self) -> State:
        return {"weights": self.state["weights"][0] + FLOOR}

    def adopt(self, state: State, source: Ints) -> None:
        moments = refit(state["moments"], source, state["weights"][:, None])
        self.state = state | {"moments": moments, "weights": refit_weights(state["weights"], source)}

    def _run(self, run: Run, used: Floats, said: Floats, rows: Ints) -> None:
        experts, width = run.answers.shape[1:]
        room = np.empty((2, triangle(experts))), np.empty(width), workspace(experts)
        _run(run, used, said, rows, self._strides, self._decay, *room, *self.state.values())


class SegmentBlend(BestBlend):
    """A best blend for each segment. It sleeps for a segment with no labels yet, and for events with no segment."""

    def __init__(self, experts: int, *half_lives: float) -> None:
        super().__init__(experts, *half_lives)
        self._limit = segments_within_budget(experts)

    def run(self, run: Run, used: Floats, said: Floats) -> None:
        rows = np.where((run.slot > 0) & (run.slot <= self._limit), run.slot, -1)
        self.state = {name: with_room(array, rows) for name, array in self.state.items()}
        self._run(run, used, said, rows)

    def publish(self) -> State:
        return {"by_segment": rough(self.state["weights"], self.state["labels"] > 0)}

    def adopt(self, state: State, source: Ints) -> None:
        super().adopt({name: array[: self._limit + 1] for name, array in state.items()}, source)


@kernel
def _run(
    run: Run,
    used: Floats,
    said: Floats,
    rows: Ints,
    strides: int,
    decay: Floats,
    cells: Floats,
    stand_in: Floats,
    room: Floats,
    moments: Floats,
    mass: Floats,
    weights: Floats,
    labels: Floats,
) -> None:
    products, pooled = cells[0], cells[1]
    for k in range(len(rows)):
        row = rows[k]
        if run.serve[k] and row == 0:
            blend_or_share(weights[0], run.answers[k], used[k], said[k])
        elif run.serve[k] and row > 0 and labels[row] > 0:
            blend_roughly(weights[row], run.answers[k], used[k], said[k])
        if not run.teach[k] or row < 0:
            continue
        blend_or_share(weights[row], run.answers[k], room[0], stand_in)
        if np.isnan(stand_in[0]):
            continue
        multiply(run.answers[k], stand_in, run.label[k], room[0], products)
        undoing = run.weight[k] < 0
        was_empty = labels[row] == 0
        labels[row] = max(labels[row] + (-1 if undoing else 1), 0)
        for h in range(len(decay)):
            keep, left = (1.0, decay[h] ** run.since[k]) if undoing else (decay[h], 1.0)
            if labels[row] == 0:
                keep = left = 0.0
            mass[row, h] = max(keep * mass[row, h] + (-left if undoing else left), 0.0)
            memory, amount = moments[row, h], left * run.weight[k]
            for cell in range(len(memory)):
                memory[cell] = keep * memory[cell] + amount * products[cell]
        # One label hardly moves a long memory, so that is solved only now and then.
        if not undoing and int(labels[row]) % int(min(1 + mass[row, 0] / 32, 8)):
            continue
        for h in range(len(decay)):
            memory, share = moments[row, h], 1 / max(mass[row, h], 0.01)
            for cell in range(len(memory)):
                pooled[cell] = share * memory[cell] + (pooled[cell] if h else 0.0)
        if was_empty or labels[row] == 0:
            for i in range(weights.shape[1]):
                weights[row, i] = 1 / weights.shape[1]
        descend(pooled, weights[row], room, strides)
