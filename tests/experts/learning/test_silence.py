"""Simulated streams where only positives are reported. An event comes each second; labels take about 1,500."""

import numpy as np
import pytest

from benchmarks.trials import odds
from reweigh.experts.learning.controls import Thaw
from reweigh.experts.learning.settings import LearnerSettings
from reweigh.experts.learning.steps import Step
from tests.experts.invariants import steps_for, take, weights_of

GOOD, ALARMIST, TIMID = range(3)


def chargebacks(events=20_000, ttl=6000.0):
    trial = odds([0.3, 1, 1], events, centre=-4)
    trial = trial.with_answers(np.s_[:, ALARMIST], 0.6 + 0.4 * trial.answers[:, ALARMIST])
    trial = trial.with_answers(np.s_[:, TIMID], 0.01 * trial.answers[:, TIMID])
    delay = np.minimum(np.random.default_rng(3).lognormal(np.log(1500), 0.9, events), ttl - 1)
    return trial.but(delay=np.where(trial.truth[:, 0] > 0, delay, np.inf), silence="negative", ttl=ttl)


@pytest.fixture(params=["auto", "blend"])
def rule(request):
    return request.param


def stalls(trial, learner):
    """Replay, and return the times at which the feed was seen to be stalled."""
    plan, times = trial.plan(), []

    def look(done):
        if learner.diagnostics().labels_stalled:
            times.append(plan.steps.at[done - 1])

    return learner.replay(trial.events(), plan.steps, plan.rows, look), np.array(times)


@pytest.mark.parametrize("rule", ["auto", "blend", "earcp", "hedge", "mlpol"])
def test_the_first_ttl_does_not_reward_the_alarmist(rule):
    weights = chargebacks().replay(rule=rule).weights[:, ALARMIST]
    assert weights[:6000].max() < 1 / 3 + 1e-9
    assert weights[8000:].mean() < 0.15


def test_the_published_rule_does_reward_it():
    assert chargebacks().replay(rule="whitepaper").weights[3000:6000, ALARMIST].mean() > 0.5


def test_it_learns_long_before_the_ttl_and_nears_the_best_expert(rule):
    trial = chargebacks()
    assert trial.replay(rule=rule).weights[2000:6000, ALARMIST].mean() < 0.03
    assert trial.errors(rule=rule)[6000:].mean() < 1.03 * trial.errors(rule="mlpol")[6000:].mean()
    assert trial.replay(rule=rule).weights[12_000:, GOOD].mean() > 0.8


@pytest.mark.parametrize(("share", "delay"), [(0.5, 10.0), (1.0, 10.0), (1.0, 5000.0)])
def test_explicit_negatives_do_no_harm(rule, share, delay):
    trial = chargebacks()
    told = np.isinf(trial.delay) & (np.random.default_rng(4).random(20_000) < share)
    assert (
        trial.but(delay=np.where(told, delay, trial.delay)).errors(rule=rule).mean()
        < 1.02 * trial.errors(rule=rule).mean()
    )


@pytest.mark.parametrize("negatives", [True, False])
def test_a_burst_of_events_and_then_their_labels_is_learned_whatever_the_ttl(rule, negatives):
    trial = chargebacks(3000)
    delay = np.where(negatives | (trial.truth[:, 0] > 0), 3.0, np.inf)
    trial = trial.but(time=1.8e9 + np.round(trial.time / 10_000, 3), delay=delay, ttl=90 * 86400.0)
    learner, plan = trial.learner(LearnerSettings(rule=rule)), trial.plan()
    early = plan.steps.step <= Step.LABELLED
    learner.replay(trial.events(), take(plan.steps, early), plan.rows[early])
    assert weights_of(learner)[GOOD] > 0.75


@pytest.mark.parametrize("rule", ["blend", "mlpol"])
def test_silence_teaches_nothing_before_any_label_has_matched(rule):
    np.testing.assert_allclose(chargebacks(2000, ttl=500.0).but(delay=np.inf).replay(rule=rule).weights, 1 / 3)


def test_events_that_expired_before_the_first_label_do_not_count_as_negatives():
    trial = chargebacks(ttl=1000.0)
    trial.delay[:15_000] = np.inf
    assert trial.replay(rule="blend").weights[-1000:, GOOD].mean() > 0.7


