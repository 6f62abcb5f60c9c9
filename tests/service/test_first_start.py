"""A worker that has never compiled the learner."""

import re

import pytest

from tests.service.harness import PATIENCE

COMPILING_S = 4 * PATIENCE
"""Unlike the other waits this one is all CPU, which other tests share."""

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2 * COMPILING_S)]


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
    assert re.search("compiling the learner.*compiling the rest.*Took ledger", worker.log(), re.DOTALL)

    ensemble.until(lambda: worker.get("/readyz"), "the rest to be compiled", COMPILING_S)
    assert list(tmp_path.glob("compiled/*/detection.*"))
    assert ensemble.status(predictions=100, learned=100)["experts"]["a"]["loss"] == 0.25**2
    assert "has not published" not in worker.log()


def test_it_takes_no_work_from_other_workers_while_it_compiles(new_ensemble, tmp_path):
    ensemble = new_ensemble(learner={"rule": "blend"})
    ensemble.start()
    ensemble.env = {"NUMBA_CACHE_DIR": str(tmp_path / "compiled")}
    cold = ensemble.launch(state="two")
    ensemble.until(lambda: "joining the group" in cold.log(), "the cold worker to join", COMPILING_S)
    assert "compiling the rest" in cold.log()
    assert list(tmp_path.glob("compiled/*/detection.*"))
