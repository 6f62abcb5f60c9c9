import numpy as np
import pytest

from benchmarks.trials import noisy, odds
from reweigh.experts.errors import UsageError
from reweigh.experts.learning.predictor import Predictor
from reweigh.experts.learning.settings import LearnerSettings
from tests.experts.invariants import rough_stream, take, with_corrections


@pytest.mark.parametrize("rule", ["auto", "blend"])
@pytest.mark.parametrize("level", [0.5, 0.9])
def test_each_segment_is_covered_at_its_own_scale_and_the_prediction_is_unchanged(rule, level):
    segment = np.arange(8000) % 2
    trial = noisy(np.where(segment[:, None], 10, 0.1) * [1, 1, 2], 8000).but(segment=segment + 1)
    served = trial.replay(rule=rule, interval=level)
    inside = (served.lower <= trial.truth) & (trial.truth <= served.upper)
    assert np.isnan(served.lower[:20]).all()
    assert [inside[500::2].mean(), inside[501::2].mean()] == pytest.approx([level, level], abs=0.03)
    np.testing.assert_allclose(served.prediction, trial.predictions(rule=rule), rtol=1e-12)


def test_no_bound_is_negative_for_a_target_that_never_was():
    trial = noisy([1, 1, 2])
    assert (
        np.nanmin(trial.but(truth=(trial.truth - 18).clip(0), answers=trial.answers - 18).replay(interval=0.9).lower)
        == 0
    )


@pytest.mark.parametrize("rule", ["auto", "mean"])
def test_a_replay_gives_the_bounds_that_workers_would_across_restarts(rule):
    trial, settings = rough_stream("regression"), LearnerSettings(rule=rule, interval=0.8)
    whole, stepwise, (steps, rows) = trial.learner(settings), trial.learner(settings), with_corrections(trial.plan())
    replayed = whole.replay(trial.events(), steps, rows)
    for k, row in enumerate(rows):
        if steps.step[k] == 0 and row % 10 == 0:
            stepwise.load(stepwise.dump())
            served = Predictor.load(stepwise.weights().dump(), trial.task, trial.names).serve(
                take(trial.events(), [row])
            )
            assert served.receipts.rows[0].tobytes() == replayed.receipts.rows[row].tobytes()
        stepwise.learn(take(steps, [k]), take(replayed.receipts, [row]))
    assert np.isfinite(served.upper).all()
    assert stepwise.dump() == whole.dump()


def test_intervals_are_for_a_regression():
    with pytest.raises(UsageError, match='only for task = "regression"'):
        odds([1, 1]).learner(LearnerSettings(interval=0.9))
