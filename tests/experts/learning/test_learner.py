import numpy as np
import pytest
from pydantic import ValidationError

from benchmarks.trials import noisy, odds
from reweigh.experts.errors import StateError, UsageError
from reweigh.experts.learning.controls import Bench, Freeze, Pin, Thaw
from reweigh.experts.learning.learner import Learner
from reweigh.experts.learning.predictor import Predictor
from reweigh.experts.learning.receipts import read_receipt
from reweigh.experts.learning.settings import MAX_EXPERTS, LearnerSettings
from reweigh.experts.learning.steps import Receipts, Step
from reweigh.experts.task import Task
from tests.experts.invariants import steps_for, take, weights_of


@pytest.fixture
def trial():
    return noisy([0.3, 2, 3], 500)


def test_losses_are_those_of_the_served_predictions(trial):
    trial = trial.with_answers(np.s_[::3, 0], np.nan)
    learner = trial.learner()
    errors = (trial.replay(learner).prediction - trial.truth) ** 2
    found = learner.diagnostics()
    assert (found.served, found.learned, found.experts["e0"].scored) == (500, 500, 333)
    assert found.loss == pytest.approx(errors.mean())
    assert found.experts["e0"].loss == pytest.approx(np.nanmean((trial.answers[:, 0] - trial.truth) ** 2))
    baselines = {"mean": trial.errors(rule="mean").mean(), "best": trial.expert_losses().min()}
    assert found.baselines == pytest.approx(baselines)
    assert found.experts["e0"].coherence > found.experts["e2"].coherence


def test_undoing_a_huge_label_leaves_the_loss_as_it_was(trial):
    learner = trial.learner()
    receipts = take(trial.replay(learner).receipts, [0])
    before = learner.diagnostics().loss
    for step in (Step.LABELLED, Step.UNDONE):
        learner.learn(steps_for(trial, step, [0], 1e12), receipts)
    assert learner.diagnostics().loss == pytest.approx(before, rel=1e-12)


def test_a_rollback_restores_the_weights_and_raises_the_version(trial):
    learner, rows = trial.learner(), np.arange(200)
    receipts = take(trial.replay(learner).receipts, rows)
    kept, good = learner.dump(), weights_of(learner)
    poison = trial.answers[rows, 2]
    learner.learn(steps_for(trial, Step.LABELLED, rows, poison, at=900.0), receipts)
    version = learner.version
    learner.roll_back(kept)
    assert learner.version > version
    learner.learn(steps_for(trial, Step.UNDONE, rows, poison, at=900.0), receipts)
    assert learner.diagnostics().learned == 500
    np.testing.assert_array_equal(weights_of(learner), good)
    learner.learn(steps_for(trial, Step.UNDONE, [499]), take(trial.replay().receipts, [499]))
    assert learner.diagnostics().learned == 499


def test_undoing_a_label_that_came_in_a_freeze_moves_no_weight(trial):
    learner, rows = trial.learner(), np.arange(50)
    receipts = take(trial.replay(learner).receipts, rows)
    before = weights_of(learner)
    learner.control(Freeze())
    learner.learn(steps_for(trial, Step.LABELLED, rows, 0.0, at=900.0), receipts)
    learner.control(Thaw())
    learner.learn(steps_for(trial, Step.UNDONE, rows, 0.0, at=900.0), receipts)
    np.testing.assert_array_equal(weights_of(learner), before)
    assert learner.diagnostics().learned == 500


def test_controls_survive_a_restart_and_unknown_names_change_nothing(trial):
    before, after = trial.learner(), trial.learner()
    for control in (Freeze(), Pin({"e0": 1, "e1": 1}), Bench("e1"), Bench("gone"), Pin({"gone": 1})):
        before.control(control)
    after.load(before.dump())
    found = after.diagnostics()
    assert (found.frozen, found.pinned, found.experts["e1"].benched, found.version) == (True, True, "by an operator", 5)
    assert weights_of(after).tolist() == [1, 0, 0]


def test_a_worker_with_other_experts_serves_those_that_both_know(trial):
    learner = trial.learner()
    trial.replay(learner)
    weights = Predictor.load(learner.weights().dump(), trial.task, ["e2", "new", "e0"])
    served = weights.serve(take(trial.with_answers(np.s_[1, ::2], np.nan).events(), [0, 1]))
    assert served.weights[0, 1] == 0
    assert served.weights[0, 2] > 0.9
    assert served.weights[1].tolist() == [0, 1, 0]


def test_a_receipt_explains_its_prediction(trial):
    learner = trial.learner()
    learner.control(Bench("e2"))
    receipts = trial.with_answers((0, 1), np.nan).replay(learner).receipts
    first, _, last = trial.answers[0].tolist()
    assert read_receipt(receipts.layout, receipts.rows[0].tobytes()) == {
        "prediction": first,
        "experts": {"e0": first, "e1": None, "e2": last},
        "weights": {"e0": 1, "e1": 0, "e2": 0},
        "benched": ["e2"],
        "contributions": {"e0": first, "e1": [0], "e2": [0]},
        "correction": [0],
        "version": 1,
    }


def test_damaged_receipts_are_refused(trial):
    receipts, steps = take(trial.replay().receipts, [0]), steps_for(trial, Step.LABELLED, [0])
    for bad in (Receipts(receipts.layout[:-1], receipts.rows), Receipts(receipts.layout, receipts.rows[:, 1:])):
        with pytest.raises(StateError, match="damaged"):
            trial.learner().learn(steps, bad)


def test_state_for_another_task_is_refused(trial):
    with pytest.raises(StateError, match="restore the old task"):
        odds([1, 1, 1]).learner().load(trial.learner().dump())


def test_warming_up_leaves_the_state_alone(trial):
    learner = trial.learner()
    trial.replay(learner)
    state = learner.dump()
    learner.warm_up()
    assert learner.dump() == state


def test_too_many_experts_or_only_shadows_are_refused():
    with pytest.raises(UsageError, match=f"limit of {MAX_EXPERTS}"):
        Learner(Task("binary"), list(map(str, range(MAX_EXPERTS + 1))), LearnerSettings())
    with pytest.raises(UsageError, match="shadow"):
        Learner(Task("binary"), ["a"], LearnerSettings(), shadows=["a"])


def test_a_table_for_a_rule_that_is_not_chosen_is_refused():
    with pytest.raises(ValidationError, match='add rule = "earcp"'):
        LearnerSettings(earcp={"beta": 0.5})


def test_a_shadow_is_scored_but_is_in_no_baseline():
    trial = noisy([1, 2, 0.1], 200)
    plain = trial.but(answers=trial.answers[:, :2])
    shadowed, alone = trial.learner(shadows=["e2"]), plain.learner()
    trial.replay(shadowed)
    plain.replay(alone)
    figures = shadowed.diagnostics()
    assert figures.baselines == pytest.approx(alone.diagnostics().baselines)
    assert figures.experts["e2"].loss < figures.baselines["best"] / 10
