"""One absurd label, value or time must leave no lasting mark. The streams are simulated."""

import numpy as np
import pytest

from benchmarks.trials import noisy, odds
from reweigh.experts.learning.controls import Freeze, Thaw
from reweigh.experts.learning.segments import MAX_SEGMENTS, Segments, SlotIndex
from reweigh.experts.learning.settings import LearnerSettings
from reweigh.experts.learning.steps import Step, Steps
from tests.experts.invariants import steps_for, take, weights_of
from tests.experts.learning.test_silence import GOOD, chargebacks, stalls

BLEND = LearnerSettings(rule="blend")
WRONG_BY = {"74 years ahead": 2.3e9, "50 minutes ahead": 3000.0, "56 years behind": -1.8e9, "not a number": np.nan}


@pytest.mark.parametrize("rule", ["auto", "blend", "hedge", "earcp"])
@pytest.mark.parametrize(("frozen", "later"), [(10, 0), (0, 10), (10, 9000), (9000, 10)])
def test_correcting_an_absurd_label_is_harmless_whatever_came_between(rule, frozen, later):
    trial = noisy([0.2, 2, 3], 1501 + frozen + later, delay=0.0)
    receipts, learner = trial.replay(rule=rule).receipts, trial.learner(LearnerSettings(rule=rule))

    def teach(rows, step=Step.LABELLED, label=None):
        learner.learn(steps_for(trial, step, rows, label), take(receipts, rows))

    def loss():
        return ((learner.weights().serve(trial.events()).prediction - trial.truth) ** 2).mean()

    teach(np.arange(1000))
    before = loss()
    teach([1000], label=1e6)
    learner.control(Freeze())
    teach(1001 + np.arange(frozen))
    learner.control(Thaw())
    teach(1001 + frozen + np.arange(later))
    teach([1000], Step.UNDONE, 1e6)
    teach([1000])
    teach(1001 + frozen + later + np.arange(500))
    assert loss() < 1.3 * before


def test_a_label_of_the_same_second_as_a_freeze_is_undone_only_if_it_was_learned():
    trial, rows = noisy([0.3, 2, 3], 500), np.arange(50)
    learner = trial.learner(BLEND)
    receipts = take(trial.replay(learner).receipts, rows)
    before = weights_of(learner)
    learner.control(Freeze())
    learner.learn(steps_for(trial, Step.LABELLED, rows, 0.0, at=509.0), receipts)
    learner.control(Thaw())
    learner.learn(steps_for(trial, Step.UNDONE, rows, 0.0, at=509.0), receipts)
    np.testing.assert_array_equal(weights_of(learner), before)


@pytest.mark.parametrize("silence", ["unknown", "negative"])
def test_segments_in_use_win_their_slots_from_one_off_values(silence):
    random, count = np.random.default_rng(0), MAX_SEGMENTS + 20_000
    real = random.integers(0, 2, count)
    one_off = (np.arange(count) < MAX_SEGMENTS) | (random.random(count) < 0.5)
    trial = odds(np.where(real[:, None] == np.arange(2), 0.1, 4), count, centre=-1)
    trial = trial.but(segment=np.where(one_off, 10 + np.arange(count), 1 + real), silence=silence, ttl=1000.0)
    if silence == "negative":
        trial = trial.but(delay=np.where(trial.truth[:, 0] > 0, 10.0, np.inf))
    of_the_best = trial.replay(rule="blend").weights[np.arange(count), real]
    assert of_the_best[-5000:][~one_off[-5000:]].mean() > 0.8


def test_slots_stay_sound_as_segments_come_and_go():
    segments, random = Segments(64), np.random.default_rng(0)
    for era in range(30):
        hashes = random.integers(1, 2**53, 40).astype(np.uint64)
        stream, time = hashes[random.integers(0, 40, 4000)], np.full(4000, float(era))
        slots, _ = segments.assign(stream, Steps(np.zeros(4000, np.uint8), time, time, np.zeros((4000, 1)), time))
        assert slots[-200:].all()
        np.testing.assert_array_equal(SlotIndex(segments.hashes).find(stream[-200:]), slots[-200:])


def stamped_wrong(trial, event, by):
    """The steps in their true order, with one event's time wrong."""
    plan = trial.plan()
    steps = take(plan.steps, np.arange(len(plan.rows)))
    steps.at[:] += 1.8e9
    steps.served_at[:] += 1.8e9
    steps.served_at[plan.rows == event] += by
    steps.at[(plan.rows == event) & (steps.step != Step.LABELLED)] += by
    return steps, plan.rows


@pytest.mark.parametrize("event", [0, 1, 5010])
@pytest.mark.parametrize("wrong", WRONG_BY)
def test_one_wrong_time_moves_no_weight_and_hides_no_stall(event, wrong):
    trial = chargebacks()
    trial = trial.but(delay=np.where(trial.time + trial.delay > 18_000, np.inf, trial.delay))
    usual, _ = stalls(trial, trial.learner(BLEND))
    learner = trial.learner(BLEND)
    served = learner.replay(trial.events(), *stamped_wrong(trial, event, WRONG_BY[wrong]))
    assert abs(served.weights - usual.weights)[8000:].mean() < 0.01
    assert learner.diagnostics().labels_stalled


@pytest.mark.parametrize("wrong", WRONG_BY)
def test_learning_goes_on_after_one_wrong_time_and_a_rollback(wrong):
    trial = chargebacks(3000, ttl=500.0)
    steps, rows = stamped_wrong(trial, 100, WRONG_BY[wrong])
    receipts, learner = take(trial.replay(rule="blend").receipts, rows), trial.learner(BLEND)
    nothing = learner.dump()
    cut = np.flatnonzero(rows == 100)[0] + 1
    learner.learn(take(steps, np.s_[:cut]), take(receipts, np.s_[:cut]))
    learner.roll_back(nothing)
    learner.learn(take(steps, np.s_[cut:]), take(receipts, np.s_[cut:]))
    assert weights_of(learner)[GOOD] > 0.6
