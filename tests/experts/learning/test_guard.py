import numpy as np
import pytest

from benchmarks.trials import noisy, odds
from reweigh.experts.learning.controls import Release
from reweigh.experts.learning.predictor import Predictor
from reweigh.experts.learning.settings import LearnerSettings
from tests.experts.invariants import take

RANDOM = np.random.default_rng(0).random((2000, 1))
AFTER = np.s_[2000:, 0]


def healthy(experts=5):
    return noisy([0.5, 1, 1, 1.5, 2][:experts], 4000, delay=1500)


@pytest.mark.parametrize("experts", [3, 4, 5])
@pytest.mark.parametrize(
    ("fault", "within"),
    [
        (lambda answers: 40 * RANDOM, 30),
        (lambda answers: answers[::-1], 60),
        (lambda answers: answers * 10, 4),
        (lambda answers: 0.0, 10),
        (lambda answers: 20.0, 40),
    ],
    ids=["noise", "shuffled", "times ten", "zero", "stuck at the mean"],
)
def test_a_broken_expert_is_benched_before_any_label_shows_it(experts, fault, within):
    trial = healthy(experts)
    served = trial.with_answers(AFTER, fault(trial.answers[AFTER])).replay()
    assert served.benched[2000 + within :, 0].all()
    assert not served.benched[:2000].any()
    assert not served.benched[:, 1:].any()
    assert (served.weights[served.benched] == 0).all()


def test_noise_no_larger_than_the_usual_disagreement_is_caught():
    trial = noisy([4, 2, 2, 2, 2], 4000, delay=3000)
    assert trial.with_answers(AFTER, trial.answers[AFTER][::-1]).replay().benched[2800:, 0].all()


def test_an_expert_that_often_stood_alone_is_caught_when_it_always_does():
    trial = odds([0.3] * 4, 4000, delay=3000, centre=-5).with_answers(np.s_[::10, 0], 0.7)
    served = trial.with_answers(AFTER, trial.answers[AFTER] / 2 + 0.4).replay(patience="0")
    assert served.benched[2300:, 0].all()


@pytest.mark.parametrize("trial", [healthy(), odds([0.3, 1, 2, 2], 20_000), odds([0.3, 1, 2], 20_000, centre=-7)])
def test_healthy_experts_are_left_alone(trial):
    assert not trial.replay().benched.any()


@pytest.mark.parametrize("experts", [3, 4, 5])
def test_a_change_in_the_world_benches_nobody(experts):
    trial = healthy(experts)
    scale = np.where(trial.time >= 2000, 30, 1)[:, None]
    assert not trial.but(answers=trial.answers * scale[:, None], truth=trial.truth * scale).replay().benched.any()


def test_a_mended_expert_comes_back_with_its_old_weight():
    served = healthy().with_answers(np.s_[2000:2300, 0], 0.0).replay()
    assert served.benched[2299, 0]
    assert not served.benched[2500:].any()
    assert served.weights[2500:].mean(axis=0).argmax() == 0


def test_labels_let_back_an_expert_that_was_right():
    trial = healthy().but(delay=200.0)
    shift = 30.0 * (trial.time >= 2000)[:, None]
    served = trial.but(truth=trial.truth + shift).with_answers(np.s_[:, 0], trial.answers[:, 0] + shift).replay()
    assert served.benched[2100, 0]
    assert not served.benched[2350:, 0].any()


def test_negatives_alone_do_not_let_back_an_expert_stuck_at_zero():
    trial = odds([0.3, 1, 1, 1], 4000, centre=-9).with_answers(AFTER, 0.0)
    assert trial.replay().benched[2100:, 0].all()


@pytest.mark.parametrize("alarm", [0.99, 0.8 + 0.2 * RANDOM[:900]])
def test_a_short_attack_that_one_expert_sees_is_predicted_as_with_no_guard(alarm):
    trial = odds([0.3, 1, 1, 1], 8000, delay=1000, centre=-5).with_answers(np.s_[2000:2900, 0], alarm)
    np.testing.assert_array_equal(trial.predictions(rule="blend"), trial.predictions(rule="blend", guard=False))
    assert not trial.replay().benched.any()
    assert trial.predictions()[2000:2900].mean() > 0.95 * trial.predictions(guard=False)[2000:2900].mean()


def test_an_expert_that_broke_during_the_patience_gets_a_sound_stand_in():
    trial = odds([0.3, 1, 1, 1], 8000, delay=3000, centre=-5)
    after = np.s_[5000:, 0]
    inverted = trial.with_answers(after, 1 - trial.answers[after]).errors(patience="15m")
    assert inverted[6000:].mean() < 1.05 * trial.with_answers(after, np.nan).errors()[6000:].mean()


def test_an_alarmed_expert_raises_an_alert_at_once_and_is_benched_after_the_patience():
    trial = odds([0.3, 1, 1, 1], 4000, delay=3000, centre=-5).with_answers(AFTER, RANDOM)
    learner, plan = trial.learner(LearnerSettings(patience="10m")), trial.plan()
    served = learner.replay(trial.events(), take(plan.steps, np.s_[:2020]), plan.rows[:2020])
    expert = learner.diagnostics().experts["e0"]
    assert (expert.alert, expert.benched) == ("is far from the other experts, and is more alarmed", None)
    served = trial.replay(patience="10m")
    assert 2600 < served.benched[:, 0].argmax() < 2620


def test_the_verdict_survives_a_restart_reaches_workers_and_yields_to_an_operator():
    trial = healthy().with_answers(AFTER, 0.0)
    before, after = trial.learner(), trial.learner()
    served, plan = trial.replay(before), trial.plan()
    after.learn(take(plan.steps, np.s_[:2503]), take(served.receipts, plan.rows[:2503]))
    after.load(after.dump())
    after.learn(take(plan.steps, np.s_[2503:]), take(served.receipts, plan.rows[2503:]))
    assert after.dump() == before.dump()
    expert = after.diagnostics().experts["e0"]
    assert (expert.benched, expert.benchings, expert.weight) == ("is far from the other experts", 1, 0)
    assert Predictor.load(after.weights().dump(), trial.task, trial.names).serve(trial.events()).benched[:, 0].all()
    after.control(Release("e0"))
    assert not trial.with_answers(np.s_[:, 0], 0.0).replay(after).benched.any()


@pytest.mark.parametrize(
    ("settings", "guarded"), [({"rule": "mlpol"}, False), ({"rule": "mlpol", "guard": True}, True)]
)
def test_other_rules_are_guarded_only_on_request(settings, guarded):
    assert healthy().with_answers(AFTER, 0.0).replay(**settings).benched.any() == guarded
