import numpy as np
import pytest

from benchmarks.trials import noisy, odds
from reweigh.experts.learning.segments import MAX_SEGMENTS
from reweigh.experts.learning.settings import LearnerSettings
from reweigh.experts.learning.steps import Step
from tests.experts.invariants import steps_for, take, weights_of

SPREAD = [0.5, 1, 2, 2, 3]
BLEND = LearnerSettings(rule="blend")


def segmented(trial, count=5):
    return trial.but(segment=np.random.default_rng(2).integers(1, count + 1, len(trial.time)))


def test_it_nears_the_best_blend_of_independent_experts():
    assert noisy(SPREAD).errors(rule="blend")[500:].mean() < 1.08 / sum(1 / spread**2 for spread in SPREAD)


def test_it_follows_a_change_of_best_expert_faster_than_mlpol():
    trial = noisy(np.where(np.arange(4000)[:, None] // 1000 == np.arange(4), 0.3, 2), 4000)
    assert trial.errors(rule="blend").mean() < 0.75 * trial.errors(rule="mlpol").mean()


def test_each_segment_gets_its_own_best_expert():
    segment = np.random.default_rng(0).integers(0, 3, 3000)
    trial = noisy(np.where(segment[:, None] == np.arange(3), 0.2, 2)).but(segment=segment + 1)
    assert trial.replay(rule="blend").weights[np.arange(3000), segment][-500:].mean() > 0.9


def test_segments_past_the_limit_share_the_global_weights_and_the_weights_stay_small():
    segment = np.arange(3 * (MAX_SEGMENTS + 50)) % (MAX_SEGMENTS + 50)
    trial = noisy(np.where(segment[:, None] % 6 == np.arange(6), 0.01, 3), len(segment)).but(segment=segment + 1)
    learner = trial.learner(BLEND)
    trial.replay(learner)
    served = learner.weights().serve(take(trial.events(), [MAX_SEGMENTS - 1, MAX_SEGMENTS]))
    assert learner.diagnostics().segments == MAX_SEGMENTS
    assert not np.array_equal(served.weights[0], weights_of(learner))
    np.testing.assert_array_equal(served.weights[1], weights_of(learner))
    assert len(learner.weights().dump()) < 350_000
    assert served.receipts.rows.shape[1] <= 150


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("scale", [1e6, 1e-9])
def test_units_do_not_matter(scale, seed):
    trial = segmented(noisy(SPREAD, seed=seed))
    scaled = trial.but(answers=trial.answers * scale, truth=trial.truth * scale)
    np.testing.assert_allclose(scaled.replay(rule="blend").weights, trial.replay(rule="blend").weights, atol=1e-7)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("stream", [noisy, odds])
def test_column_order_does_not_matter(stream, seed):
    trial, order = segmented(stream(SPREAD, seed=seed)), [3, 0, 4, 2, 1]
    shuffled = trial.but(answers=trial.answers[:, order])
    np.testing.assert_allclose(
        shuffled.replay(rule="blend").weights, trial.replay(rule="blend").weights[:, order], atol=1e-7
    )


@pytest.mark.parametrize("columns", [[0, 1, 2, 0], [0, 0, 0, 0], [0, 0]])
def test_identical_experts_stay_equal(columns):
    trial = segmented(noisy(SPREAD))
    weights = trial.but(answers=trial.answers[:, columns]).replay(rule="blend").weights
    np.testing.assert_allclose(weights[:, 0], weights[:, -1], atol=1e-12)


@pytest.mark.parametrize("trial", [noisy([0, 1, 1, 2], 300), odds([1, 1, 1, 2], 300), noisy([0], 10)])
def test_a_perfect_expert_takes_the_weight(trial):
    assert trial.with_answers(np.s_[:, 0], trial.truth).replay(rule="blend").weights[-1, 0] > 0.95


@pytest.mark.parametrize("row", [0, 1, 30, 1500])
@pytest.mark.parametrize("size", [1e3, 1e12, 1e300])
def test_one_absurd_answer_costs_little(row, size):
    trial = segmented(noisy([0.3, 1, 2, 2, 3]))
    with np.errstate(over="ignore"):
        errors = trial.with_answers((row, 0), size).errors(rule="blend")
    assert errors[row + 1 :].mean() < 1.05 * trial.errors(rule="blend")[row + 1 :].mean()


@pytest.mark.parametrize("row", [0, 500])
def test_one_absurd_label_costs_little(row):
    trial = noisy(SPREAD)
    truth = trial.truth.copy()
    truth[row] = 1e12
    assert trial.but(truth=truth).errors(rule="blend")[501:].mean() < 1.05 * trial.errors(rule="blend")[501:].mean()


def test_rare_spikes_that_one_expert_foresees_are_not_taken_for_absurd():
    trial = noisy([1, 0.2], 6000)
    spikes = 300.0 * (np.arange(6000) % 200 == 199)[:, None]
    trial = trial.but(truth=trial.truth + spikes).with_answers(np.s_[:, 0], trial.answers[:, 0] + spikes)
    assert trial.errors(rule="blend")[3000:].mean() < 1.5


def test_heavy_labels_count_for_more():
    heavy = np.arange(3000) % 4 == 0
    trial = noisy(np.where(heavy[:, None], [0.2, 2], [2, 0.2]))
    assert trial.replay(rule="blend").weights[-500:, 0].mean() < 0.35
    assert trial.but(label_weight=np.where(heavy, 50.0, 1.0)).replay(rule="blend").weights[-500:, 0].mean() > 0.85


@pytest.mark.parametrize("stream", [noisy, odds])
@pytest.mark.parametrize("count", [1, 300])
def test_undoing_takes_back_the_pull_on_the_weights(stream, count):
    trial, rows = stream([0.3, 2, 3]), np.arange(count)
    learner = trial.learner(BLEND)
    trial.replay(learner)
    before = weights_of(learner)
    receipts = learner.weights().serve(take(trial.events(), rows)).receipts
    wrong = trial.answers[rows, 2] if stream is noisy else (trial.answers[rows, 2] > trial.answers[rows, 0]) * 1.0
    learner.learn(steps_for(trial, Step.LABELLED, rows, wrong, at=5000.0), receipts)
    pull = np.abs(weights_of(learner) - before).sum()
    learner.learn(steps_for(trial, Step.UNDONE, rows, wrong, at=5000.0), receipts)
    assert np.abs(weights_of(learner) - before).sum() < 0.2 * pull


def test_a_newcomer_earns_its_weight_and_the_others_keep_theirs():
    trial = segmented(noisy([1, 2, 3, 0.2]))
    three = trial.but(answers=trial.answers[:, :3])
    before, after = three.learner(BLEND), trial.learner(BLEND)
    three.replay(before)
    after.load(before.dump())
    np.testing.assert_allclose(weights_of(after), [*weights_of(before), 0], atol=1e-12)
    assert trial.but(time=trial.time + 4000).replay(after).weights[600:, 3].mean() > 0.8
