"""A weighted sample of events with what is known of their labels, for where silence means negative.

It is a priority sample (Duffield, Lund and Thorup, 2007). An event's priority is importance · 2^clock / u, where u is
uniform and drawn from a hash of the event, and those above a threshold are kept. Each then stands for
max(1, threshold / (importance · 2^clock)) events. The clock is the one at serving, so an event weighs half as much for
each unit that has passed since (Cormode and others, 2009). Positives have a threshold of their own, as they are rare.
The other events are important in proportion to their prediction, as a low one that stays silent teaches little.
"""

from typing import Annotated, NamedTuple

import numpy as np

from reweigh.experts.learning.compiled import kernel, routine
from reweigh.experts.learning.rules.rule import IGNORED, Run
from reweigh.experts.learning.rules.stack.features import Frame
from reweigh.experts.learning.rules.stack.model import BLEND, CLOCK, PREDICTION, FeatureBlocks, Floats32, Model
from reweigh.experts.learning.rules.stack.predict import frame_event, note_served, predict
from reweigh.experts.learning.steps import Floats, Hashes, Records, Step
from reweigh.experts.learning.stored import record_type

_MOST_EVENTS, _MOST_NUMBERS = 8192, 400_000
_UNDOING = 2048.0
"""A positive that is undone brings the next fit as much nearer as this many endings, so that its harm is brief."""

EVENT = record_type(
    served_at=float,
    delay=float,  # a positive's; NaN for the others
    weight=float,
    clock=float,
    importance=float,  # its logarithm to base 2, plus the clock
    priority=float,  # its logarithm to base 2
    missed=float,  # the share of positives like it that were due while no labels were being heard
)

PROGRESS = record_type(
    size=int,
    now=float,  # the time of the latest label
    ripe=float,  # events served by then have seen their ttl end
    reports=float,  # positives given or undone
    endings=float,  # the other news of events: negatives, withdrawals and ends of the ttl
    new_reports=float,  # the same two since the last fit
    new_endings=float,
    fitted_at=float,
    dark=bool,  # labels have stalled or been ignored since then
    reach=float,  # the log-odds of ρ, in reports.py
)


class Sample(NamedTuple):
    progress: Annotated[Records, "1", PROGRESS]
    thresholds: Annotated[Floats, "2"]
    """For the other events, and for positives."""
    keys: Annotated[Hashes, "capacity"]
    events: Annotated[Records, "capacity", EVENT]
    features: Annotated[Floats32, "capacity fitted", np.float32]
    prior_mean: Annotated[Floats, "fitted"]


