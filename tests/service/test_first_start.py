"""A worker that has never compiled the learner."""

import re

import pytest

pytestmark = pytest.mark.slow


def test_it_predicts_while_it_compiles_and_then_learns_all_that_it_served(new_ensemble, tmp_path):
    ensemble = new_ensemble(experts={"a": {"field": "a"}})
    ensemble.env = {"NUMBA_CACHE_DIR": str(tmp_path / "compiled")}
    ensemble.create(events=1, labels=1)
    ensemble.send("events", [{"id": number, "a": 0.25} for number in range(100)])
    ensemble.send("labels", [{"id": number, "label": 0} for number in range(100)])
    worker = ensemble.launch()

    assert {shown["prediction"] for shown in ensemble.predictions(100).values()} == {0.25}
    assert worker.get("/readyz") is None
    assert not list(tmp_path.glob("compiled/*/detection.*")), "the last kernel was compiled before any prediction"
    assert re.search("compiling the learner.*joining the group.*compiling the rest", worker.log(), re.DOTALL)

    worker.ready()
    assert list(tmp_path.glob("compiled/*/detection.*"))
    assert ensemble.status(predictions=100, learned=100)["experts"]["a"]["loss"] == 0.25**2