@pytest.mark.parametrize("rule", ["blend", "mlpol"])
def test_the_weights_hold_while_labels_are_failing(rule):
    trial = chargebacks(ttl=1000.0)
    learner, plan = trial.learner(LearnerSettings(rule=rule)), trial.plan()
    receipts = take(trial.replay(rule=rule).receipts, plan.rows)
    early = plan.steps.at < 10_000
    learner.learn(take(plan.steps, early), take(receipts, early))
    held = weights_of(learner)
    unlabelled = ~early & (plan.steps.at < 10_200) & (plan.steps.step != Step.LABELLED)
    learner.learn(take(plan.steps, unlabelled), take(receipts, unlabelled), labels_failing=True)
    np.testing.assert_array_equal(weights_of(learner), held)
    assert learner.diagnostics().labels_stalled
    learner.learn(take(plan.steps, unlabelled), take(receipts, unlabelled))
    assert (weights_of(learner) != held).any()
    assert not learner.diagnostics().labels_stalled


def test_segments_are_learned_before_the_ttl(rule):
    segment = np.random.default_rng(0).integers(0, 2, 10_000)
    trial = odds(np.where(segment[:, None] == np.arange(2), 0.2, 3), 10_000)
    trial = trial.but(
        segment=segment + 1, delay=np.where(trial.truth[:, 0] > 0, 500, np.inf), silence="negative", ttl=1e6
    )
    assert trial.replay(rule=rule).weights[np.arange(10_000), segment][-2000:].mean() > 0.8


def test_blocked_events_teach_nothing(rule):
    trial = chargebacks().with_answers(np.s_[::5, GOOD], 0.99)
    trial.delay[::5] = np.inf
    learner, plan = trial.learner(LearnerSettings(rule=rule)), trial.plan()
    twice = np.repeat(np.arange(len(plan.rows)), np.where(plan.rows % 5, 1, 2 * (plan.steps.step == Step.SERVED)))
    steps = take(plan.steps, twice)
    steps.step[1:][np.diff(twice) == 0] = Step.WITHDRAWN
    assert learner.replay(trial.events(), steps, plan.rows[twice]).weights[-1, GOOD] > 0.75
    assert trial.replay(rule="blend").weights[-1, GOOD] < 0.3


def test_an_undone_positive_leaves_no_trace_in_the_weights(rule):
    trial = chargebacks()
    rows = 19_000 + np.flatnonzero(trial.truth[19_000:19_400, 0] == 0)  # An event cannot have two labels at once.
    learner = trial.learner(LearnerSettings(rule=rule))
    receipts = take(trial.replay(learner).receipts, rows)
    before = weights_of(learner)
    learner.learn(steps_for(trial, Step.LABELLED, rows, 1.0, at=26_000.0), receipts)
    assert weights_of(learner)[ALARMIST] > 0.05
    learner.learn(steps_for(trial, Step.UNDONE, rows, 1.0, at=26_000.0), receipts)
    np.testing.assert_allclose(weights_of(learner), before, atol=0.03)


@pytest.mark.parametrize("rule", ["auto", "blend", "mlpol"])
@pytest.mark.parametrize("delivered", [np.inf, 18_000.0], ids=["lost", "late"])
def test_while_the_feed_is_dead_the_weights_hold_and_an_alert_fires(rule, delivered):
    trial = chargebacks(30_000, ttl=9000.0)
    arrival = trial.time + trial.delay
    trial = trial.but(delay=np.where((arrival > 14_000) & (arrival < 18_000), delivered, arrival) - trial.time)
    served, times = stalls(trial, trial.learner(LearnerSettings(rule=rule)))
    assert 14_000 < times[0] < 15_000
    assert 17_500 < times[times < 30_000][-1] < 18_500
    assert np.ptp(served.weights[15_000:18_000], axis=0).max() < 1e-12
    if rule != "mlpol":
        assert served.weights[18_000:, GOOD].mean() > 0.8


def test_labels_that_come_in_a_regular_file_stop_raising_the_alert(rule):
    trial = chargebacks(30_000)
    trial = trial.but(delay=np.ceil((trial.time + trial.delay) / 2000) * 2000 - trial.time, ttl=9000.0)
    served, times = stalls(trial, trial.learner(LearnerSettings(rule=rule)))
    assert not (times > 9000).any()
    assert served.weights[12_000:, GOOD].mean() > 0.8


def test_a_thaw_accepts_a_lower_rate_of_labels(rule):
    trial = chargebacks()
    learner = trial.learner(LearnerSettings(rule=rule))
    trial.but(delay=np.where(trial.time + trial.delay > 10_000, np.inf, trial.delay)).replay(learner)
    assert learner.diagnostics().labels_stalled
    learner.control(Thaw())
    assert not learner.diagnostics().labels_stalled


def test_partitions_that_run_far_apart_teach_the_same(rule):
    trial = chargebacks()
    learner, plan = trial.learner(LearnerSettings(rule=rule)), trial.plan()
    order = np.argsort(np.arange(len(plan.rows)) + 1500 * (plan.rows % 4), kind="stable")
    assert learner.replay(trial.events(), take(plan.steps, order), plan.rows[order]).weights[-5000:, GOOD].mean() > 0.8
