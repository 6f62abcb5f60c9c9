"""Each fault of the published rule: `whitepaper` has it, and `earcp` does not."""

import numpy as np
import pytest

from reweigh.experts.errors import UsageError
from tests.experts.earcp.played import BINARY, REGRESSION, Played, coins, new_learner, noisy


def test_the_floor_holds():
    stream = noisy(0.1, 1, 1, 1)
    assert Played(REGRESSION, *stream, "whitepaper").weights.min() < 0.046
    assert Played(REGRESSION, *stream).weights.min() == pytest.approx(0.05, rel=1e-12)


def test_a_floor_that_cannot_hold_is_refused_unless_it_is_the_default():
    with pytest.raises(UsageError, match=r"learner.earcp: w_min = 0.3 .* 0.25"):
        new_learner(REGRESSION, "abcd", w_min=0.3)
    assert Played(REGRESSION, *noisy(0.1, 1, 1, 1), w_min=0.25).weights == pytest.approx(0.25)
    assert Played(REGRESSION, *noisy(0.1, *[1] * 24, count=100)).settled[0] > 0.3


@pytest.mark.parametrize("unit", [1e6, 1e-9])
def test_units_do_not_matter(unit):
    answers, labels = noisy(0.1, 0.5, 1)
    scaled = [unit * answer for answer in answers], unit * labels
    assert Played(REGRESSION, *scaled, "whitepaper").settled == pytest.approx(1 / 3, abs=0.02)
    assert Played(REGRESSION, *scaled).weights == pytest.approx(Played(REGRESSION, answers, labels).weights)


def test_the_one_expert_that_sees_rare_frauds_is_still_trusted_when_the_next_comes():
    labels = coins(0.002, 20_000)
    quiet = 0.01 * np.random.default_rng(0).random((4, len(labels)))
    answers = [quiet[0] + 0.9 * labels, *quiet[1:]]
    frauds = np.flatnonzero(labels)[1:]
    assert Played(BINARY, answers, labels, "whitepaper").weights[frauds, 0].mean() < 0.35
    assert Played(BINARY, answers, labels).weights[frauds, 0].mean() > 0.75


def test_coherence_sees_disagreement_under_one_half():
    answers, labels = np.full((3, 200), [[0.01], [0.02], [0.45]]), coins(0.01, 200)
    assert Played(BINARY, answers, labels, "whitepaper").last("coherence") == pytest.approx(1)
    first, second, odd = Played(BINARY, answers, labels).last("coherence")
    assert odd < min(first, second) - 0.05


@pytest.mark.parametrize("rule", ["whitepaper", "earcp"])
def test_the_published_regret_bound_does_not_hold(rule):
    labels = coins(0.5, 100_000)
    answers = [labels, *[1 - labels] * 3]
    assert Played(BINARY, answers, labels, rule).losses.sum() > 5 * np.sqrt(2 * len(labels) * np.log(4)) / 0.7


def test_very_late_labels_count_for_little_and_do_not_erase_history():
    labels = coins(0.5, 400)
    answers = [np.r_[labels[:100], 1 - labels[100:]], np.full(400, 0.5)]
    late = {"lag": np.r_[np.zeros(100), np.full(300, 86_400 * 30)], "beta": 1}
    assert Played(BINARY, answers, labels, **late).last("weight")[0] < 0.1
    assert Played(BINARY, answers, labels, "whitepaper", delay_half_life="1d", **late).last("weight")[0] <= 0.5
    assert Played(BINARY, answers, labels, delay_half_life="1d", **late).last("weight")[0] > 0.9


@pytest.mark.parametrize("rule", ["whitepaper", "earcp"])
def test_a_new_expert_starts_in_the_middle_and_not_at_the_top(rule):
    trial = Played(REGRESSION, *noisy(0.4, 0.45, 0.5), rule, w_min=0)
    learner = new_learner(REGRESSION, ["new", "c", "b", "a"], rule, w_min=0)
    learner.load(trial.learner.dump())
    experts = learner.diagnostics().experts
    assert experts["new"].performance == pytest.approx(trial.last("performance").mean() if rule == "earcp" else 0)
    assert experts["new"].coherence == 0.5
    assert [experts[name].weight for name in "abc"] == pytest.approx(0.75 * trial.last("weight"))


def test_a_sleeper_neither_gains_nor_loses():
    answers, labels = noisy(0.1, 0.2, 0.3, count=1500)
    labels[500:1000] += 3  # a hard spell for all, which the worst expert sleeps through
    answers[2][500:1000] = np.nan
    weights = Played(REGRESSION, answers, labels, beta=1, w_min=0).weights
    assert (weights[500:1000, 2] == 0).all()
    assert weights[1000, 2] == pytest.approx(weights[499, 2], abs=0.005)
    assert weights[1000:, 2].mean() < 1 / 3


@pytest.mark.parametrize("rule", ["earcp", "hedge"])
def test_one_absurd_answer_does_not_fill_the_memory(rule):
    answers, labels = noisy(0.1, 0.5, 1, count=4000)
    healthy = Played(REGRESSION, answers, labels, rule).losses[2000:].mean()
    answers[2][500] = 1e12
    assert Played(REGRESSION, answers, labels, rule).losses[2000:].mean() < 1.5 * healthy
