import numpy as np
import pytest
from scipy.optimize import minimize
from sklearn import metrics

from reweigh.streams.replay import measures
from reweigh.streams.replay.evidence import compare, walk_forward
from reweigh.streams.replay.scored import Scored


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.mark.parametrize("lightest", [0.1, 5])
def test_log_loss_and_average_precision_agree_with_scikit_learn(random, lightest):
    scores = random.uniform(0.01, 0.99, (500, 1)).round(2)
    truth, weight = (random.random((500, 1)) < scores).astype(float), random.uniform(lightest, 5, 500)
    expected = metrics.average_precision_score(truth, scores, sample_weight=weight)
    assert measures.average_precision(scores, truth, weight) == pytest.approx(expected)
    expected = metrics.log_loss(truth, scores, sample_weight=weight)
    assert measures.log_loss(scores, truth, weight) == pytest.approx(expected)
    by_class = np.hstack([1 - scores, scores]), np.hstack([1 - truth, truth])
    assert measures.log_loss(*by_class, weight) == pytest.approx(expected)


def test_calibration_error_is_the_mean_gap_over_bins():
    said, truth = np.array([[0.25]] * 4 + [[1.0]] * 4), np.array([[1.0], [0], [0], [0], [1], [1], [0], [0]])
    assert measures.calibration_error(said, truth, np.ones(8)) == pytest.approx(0.25)


def test_the_best_blend_is_the_optimum_beside_a_twin_and_an_absurd_expert(random):
    answers = random.normal(size=(400, 4, 1)) * [[1], [2], [3], [1]] + random.normal(size=(400, 1, 1))
    products = measures.error_products(answers, np.zeros((400, 1)), np.ones(400)) / 400
    on_simplex = {"bounds": [(0, 1)] * 4, "constraints": {"type": "eq", "fun": lambda w: w.sum() - 1}}
    expected = minimize(lambda w: w @ products @ w, np.full(4, 0.25), tol=1e-12, **on_simplex).x
    crowd = np.concatenate([answers, answers[:, :1], answers[:, 1:2]], axis=1)
    crowd[0, 5] = 1e12
    blend = measures.best_blend(measures.error_products(crowd, np.zeros((400, 1)), np.ones(400)))
    assert [blend[0] + blend[4], blend[1] + blend[5], *blend[2:4]] == pytest.approx(expected, abs=0.01)


def test_a_steady_gain_is_real_and_one_lucky_stretch_is_not(random):
    theirs = random.exponential(size=3000)
    steady = compare(theirs * random.uniform(0.6, 1.2, 3000), theirs)
    assert (steady.verdict, steady.interval[0] < 0.1 < steady.interval[1]) == ("better", True)
    assert compare(theirs * 1.1, theirs).verdict == "worse"
    lucky = theirs * np.where(np.arange(3000) < 100, 0, 1)
    assert compare(lucky, theirs).verdict == compare(theirs, theirs).verdict == "no clear difference"
    assert compare(theirs[:20] / 2, theirs[:20]).verdict == "too few labels"


def test_equal_models_are_seldom_called_different(random):
    verdicts = [compare(*random.exponential(size=(2, 300))).verdict for _ in range(200)]
    assert verdicts.count("no clear difference") >= 185


def test_walk_forward_chooses_from_labels_that_had_arrived():
    time = np.arange(60.0)
    answers = np.stack([np.where(time < 10, 0.0, 5.0), np.ones(60)], axis=1)[:, :, None]
    zeros, answered = np.zeros((60, 1)), np.ones((60, 2), bool)
    scored = Scored(time, time + 15, zeros, np.ones(60), zeros, answers, answered, answered[0], {}, np.ones(2))
    folds = walk_forward(scored, ["fades", "steady"])
    assert [(fold.start, fold.expert, fold.expert_loss) for fold in folds] == [
        (20, "fades", 25),
        (30, "steady", 1),
        (40, "steady", 1),
        (50, "steady", 1),
    ]