def empty_sample(columns: FeatureBlocks, at_least: int = 0) -> Sample:
    capacity = max(min(_MOST_EVENTS, _MOST_NUMBERS // columns.memories), at_least)
    progress = np.zeros(1, PROGRESS)
    progress["now"] = progress["ripe"] = progress["fitted_at"] = -np.inf
    keys, events = np.zeros(capacity, np.uint64), np.zeros(capacity, EVENT)
    features = np.zeros((capacity, columns.memories), np.float32)
    return Sample(progress, np.full(2, -np.inf), keys, events, features, np.zeros(columns.memories))


def thin(sample: Sample) -> None:
    """Make room in a full sample, by raising the threshold of the larger class past a quarter of its events."""
    positive = ~np.isnan(sample.events["delay"])
    larger = 2 * positive.sum() > len(positive)
    threshold = np.quantile(sample.events["priority"][positive == larger], 0.25, method="lower")
    sample.thresholds[int(larger)] = threshold
    kept = np.flatnonzero((positive != larger) | (sample.events["priority"] > threshold))
    for array in (sample.keys, sample.events, sample.features):
        array[: len(kept)] = array[kept]
    sample.progress["size"] = len(kept)


@routine
def _mix(key: np.uint64, value: float) -> np.uint64:
    """Add a number to a hash, by the finaliser of SplitMix64 (Steele, Lea and Flood, 2014)."""
    key ^= np.float64(value).view(np.uint64)
    key = (key ^ (key >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    key = (key ^ (key >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return key ^ (key >> np.uint64(31))


@routine
def _remove(sample: Sample, key: np.uint64) -> None:
    last = sample.progress[0]["size"] - 1
    for index in range(last, -1, -1):
        if sample.keys[index] == key:
            sample.keys[index], sample.events[index] = sample.keys[last], sample.events[last]
            for j in range(sample.features.shape[1]):
                sample.features[index, j] = sample.features[last, j]
            sample.progress[0]["size"] = last
            return


@routine
def _offer(sample: Sample, key: np.uint64, run: Run, k: int, record: Floats, usual: float) -> bool:
    """Add the event of step k, but for its features, if its priority is high enough."""
    progress, labelled = sample.progress[0], run.step[k] == Step.LABELLED
    positive, weight = labelled and run.label[k, 0] > 0, run.weight[k] if labelled else 1.0
    suspicion = 1.0 if positive else 1 + record[PREDICTION, 0] / max(usual, record[PREDICTION, 0] / 1000, 1e-12)
    importance = np.log2(weight * suspicion) + record[CLOCK, 0]
    priority = importance - np.log2((np.float64(key >> np.uint64(11)) + 1) / 2.0**53)
    if not priority > sample.thresholds[int(positive)]:
        return False
    sample.keys[progress["size"]], event = key, sample.events[progress["size"]]
    event["served_at"], event["delay"] = run.served_at[k], run.age[k] if positive else np.nan
    event["weight"], event["clock"], event["missed"] = weight, record[CLOCK, 0], 0.0
    event["importance"], event["priority"] = importance, priority
    progress["size"] += 1
    return True


@routine
def fit_is_due(progress: Records) -> bool:
    """Fits come ever less often, so that their cost for each event stays small."""
    news = progress[0]
    enough_endings = min(max(news["endings"] / 4, news["size"] / 16), 32_768)
    return bool(news["new_reports"] > min(news["reports"] / 16, 2048) or news["new_endings"] > enough_endings)


@kernel
def run_sample(
    run: Run,
    alarm: Floats,
    start: int,
    recorded: Floats,
    weights: Floats,
    model: Model,
    sample: Sample,
    columns: FeatureBlocks,
    frame: Frame,
) -> tuple[int, bool]:
    """Take steps from `start` until the sample is full or a fit is due. Return the next step, and whether one is."""
    progress = sample.progress[0]
    for k in range(start, len(run.slot)):
        step, record = run.step[k], recorded[:, run.origin[k]]
        if run.serve[k]:
            predict(run.answers[k], alarm[k], 0, model, columns, frame, record, weights[k])
            record[CLOCK, 0] = model.summary[0]["clock"]
        progress["dark"] |= run.stalled[k]
        if step == IGNORED or np.isnan(record[PREDICTION, 0] + record[CLOCK, 0]):
            continue

        ended, positive = step == Step.SILENT or step == Step.SETTLED, run.label[k, 0] > 0
        labelling = step == Step.LABELLED or step == Step.UNDONE
        # A negative label is no more than the silence that was expected, unless it has a weight of its own.
        if not ended and not (labelling and not positive and abs(run.weight[k]) == 1):
            key = _mix(_mix(_mix(np.uint64(1), run.served_at[k]), record[PREDICTION, 0]), record[BLEND, 0])
            if step == Step.SERVED:
                if not run.stalled[k]:
                    note_served(model, record[PREDICTION, 0], alarm[k])
            elif step != Step.REINSTATED:
                _remove(sample, _mix(key, 1.0) if step == Step.UNDONE and positive else key)
            key = _mix(key, 1.0) if step == Step.LABELLED and positive else key
            if step != Step.WITHDRAWN and _offer(sample, key, run, k, record, model.summary[0]["mean_prediction"]):
                frame_event(run.answers[k], record, model, 0, columns, frame)
                for j in range(columns.memories):
                    sample.features[progress["size"] - 1, j] = frame.features[0, j]

        heard = step != Step.SERVED and not run.stalled[k]
        if heard:
            if ended:
                progress["ripe"] = max(progress["ripe"], run.served_at[k])
            progress["now"] = max(progress["now"], run.at[k] if step == Step.LABELLED else progress["ripe"])
            report = labelling and positive
            progress["reports"] += report
            progress["new_reports"] += report
            progress["endings"] += not report
            progress["new_endings"] += _UNDOING if step == Step.UNDONE and positive else not report
        due = heard and fit_is_due(sample.progress)
        if due or progress["size"] == len(sample.keys):
            return k + 1, due
    return len(run.slot), False
