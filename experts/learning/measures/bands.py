"""How many events got each decision, and how many of the positives were among them."""

from typing import Annotated, NamedTuple

import numpy as np

from reweigh.experts.learning.compiled import kernel
from reweigh.experts.learning.decisions.settings import Decisions
from reweigh.experts.learning.decisions.thresholds import Threshold
from reweigh.experts.learning.measures.detection import change_in_counts, count_outcome
from reweigh.experts.learning.measures.diagnostics import BandDiagnostics
from reweigh.experts.learning.measures.scores import ScoredSteps
from reweigh.experts.learning.steps import Records, Step
from reweigh.experts.learning.stored import ExpertMap, State, from_state, record_type, to_state

_FADE = 1 - 1 / 25_000
"""As steady as a plain mean over the last 50,000 events."""

BAND_COUNTS = record_type(
    events=int,
    recent=float,  # a fading count of events
    negatives=int,
    positives=int,
    weight=float,  # of the positives' labels
)


class BandState(NamedTuple):
    everything: Annotated[Records, "1", BAND_COUNTS]
    bands: Annotated[Records, "bands", BAND_COUNTS]


class BandCounts:
    def __init__(self, decisions: Decisions) -> None:
        self._decisions = decisions
        self._state = BandState(np.zeros(1, BAND_COUNTS), np.zeros(len(decisions), BAND_COUNTS))

    def add(self, steps: ScoredSteps) -> None:
        _add(steps, self._state)

    def describe(self, thresholds: list[Threshold]) -> dict[str, BandDiagnostics]:
        (everything,), bands = self._state
        return {
            name: BandDiagnostics(
                count=int(counts["events"]),
                recent_rate=_share(counts["recent"], everything["recent"]) or 0.0,
                target_rate=band.rate,
                threshold=threshold.score if np.isfinite(threshold.score) else None,
                blocks=band.blocks,
                positives=int(counts["positives"]),
                recall=_share(counts["positives"], everything["positives"]),
                weight_caught=_share(counts["weight"], everything["weight"]),
            )
            for (name, band), counts, threshold in zip(self._decisions.items(), bands, thresholds, strict=True)
        }

    def dump(self) -> State:
        return to_state(self._state)

    def load(self, state: State, bands: ExpertMap) -> None:
        stored = from_state(BandState, state, bands=bands.former)
        self._state.everything[:] = stored.everything
        bands.carry(stored.bands, self._state.bands)


def _share(part: float, whole: float) -> float | None:
    return float(min(part / whole, 1.0)) if whole > 0 else None


@kernel
def _add(steps: ScoredSteps, state: BandState) -> None:
    everything = state.everything[0]
    for k in range(len(steps.step)):
        if steps.step[k] == Step.SERVED:
            everything["events"] += 1
            everything["recent"] = _FADE * everything["recent"] + 1
            for place in range(len(state.bands)):
                band, got = state.bands[place], steps.decision[k] == place
                band["events"] += got
                band["recent"] = _FADE * band["recent"] + got
            continue
        negatives, positives = change_in_counts(steps.step[k], steps.label[k, 0], False)
        count_outcome(everything, negatives, positives, steps.weight[k])
        if steps.decision[k] >= 0:
            count_outcome(state.bands[steps.decision[k]], negatives, positives, steps.weight[k])
