"""Holds each decision at its rate, with no labels: a quantile of recent predictions, corrected by what really fired.

A band's *excess* is how many more events have got it than its rate allows. With x the excess as a share of the slack,
which is 9% of the band's events in 50,000, the threshold is the one that passes this share of recent events:

    rate × exp(−0.9 x − 4 x³)

That is integral control (Åström and Murray, "Feedback Systems"), gentle while the excess is mere chance and hard at
the slack. The excess so stays within the slack, and over any 50,000 events the count is off by at most twice that.
The further the excess is from 0, the fewer recent events are used, as older ones are then likely to be out of date.

Workers serve with thresholds that are a moment old. That *lag*, in events, is measured from the receipts. Under a lag,
the recent events are scored again by each predictor before it is published, so that learning or a benching causes no
burst; and no correction is so strong that it would overshoot within the lag.
"""

import math
from collections.abc import Callable
from typing import Annotated, NamedTuple

import numpy as np

from reweigh.experts.learning.decisions.sample import RecentSample, SampleRows
from reweigh.experts.learning.decisions.settings import Decisions
from reweigh.experts.learning.decisions.thresholds import CLOSED, Threshold, decide, threshold_passing
from reweigh.experts.learning.steps import Events, Floats, Ints, Records
from reweigh.experts.learning.stored import ExpertMap, State, from_state, record_type, require, to_state

PROMISED_EVENTS = 50_000
_SLACK = 0.09
_PASSING = 50
"""The quantile is taken over enough events for this many to pass, while the excess is small."""
_PASSING_TO_START = 2
_FEWEST_EVENTS = 32
_MOVE_TO_UPDATE = 0.1
"""Thresholds are updated when an excess has moved by this share of its slack, and otherwise at intervals."""
_SHORT_LAG = 16
_LAG_MEMORY = 50_000

BAND = record_type(
    excess=float,  # at the last update
    fired=int,  # since then
    events=int,  # since then, of those that were served with a threshold for this band
    open_from=int,  # the first version that had such a threshold, or -1
    score=float,
    tie_share=float,
)
PACE = record_type(
    lag=float,  # its fading peak
    events=int,  # since the last update
    interval=int,  # events between that update and the next
)


class RateState(NamedTuple):
    bands: Annotated[Records, "bands", BAND]
    pace: Annotated[Records, "1", PACE]


class StoredRates(NamedTuple):
    control: RateState
    sample: SampleRows


class Aim(NamedTuple):
    share: float
    """Of recent events, that should get the decision."""
    events: int
    """How many recent events to go by."""


