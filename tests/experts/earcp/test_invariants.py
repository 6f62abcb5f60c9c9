"""Every part, in some combination, under the invariants of all rules."""

import numpy as np
import pytest

from reweigh.experts.learning.settings import LearnerSettings
from tests.experts.invariants import Invariants, rough_stream

GATE = {"fields": ["hour", "amount"]}
OBJECTIVES = {
    "accuracy": 3,
    "coherence": 1,
    "calibration": 1,
    "diversity": 1,
}

CASES = {
    "whitepaper": ("binary", "whitepaper", {}),
    "hedge": ("regression", "hedge", {}),
    "earcp": ("silence", "earcp", {}),
    "sampled": (
        "regression",
        "earcp",
        {"peers": 2, "adaptive_gamma": True, "performance": "sharpe", "update": "linear"},
    ),
    "ranked": ("binary", "earcp", {"agreement": "spearman", "performance": "pareto", "normalisation": "rolling"}),
    "entropic": (
        "multiclass",
        "earcp",
        {"agreement": "kl", "loss": "cross_entropy", "performance": "uniqueness", "update": "multiplicative"},
    ),
    "nested": (
        "regression",
        "earcp",
        {"groups": {"pair": ["e0", "e2"]}, "gate": GATE, "delay_half_life": "10s", "update": "polynomial"},
    ),
    "objectives": ("multiclass", "earcp", {"objectives": OBJECTIVES}),
}


@pytest.mark.parametrize("case", CASES)
class TestEveryPart(Invariants):
    @pytest.fixture
    def settings(self, case):
        _, rule, table = CASES[case]
        return LearnerSettings(rule=rule, **{rule: table})

    @pytest.fixture
    def trial(self, case):
        return rough_stream(CASES[case][0], events=110)

    def test_the_order_of_the_columns_does_not_matter(self, settings, trial):
        order = [2, 0, 3, 1]
        shuffled = trial.but(answers=trial.answers[:, order])
        weights = shuffled.replay(shuffled.learner(settings, names=np.take(trial.names, order).tolist())).weights
        assert weights == pytest.approx(trial.replay(trial.learner(settings)).weights[:, order])
