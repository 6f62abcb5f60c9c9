import numpy as np
import pytest
from sklearn.metrics import average_precision_score

from benchmarks.trials import noisy, odds
from reweigh.experts.learning.settings import LearnerSettings
from reweigh.experts.learning.steps import Step
from tests.experts.invariants import steps_for, take

MEAN = LearnerSettings(rule="mean")


def diagnosed(trial):
    learner = trial.learner(MEAN)
    trial.replay(learner)
    return learner.diagnostics()


@pytest.mark.parametrize("silence", ["unknown", "negative"])
def test_detection_is_scikit_learns_and_the_best_expert_is_the_best_detector(silence):
    trial = odds([0.2, 2], 20_000, centre=-4).but(label_weight=np.random.default_rng(0).uniform(1, 9, 20_000))
    trial = trial.with_answers(np.s_[:, 0], trial.answers[:, 0] ** 0.1)
    positive = trial.truth[:, 0] == 1
    if silence == "negative":  # No event's ttl ends.
        trial = trial.but(silence=silence, ttl=1e6, delay=np.where(positive, 10.0, np.inf))
    learner, plan = trial.learner(MEAN), trial.plan()
    early = plan.steps.step <= Step.LABELLED
    served = learner.replay(trial.events(), take(plan.steps, early), plan.rows[early])
    found = learner.diagnostics()
    for figures, score in [(found.detection, served.prediction), (found.experts["e0"].detection, trial.answers[:, 0])]:
        alerted = score[:, 0] > np.quantile(score, 1 - found.alert_rate)
        caught = np.average(alerted[positive], weights=trial.label_weight[positive])
        assert figures.average_precision == pytest.approx(average_precision_score(positive, score), abs=0.005)
        assert (figures.recall, figures.weight_caught) == pytest.approx((alerted[positive].mean(), caught), abs=0.005)
    assert found.best_expert == "e0"
    assert silence == "negative" or found.experts["e0"].loss > found.experts["e1"].loss


def test_a_correction_leaves_no_trace_in_detection():
    trial, rows = odds([1, 1], 500), np.arange(100)
    learner = trial.learner(MEAN)
    receipts, before = take(trial.replay(learner).receipts, rows), learner.diagnostics().detection
    for old, new, same in [(trial.truth[rows], 1.0, False), (1.0, trial.truth[rows], True)]:
        learner.learn(steps_for(trial, Step.UNDONE, rows, old), receipts)
        learner.learn(steps_for(trial, Step.LABELLED, rows, new), receipts)
        assert (learner.diagnostics().detection == before) == same


def test_an_expert_is_silent_by_its_own_standard():
    trial, random = noisy([1, 1, 1, 1], 8000), np.random.default_rng(0)
    trial = trial.with_answers(np.s_[-100:, 0], np.nan).with_answers(np.s_[:, 2], np.nan)
    seldom = trial.with_answers((random.random(8000) > 0.02) | (trial.time >= 7900), np.nan).answers[:, 1]
    found = diagnosed(trial.with_answers(np.s_[:, 1], seldom))
    assert [expert.silent for expert in found.experts.values()] == [True, False, False, False]
    assert (found.experts["e0"].unanswered, found.all_null) == (100, False)
    assert diagnosed(trial.with_answers(np.s_[:, 1], seldom).with_answers(np.s_[5000:, 1], np.nan)).experts["e1"].silent


def test_one_outage_does_not_hide_the_next_and_an_answer_ends_it():
    trial = noisy([1, 1], 6000).with_answers(np.s_[1000:5000, 0], np.nan)
    assert not diagnosed(trial).experts["e0"].silent
    assert diagnosed(trial.with_answers(np.s_[-300:, 0], np.nan)).experts["e0"].silent


@pytest.mark.parametrize("start", [0, 400])
def test_predictions_that_are_all_null_are_told(start):
    found = diagnosed(noisy([1, 1], 500).with_answers(np.s_[start:], np.nan))
    assert (found.all_null, found.null_predictions) == (True, 500 - start)