class RateController:
    def __init__(self, decisions: Decisions, experts: int, context_fields: int) -> None:
        self._decisions = decisions
        self._rates = np.array([band.rate or 0.0 for band in decisions.values()])
        self._slack = np.maximum(_SLACK * PROMISED_EVENTS * self._rates, 1.0)
        self._sample = RecentSample(experts, context_fields)
        self._state = RateState(np.zeros(len(decisions), BAND), np.zeros(1, PACE))
        self._state.bands["open_from"] = -1
        self._update(0)

    def observe(self, rows: SampleRows, served_version: Ints, decision: Ints) -> None:
        """Take in events that were served elsewhere, by the predictors of these versions."""
        self._take_in(rows, served_version, lambda part: decision[part])

    def decide(self, rows: SampleRows, draw: Floats) -> Ints:
        """Decide events in turn, with no lag, and take them in."""
        decision = np.empty(len(draw), np.int64)

        def by_thresholds(part: slice) -> Ints:
            decision[part] = decide(self._thresholds(), rows.score[part], draw[part])
            return decision[part]

        self._take_in(rows, rows.version, by_thresholds)
        return decision

    def publish(self, rescore: Callable[[Events], Floats]) -> dict[str, Threshold]:
        """The thresholds for a predictor, which `rescore` stands for."""
        thresholds = self._thresholds()
        if self._state.pace[0]["lag"] > _SHORT_LAG:
            aims = self._aims()
            thresholds = self._meet(aims, rescore(self._sample.latest(max(aim.events for aim in aims)).events()))
        return dict(zip(self._decisions, thresholds, strict=True))

    def dump(self) -> State:
        return to_state(StoredRates(self._state, self._sample.latest(len(self._sample))))

    def load(self, state: State, experts: ExpertMap, bands: ExpertMap) -> None:
        control, sample = from_state(StoredRates, state, experts=experts.former, bands=bands.former)
        require(0 <= control.pace[0]["events"] < control.pace[0]["interval"], "thresholds are past their update")
        self._sample.load(sample, experts)
        bands.carry(control.bands, self._state.bands)
        self._state.pace[:] = control.pace

    def _take_in(self, rows: SampleRows, served_version: Ints, decisions_of: Callable[[slice], Ints]) -> None:
        """Go from one update of the thresholds to the next, which comes at the same event however the rows are cut."""
        (bands, (pace,)), start = self._state, 0
        while start < len(rows.score):
            part = slice(start, start + pace["interval"] - pace["events"])
            counts = (served_version[part, None] >= bands["open_from"]) & (bands["open_from"] >= 0)
            events = bands["events"] + counts.cumsum(axis=0)
            fired = bands["fired"] + (counts & (decisions_of(part)[:, None] == np.arange(len(bands)))).cumsum(axis=0)
            moved = (abs(fired - self._rates * events) >= np.maximum(_MOVE_TO_UPDATE * self._slack, 0.5)).any(axis=1)
            taken = int(moved.argmax()) + 1 if moved.any() else len(moved)
            self._sample.add(rows.part(slice(start, start + taken)))
            bands["events"], bands["fired"] = events[taken - 1], fired[taken - 1]
            pace["events"] += taken
            start += taken
            if moved.any() or pace["events"] == pace["interval"]:
                self._measure_lag(served_version[start - 1])
                self._update(rows.version[start - 1] + 1)

    def _measure_lag(self, served_version: int) -> None:
        """The lag of the latest event is how many others were taken in after its predictor was published."""
        pace, versions = self._state.pace[0], self._sample.latest(len(self._sample)).version
        lag = len(versions) - 1 - int(versions.searchsorted(served_version))
        pace["lag"] = max(pace["lag"] * math.exp(-pace["events"] / _LAG_MEMORY), lag)

    def _update(self, version: int) -> None:
        bands, (pace,) = self._state
        bands["excess"], bands["fired"], bands["events"] = self._excess(), 0, 0
        enough = self._rates * len(self._sample) >= np.minimum(_PASSING_TO_START, self._rates * self._sample.capacity)
        bands["open_from"][(bands["open_from"] < 0) & (self._rates > 0) & enough] = version
        aims = self._aims()
        thresholds = self._meet(aims, self._sample.latest(max(aim.events for aim in aims)).score)
        bands["score"], bands["tie_share"] = zip(*thresholds, strict=True)
        fewest = min((aim.events for aim in aims if aim.events), default=len(self._sample))
        pace["events"], pace["interval"] = 0, max(fewest // 8, 8, int(pace["lag"]) // 8)

    def _excess(self) -> Floats:
        """It is capped, so that a burst that could not be stopped is not paid for by a long dearth."""
        bands, (pace,) = self._state
        cap = np.maximum(1.2 * self._slack, self._rates * pace["lag"] / 2)
        return np.clip(bands["excess"] + bands["fired"] - self._rates * bands["events"], -cap, cap)

    def _aims(self) -> list[Aim]:
        lag, aims = float(self._state.pace[0]["lag"]), []
        is_open = (self._state.bands["open_from"] >= 0) & (self._rates > 0)
        for rate, slack, excess, opened in zip(self._rates, self._slack, self._excess(), is_open, strict=True):
            if not opened:
                aims.append(Aim(0.0, 0))
                continue
            x = min(max(excess / slack, -1.2), 1.2)
            push = 0.9 * x + 4 * x**3
            most_change = abs(excess) / (2 * lag) if lag >= 1 else math.inf
            share = min(max(rate * math.exp(-push) * (x < 1), rate - most_change), rate + most_change, 1.0)
            events = max(_PASSING / rate * math.exp(-abs(push)), 2 * lag, 2 / max(share, 1e-9), _FEWEST_EVENTS)
            aims.append(Aim(share, int(min(events, len(self._sample)))))
        return aims

    def _meet(self, aims: list[Aim], scores: Floats) -> list[Threshold]:
        """Set each threshold in turn, to pass its share of events beyond those that earlier ones take."""
        thresholds: list[Threshold] = []
        for band, aim in zip(self._decisions.values(), aims, strict=True):
            if band.above is not None:
                thresholds.append(Threshold(band.above))
            elif aim.share == 0:
                thresholds.append(CLOSED)
            else:
                recent = scores[len(scores) - aim.events :]
                taken = max((earlier.count_passing(recent) for earlier in thresholds), default=0.0)
                thresholds.append(threshold_passing(taken + aim.share * aim.events, recent))
        return thresholds

    def _thresholds(self) -> list[Threshold]:
        """As of the last update. A fixed one is always the config's."""
        stored = self._state.bands[["score", "tie_share"]].tolist()
        return [
            Threshold(*pair) if band.above is None else Threshold(band.above)
            for band, pair in zip(self._decisions.values(), stored, strict=True)
        ]
