"""How well the ensemble and each expert rank a binary task's events, from histograms of their scores.

Going down from the highest bin, with TP the positives so far and N the events so far:

    average precision = Σ over bins of (its share of all positives) × TP / N
    recall            = the share of all positives among the highest `alert_rate` of events

Scores in one bin count as tied. Bins are even in x / (8 + |x|), for log-odds x, so they are fine near 0 and near 1.
Where silence means negative, an event is a negative from when it is served until a label says otherwise: counting it
only at the end of its ttl would leave young positives with no negatives to be ranked against.

Source: Manning, Raghavan and Schütze, "Introduction to Information Retrieval", 2008, section 8.4.
"""

from typing import Annotated, NamedTuple

import numpy as np

from reweigh.experts.learning.compiled import kernel, routine
from reweigh.experts.learning.measures.diagnostics import DetectionFigures
from reweigh.experts.learning.measures.scores import ScoredSteps, row_mean
from reweigh.experts.learning.steps import Flags, Records, Step
from reweigh.experts.learning.stored import ExpertMap, State, from_state, record_type, to_state

SCORE_BINS = 1024
DEFAULT_ALERT_RATE = 0.01

SCORE_BIN = record_type(
    negatives=int,
    positives=int,
    weight=float,  # of the positives' labels
)


class DetectionState(NamedTuple):
    ensemble: Annotated[Records, "bins", SCORE_BIN]
    mean: Annotated[Records, "bins", SCORE_BIN]
    experts: Annotated[Records, "bins experts", SCORE_BIN]
    """Over the ensemble's events, with the row's mean in place of an expert's blanks."""


class DetectionScores:
    def __init__(self, weighed: Flags, silence: str) -> None:
        self._weighed, self._silence_is_negative = weighed, silence == "negative"
        ensemble, mean = np.zeros((2, SCORE_BINS), SCORE_BIN)
        self.state = DetectionState(ensemble, mean, np.zeros((SCORE_BINS, len(weighed)), SCORE_BIN))

    def add(self, steps: ScoredSteps) -> None:
        _add(steps, self._weighed, self._silence_is_negative, self.state)

    def dump(self) -> State:
        return to_state(self.state)

    def load(self, state: State, experts: ExpertMap) -> None:
        stored = from_state(DetectionState, state, bins=SCORE_BINS, experts=experts.former)
        self.state = self.state._replace(ensemble=stored.ensemble, mean=stored.mean)
        self.state.experts[:] = stored.mean[:, None]
        experts.carry(stored.experts, self.state.experts)


def detection_figures(histogram: Records, alert_rate: float) -> DetectionFigures | None:
    """None until there are both positives and negatives."""
    positives, weight = histogram["positives"][::-1], histogram["weight"][::-1]
    events = positives + histogram["negatives"][::-1]
    found, seen = positives.cumsum(), events.cumsum()
    if not 0 < found[-1] < seen[-1]:
        return None
    alerted = np.clip((alert_rate * seen[-1] - (seen - events)) / np.maximum(events, 1), 0, 1)
    return DetectionFigures(
        average_precision=float(positives @ (found / np.maximum(seen, 1)) / found[-1]),
        recall=float(positives @ alerted / found[-1]),
        weight_caught=float(weight @ alerted / weight.sum()) if weight.sum() > 0 else 0.0,
    )


@routine
def _bin(score: float) -> int:
    if not 0 < score < 1:
        return SCORE_BINS - 1 if score >= 1 else 0
    log_odds = np.log(score / (1 - score))
    return min(int((1 + log_odds / (8 + abs(log_odds))) * SCORE_BINS / 2), SCORE_BINS - 1)


@routine
def count_outcome(cell: np.void, negatives: int, positives: int, weight: float) -> None:
    """Add to a record that has the fields of a `SCORE_BIN`. Nothing is taken out that was not counted in."""
    cell["negatives"] = max(cell["negatives"] + negatives, 0)
    cell["positives"] = max(cell["positives"] + positives, 0)
    cell["weight"] = max(cell["weight"] + positives * weight, 0.0) if cell["positives"] else 0.0


@routine
def change_in_counts(step: int, label: float, silence_is_negative: bool) -> tuple[int, int]:
    """What a step adds to the number of negatives, and to the number of positives."""
    if step == Step.LABELLED or step == Step.UNDONE:
        sign = 1 if step == Step.LABELLED else -1
        if label > 0.5:
            return -sign if silence_is_negative else 0, sign
        return 0 if silence_is_negative else sign, 0
    if silence_is_negative and (step == Step.SERVED or step == Step.REINSTATED or step == Step.WITHDRAWN):
        return -1 if step == Step.WITHDRAWN else 1, 0
    return 0, 0


@kernel
def _add(steps: ScoredSteps, weighed: Flags, silence_is_negative: bool, state: DetectionState) -> None:
    for k in range(len(steps.step)):
        negatives, positives = change_in_counts(steps.step[k], steps.label[k, 0], silence_is_negative)
        if not (negatives or positives) or np.isnan(steps.prediction[k, 0]):
            continue
        answers, weight = steps.answers[k], steps.weight[k]
        of_mean = _bin(row_mean(answers, weighed, 0))
        count_outcome(state.ensemble[_bin(steps.prediction[k, 0])], negatives, positives, weight)
        count_outcome(state.mean[of_mean], negatives, positives, weight)
        for i in range(len(answers)):
            place = of_mean if np.isnan(answers[i, 0]) else _bin(answers[i, 0])
            count_outcome(state.experts[place, i], negatives, positives, weight)
