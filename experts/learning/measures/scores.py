"""Counts and losses, whatever the rule. Sums carry their own rounding error, so undoing a label leaves no trace."""

import numpy as np
from numpy.typing import NDArray

from reweigh.experts.learning.compiled import kernel, routine
from reweigh.experts.learning.rules.member import Flags, Ints
from reweigh.experts.learning.steps import Floats, Step, Steps
from reweigh.experts.learning.stored import State, carry

RECENT_LABELS = 2000
"""The memory of recent losses."""
_DECAY = 1 - 1 / RECENT_LABELS
_FADE = 0.99
_DWARFS = 10.0

# Each expert has a column in `own`, over the events that it answered, and in `filled`, where the row's mean stands in
# for its blanks. `whole` has the ensemble and the mean.
ENSEMBLE, MEAN = 0, 1
_COUNT, _LOSS, _LOSS_ERROR, _WEIGHT, _WEIGHT_ERROR, _RECENT_LOSS, _RECENT_WEIGHT = range(7)


class Scores:
    def __init__(self, weighed: Flags) -> None:
        """Every expert is scored, but only those that are `weighed`, and so no shadows, make up a row's mean."""
        self.weighed, experts = weighed, len(weighed)
        self.state: State = {
            "counts": np.zeros(2, np.int64),
            "whole": np.zeros((7, 2)),
            "own": np.zeros((7, experts)),
            "filled": np.zeros((7, experts)),
            "coherence": np.full(experts, 0.5),
        }

    @property
    def served(self) -> int:
        return int(self.state["counts"][0])

    @property
    def learned(self) -> int:
        return int(self.state["counts"][1])

    def add(self, steps: Steps, since: Floats, answers: Floats, prediction: Floats) -> None:
        _add(steps.step, steps.label, steps.weight, since, answers, self.weighed, prediction, *self.state.values())

    def scored(self) -> list[int]:
        return self.state["own"][_COUNT].astype(int).tolist()

    def losses(self, table: str) -> list[float | None]:
        sums = self.state[table]
        return _ratios(sums[_LOSS] + sums[_LOSS_ERROR], sums[_WEIGHT] + sums[_WEIGHT_ERROR], sums[_COUNT])

    def recent_losses(self, table: str) -> list[float | None]:
        sums = self.state[table]
        return _ratios(sums[_RECENT_LOSS], sums[_RECENT_WEIGHT], sums[_COUNT])

    def adopt(self, state: State, source: Ints) -> None:
        self.state |= {"counts": state["counts"], "whole": state["whole"]}
        self.state["filled"][:] = state["whole"][:, [MEAN]]
        for name in ("own", "filled", "coherence"):
            carry(state[name], self.state[name], source)


def _ratios(losses: Floats, weights: Floats, counts: Floats) -> list[float | None]:
    rows = zip(losses.tolist(), weights.tolist(), counts.tolist(), strict=True)
    return [max(loss, 0.0) / weight if count > 0 and weight > 0 else None for loss, weight, count in rows]


@routine
def _sum(sums: Floats, row: int, column: int, value: float) -> None:
    before = sums[row, column]
    after = before + value
    taken = after - before
    sums[row, column] = after
    sums[row + 1, column] += (before - (after - taken)) + (value - taken)


@routine
def _score(sums: Floats, column: int, loss: float, weight: float, sign: float, left: float) -> None:
    sums[_COUNT, column] = max(sums[_COUNT, column] + sign, 0.0)
    _sum(sums, _LOSS, column, sign * weight * loss)
    _sum(sums, _WEIGHT, column, sign * weight)
    decay = _DECAY if sign > 0 else 1.0
    sums[_RECENT_LOSS, column] = max(decay * sums[_RECENT_LOSS, column] + sign * left * weight * loss, 0.0)
    sums[_RECENT_WEIGHT, column] = max(decay * sums[_RECENT_WEIGHT, column] + sign * left * weight, 0.0)
    if sums[_COUNT, column] == 0:
        for row in range(len(sums)):
            sums[row, column] = 0.0
    elif sign < 0:
        # A label that dwarfed the recent sums would leave them mostly error, so they start again from the totals.
        share = min(RECENT_LABELS / sums[_COUNT, column], 1.0)
        usual_loss = share * (sums[_LOSS, column] + sums[_LOSS_ERROR, column])
        usual_weight = share * (sums[_WEIGHT, column] + sums[_WEIGHT_ERROR, column])
        if left * weight * loss > _DWARFS * usual_loss or left * weight > _DWARFS * usual_weight:
            sums[_RECENT_LOSS, column], sums[_RECENT_WEIGHT, column] = max(usual_loss, 0.0), max(usual_weight, 0.0)


@routine
def _mean(answers: Floats, weighed: Flags, d: int) -> float:
    total, count = 0.0, 0
    for i in range(len(answers)):
        if weighed[i] and not np.isnan(answers[i, 0]):
            total += answers[i, d]
            count += 1
    return total / count


@routine
def _cohere(answers: Floats, weighed: Flags, coherence: Floats, turn: int) -> None:
    """Coherence is 1 / (1 + x), x being an answer's squared distance from the row's mean over the average one.

    The numbers of a wider answer take turns.
    """
    experts, d = len(answers), turn % answers.shape[1]
    centre, spread, count = _mean(answers, weighed, d), 0.0, 0
    for i in range(experts):
        if not np.isnan(answers[i, 0]):
            spread += (answers[i, d] - centre) ** 2
            count += 1
    for i in range(experts):
        if count > 1 and not np.isnan(answers[i, 0] + centre):
            agreement = spread / (spread + count * (answers[i, d] - centre) ** 2) if spread > 0 else 1.0
            coherence[i] = _FADE * coherence[i] + (1 - _FADE) * agreement


@kernel
def _add(
    step: NDArray[np.uint8],
    label: Floats,
    weight: Floats,
    since: Floats,
    answers: Floats,
    weighed: Flags,
    prediction: Floats,
    counts: Ints,
    whole: Floats,
    own: Floats,
    filled: Floats,
    coherence: Floats,
) -> None:
    steps, experts, width = answers.shape
    for k in range(steps):
        if step[k] == Step.SERVED:
            counts[0] += 1
            _cohere(answers[k], weighed, coherence, counts[0])
        if step[k] != Step.LABELLED and step[k] != Step.SILENT and step[k] != Step.UNDONE:
            continue
        sign, left = (-1.0, _DECAY ** since[k]) if step[k] == Step.UNDONE else (1.0, 1.0)
        counts[1] = max(counts[1] + int(sign), 0)
        ensemble, mean = 0.0, 0.0
        for d in range(width):
            ensemble += (prediction[k, d] - label[k, d]) ** 2
            mean += (_mean(answers[k], weighed, d) - label[k, d]) ** 2
        for i in range(experts):
            loss = 0.0
            for d in range(width):
                loss += (answers[k, i, d] - label[k, d]) ** 2
            if not np.isnan(loss):
                _score(own, i, loss, weight[k], sign, left)
            if not np.isnan(ensemble + mean):
                _score(filled, i, mean if np.isnan(loss) else loss, weight[k], sign, left)
        if not np.isnan(ensemble + mean):
            _score(whole, ENSEMBLE, ensemble, weight[k], sign, left)
            _score(whole, MEAN, mean, weight[k], sign, left)
