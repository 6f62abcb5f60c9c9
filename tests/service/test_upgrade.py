"""What each release stored must open, whole, under this code. The release itself is installed from git to store it."""

import json
import os
import random
import subprocess
import sys
import tarfile
from io import BytesIO
from pathlib import Path

import pytest

from reweigh.experts import Ensemble
from reweigh.streams.store import StateFolder
from tests.service.harness import REWEIGH

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
RELEASES = {"version 1 of every format": "cb8c729"}
"""The last commit that wrote each set of format versions."""
FIELDS = {"good": {"field": "good"}, "poor": {"field": "poor"}}


@pytest.fixture(scope="module", params=RELEASES.values(), ids=RELEASES.keys())
def release(request):
    """The folder of that release's programs."""
    folder = ROOT / "build" / "releases" / request.param
    if not (folder / "uv.lock").exists():
        archive = subprocess.check_output(["git", "archive", request.param], cwd=ROOT)
        with tarfile.open(fileobj=BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
    install = [os.environ.get("UV", "uv"), "sync", "-q", "--frozen", "--no-default-groups", "--python", sys.executable]
    subprocess.run(install, cwd=folder, env=os.environ | {"UV_PROJECT_ENVIRONMENT": ".venv"}, check=True)
    return folder / ".venv" / "bin"


def event(number):
    """Simulated: `good` leans the right way, and `poor` is noise."""
    draw, truth = random.Random(number), label(number)["label"]
    return {"id": number, "shop": number % 3, "good": 0.6 * truth + 0.4 * draw.random(), "poor": draw.random()}


def label(number):
    return {"id": number, "label": int(number % 4 == 0)}


@pytest.mark.parametrize(("silence", "rule"), [("unknown", "blend"), ("negative", "auto")])
def test_a_killed_ensemble_goes_on(new_ensemble, release, silence, rule):
    ensemble = new_ensemble(events={"segment": "shop"}, labels={"ttl": "1h", "silence": silence})
    ensemble.configure(experts=FIELDS | {"vendor": {"topic": ensemble.topic("vendor"), "deadline": "30m"}})
    ensemble.command = (str(release / "reweigh"),)

    def send_events(ids):
        ensemble.send("vendor", [{"id": number, "prediction": 0.5} for number in ids])
        ensemble.send("events", list(map(event, ids)))

    worker = ensemble.start()
    send_events(range(1000))
    ensemble.send("labels", list(map(label, range(500))))
    ensemble.status(predictions=1000, learned=500)
    worker.stop()  # which flushes the state folder
    worker = ensemble.start()
    ensemble.send("events", [event(1000) | {"time": "as written"}, b"{"])  # the first waits for the vendor
    ensemble.send("labels", [label(1001), {"id": 0, "label": None}])  # the first waits for its event
    before = ensemble.status(lambda status: status["version"] in status["kept_versions"], learned=499, rejects=1)
    assert before["tally"]["waiting_labels"] == 1
    send_events(range(1002, 3000))
    worker.kill()

    store = StateFolder(worker.state_dir, 2).open(0)
    assert store.position.offset > 0
    assert len(list(store.scan(b"c", b"d"))) > 400
    store.close()

    ensemble.command = REWEIGH
    ensemble.configure(learner={"rule": "mean"})
    assert "learner.rule" in ensemble.refused()
    ensemble.configure(learner={"rule": rule})
    ensemble.start()
    ensemble.send("vendor", [{"id": 1000, "prediction": 0.25}])
    ensemble.status(predictions=2999, learned=499)
    send_events([1001])  # only now, so that event 1000 is scored with what the release learned and nothing more
    ensemble.status(predictions=3000, learned=500)
    predictions = ensemble.predictions(3000)
    assert predictions.keys() == set(range(3000))
    assert (predictions[1000]["time"], predictions[1000]["experts"]["vendor"]) == ("as written", 0.25)
    assert predictions[1000]["weights"]["good"] > 0.7
    assert json.loads(ensemble.ask("explain", 700, "--json"))["prediction"] == predictions[700]["prediction"]

    ensemble.send("labels", [label(0), label(1), *map(label, range(500, 3000))])
    after = ensemble.status(learned=3000, waiting_labels=0, rejects=1, pending=3000)
    errors = [(event(number)["good"] - label(number)["label"]) ** 2 for number in range(3000)]
    assert after["experts"]["good"]["loss"] == pytest.approx(sum(errors) / 3000)
    ensemble.ask("control", "rollback", before["version"])
    assert ensemble.status(learned=499)["experts"]["good"]["loss"] == before["experts"]["good"]["loss"]


def test_a_saved_state_starts_an_ensemble(new_ensemble, release):
    ensemble = new_ensemble(experts=FIELDS, learner={"rule": "blend"})
    log, state = ensemble.folder / "log.jsonl", ensemble.folder / "learned.state"
    log.write_text("".join(json.dumps(event(n) | label(n) | {"time": n}) + "\n" for n in range(500)))
    replay = [release / "reweigh", "replay", log, "--experts", "good,poor", "--delay", "5s", "--json"]
    weights = json.loads(subprocess.check_output([*replay, "--save-state", state]))["weights"]
    ensemble.start("--start-from", state)
    assert ensemble.predict(good=0.5, poor=0.5)["weights"] == pytest.approx(weights)
    assert weights["good"] > 0.7


@pytest.mark.parametrize("rule", ["blend", "auto"])
def test_a_library_file_loads_with_its_pending_events(release, tmp_path, rule):
    script = """
import json, sys
from reweigh.experts import Ensemble
ensemble = Ensemble(["good", "poor"], task="binary")
for event, label in json.load(sys.stdin):
    ensemble.predict(event, event["id"], segment=event["shop"], time=event["id"])
    if event["id"] < 200:
        ensemble.learn(event["id"], label["label"])
ensemble.learn(0, None)
ensemble.save("saved")
print(json.dumps([ensemble.weights, ensemble.explain(250)["prediction"]]))
"""
    stream = json.dumps([(event(number), label(number)) for number in range(300)])
    saving = subprocess.run(
        [release / "python", "-c", script], cwd=tmp_path, input=stream, text=True, capture_output=True
    )
    weights, pending = json.loads(saving.stdout or pytest.fail(saving.stderr))

    ensemble = Ensemble(["good", "poor"], task="binary", rule=rule).load(tmp_path / "saved")
    assert ensemble.weights == pytest.approx(weights, abs=0 if rule == "blend" else 0.25)
    assert ensemble.explain(250)["prediction"] == pending
    assert ensemble.diagnostics()["learned"] == 199
    for number in range(300):
        ensemble.learn(number, label(number)["label"])
    assert ensemble.diagnostics()["learned"] == 300
