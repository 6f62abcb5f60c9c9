import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress

import joblib
import numpy as np
import pytest
import sklearn
from aiohttp import web
from sklearn.linear_model import LinearRegression, LogisticRegression

from reweigh.experts.errors import UsageError
from reweigh.experts.task import Task

X = np.random.default_rng(1).normal(size=(2000, 2))
EVENTS = [{"a": a, "b": b} for a, b in X.tolist()]
MODELS = {
    "fraud": LogisticRegression().fit(X, (X[:, 0] > 1).astype(int)),
    "match": LogisticRegression().fit(X, np.array(["A", "D", "H"])[(X > 0).sum(axis=1)]),
    "load": LinearRegression().fit(X, X @ [3, 4]),
}


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def remote(address, model="fraud", **keys):
    return {"http": f"{address}/v2/models/{model}", "features": ["a", "b"], "output": "predict_proba"} | keys


@pytest.fixture(scope="module")
def mlserver(tmp_path_factory):
    """Seldon's MLServer. uv installs it apart from the project, whose versions it would hold back."""
    if not (uv := shutil.which("uv")):
        pytest.skip("needs uv, to install MLServer")
    folder = tmp_path_factory.mktemp("mlserver")
    for name, model in MODELS.items():
        (folder / name).mkdir()
        joblib.dump(model, folder / name / "model.joblib")
        settings = {"name": name, "implementation": "mlserver_sklearn.SKLearnModel"}
        (folder / name / "model-settings.json").write_text(json.dumps(settings))
    ports = dict(zip(["http_port", "grpc_port", "metrics_port"], free_ports(3), strict=True))
    (folder / "settings.json").write_text(json.dumps({"host": "127.0.0.1", "parallel_workers": 0, **ports}))
    packages = f"mlserver-sklearn==1.7.1,scikit-learn=={sklearn.__version__},numpy=={np.__version__}"
    command = [uv, "tool", "run", "--python", sys.executable, "--from", "mlserver==1.7.1", "--with", packages]
    log = folder / "log"
    with log.open("w") as output:
        server = subprocess.Popen(
            [*command, "mlserver", "start", "."], cwd=folder, stdout=output, stderr=output, start_new_session=True
        )
    try:
        while log.read_text().count("Loaded model") < len(MODELS) or "Uvicorn running" not in log.read_text():
            assert server.poll() is None, log.read_text()
            time.sleep(0.1)
        yield f"http://127.0.0.1:{ports['http_port']}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def test_mlserver_answers_in_batches_as_the_model_itself_does(bench, mlserver):
    panel = bench.panel(m=remote(mlserver, timeout="30s"))
    assert bench.ask(panel, EVENTS)["m"] == pytest.approx(MODELS["fraud"].predict_proba(X)[:, 1])
    assert sum(panel.health()["m"].latency_counts) < 15


def test_mlserver_with_classes_and_with_numbers(bench, mlserver):
    task = Task("multiclass", ("H", "D", "A"))
    with pytest.raises(UsageError, match="classes is missing"):
        bench.panel(task, m=remote(mlserver, "match"))
    panel = bench.panel(task, m=remote(mlserver, "match", classes=["A", "D", "H"], timeout="30s"))
    assert bench.ask(panel, EVENTS)["m"] == pytest.approx(MODELS["match"].predict_proba(X)[:, ::-1])
    panel = bench.panel(
        Task("regression"), m=remote(mlserver, "load", output="predict", datatype="FP32", timeout="30s")
    )
    assert bench.ask(panel, EVENTS)["m"] == pytest.approx(X @ [3, 4], abs=1e-4)


def test_an_event_that_mlserver_refuses_costs_only_its_own_answer(bench, mlserver):
    shown = bench.ask(bench.panel(m=remote(mlserver, timeout="30s")), [*EVENTS[:30], {"a": 1}, *EVENTS[30:60]])["m"]
    assert shown.pop(30) is None
    assert shown == pytest.approx(MODELS["fraud"].predict_proba(X[:60])[:, 1])


def test_hard_labels_from_mlserver_are_remarked_on_unless_they_are_meant(bench, mlserver):
    keys = remote(mlserver, output=None, timeout="30s")
    panel = bench.panel(hard=keys, meant=keys | {"range": (0, 1)})
    assert bench.ask(panel, EVENTS[:5])["hard"] == MODELS["fraud"].predict(X[:5]).tolist()
    assert "hard labels" in panel.health()["hard"].alert
    assert panel.health()["meant"].alert is None


def test_a_model_that_mlserver_lacks_raises_an_alert(bench, mlserver):
    panel = bench.panel(m=remote(mlserver, "frod", timeout="30s"))
    assert bench.ask(panel, EVENTS)["m"] == [None] * len(EVENTS)
    assert "status 404" in panel.health()["m"].alert


class Endpoint:
    """A server that misbehaves on request: `fault` makes its reply."""

    def __init__(self):
        self.requests = []
        self.fault = None
        self.pages = {}

    async def describe(self, request):
        page = self.pages.get(request.path.removeprefix("/v2/models/fraud"))
        return web.json_response(page, status=200 if page else 404)

    async def infer(self, request):
        self.requests.append(request)
        rows = (await request.json())["inputs"][0]["shape"][0]
        if self.fault:
            return await self.fault(request)
        return web.json_response({"outputs": [{"name": "predict_proba", "shape": [rows], "data": [0.5] * rows}]})


@pytest.fixture
def endpoint(bench):
    endpoint = Endpoint()
    app = web.Application()
    app.router.add_post("/{path:.*}", endpoint.infer)
    app.router.add_get("/{path:.*}", endpoint.describe)
    runner = web.AppRunner(app, shutdown_timeout=0.1, access_log=None)
    bench.run(runner.setup())
    bench.run(web.TCPSite(runner, "127.0.0.1", 0).start())
    endpoint.address = f"http://127.0.0.1:{runner.addresses[0][1]}"
    yield endpoint
    bench.run(runner.cleanup())


async def overloaded(request):
    return web.Response(status=503, text=str(dict(request.headers)))


async def hangs(request):
    await asyncio.sleep(60)


async def hangs_up(request):
    request.transport.close()
    return web.Response()


async def redirects(request):
    return web.Response(status=307, headers={"Location": "/elsewhere"})


@pytest.mark.parametrize("fault", [overloaded, hangs, hangs_up, redirects])
def test_a_failing_endpoint_is_backed_off_from_until_it_recovers(bench, endpoint, fault):
    endpoint.fault = fault
    panel = bench.panel(m=remote(endpoint.address, timeout="300ms"))
    for _ in range(50):
        assert bench.ask(panel, EVENTS[:20])["m"] == [None] * 20
        bench.run(asyncio.sleep(0.01))
    assert len(endpoint.requests) <= 12
    assert {request.path for request in endpoint.requests} == {"/v2/models/fraud/infer"}
    assert panel.health()["m"].alert
    endpoint.fault = None
    assert bench.ask_until_answered(panel, EVENTS[0], "m") == 0.5


def test_a_closed_port_is_named_in_the_alert(bench):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        panel = bench.panel(m=remote(address := f"http://127.0.0.1:{reserved.getsockname()[1]}"))
        assert bench.ask(panel, EVENTS[:2])["m"] == [None, None]
    assert f"cannot reach {address}" in panel.health()["m"].alert


@pytest.mark.parametrize(
    "body",
    [
        "<html>",
        "[]",
        '{"outputs": []}',
        '{"outputs": [{"name": "predict_proba", "shape": [2], "data": [0.5, 0.5]}]}',
        '{"outputs": [{"name": "predict_proba", "shape": [1, 0], "data": []}]}',
        '{"outputs": [{"name": "predict_proba", "shape": [1], "data": ["0.5"]}]}',
        '{"outputs": [{"name": "predict_proba", "shape": [1], "data": [null]}]}',
    ],
)
def test_a_reply_of_the_wrong_shape_is_no_answer(bench, endpoint, body):
    async def reply(request):
        return web.Response(text=body)

    endpoint.fault = reply
    panel = bench.panel(m=remote(endpoint.address))
    assert bench.ask(panel, EVENTS[:1])["m"] == [None]
    assert panel.health()["m"].failures["invalid"] == 1


def tensor(name, datatype, *shape):
    return {"name": name, "datatype": datatype, "shape": list(shape)}


def test_a_server_like_triton_gets_the_tensor_and_the_batches_that_it_declares(bench, endpoint):
    async def infer(request):
        body = await request.json()
        [given] = body["inputs"]
        rows = given["shape"][0]
        if (given["name"], given["datatype"]) != ("x", "FP32") or rows > 8 or {None, 13} & set(given["data"]):
            return web.Response(status=400)
        answers = np.nan_to_num(given["data"][1::2], nan=0.75).tolist()
        return web.json_response({"outputs": [tensor(body["outputs"][0]["name"], "FP32", rows) | {"data": answers}]})

    outputs = [tensor("label", "INT64", -1), tensor("probabilities", "FP32", -1)]
    endpoint.pages = {
        "": {"inputs": [tensor("x", "FP32", -1, 2)], "outputs": outputs},
        "/config": {"max_batch_size": 8},
    }
    endpoint.fault = infer
    panel = bench.panel(m=remote(endpoint.address, output=None, timeout="30s"))
    shown = bench.ask(panel, [*({"a": n, "b": n / 100} for n in range(100)), {"a": 1}])["m"]
    assert shown == [*(None if n == 13 else n / 100 for n in range(100)), 0.75]
    panel = bench.panel(m=remote(endpoint.address, features=["a"]))
    assert bench.ask(panel, EVENTS[:1])["m"] == [None]
    assert "features has 1 fields, but the model's input has the shape [-1, 2]" in panel.health()["m"].alert


def test_a_model_with_an_input_for_each_field(bench, endpoint):
    endpoint.pages = {"": {"inputs": [tensor("b", "BYTES", -1), tensor("a", "INT64", -1, 1)]}}
    assert bench.ask(bench.panel(m=remote(endpoint.address)), [{"a": 3.0, "b": "FR"}])["m"] == [0.5]
    sent = bench.run(endpoint.requests[0].json())["inputs"]
    assert sent == [tensor("b", "BYTES", 1) | {"data": ["FR"]}, tensor("a", "INT64", 1, 1) | {"data": [3]}]


@pytest.mark.parametrize(("scores", "remarked"), [([0.0, 1.0], True), ([0.0], False), ([0.0, 1.0, 0.5], False)])
def test_floats_that_are_only_ever_0_and_1_are_hard_labels(bench, endpoint, scores, remarked):
    async def echo(request):
        data = (await request.json())["inputs"][0]["data"][::2]
        return web.json_response({"outputs": [tensor("output-0", "FP64", len(data)) | {"data": data}]})

    endpoint.fault = echo
    panel = bench.panel(m=remote(endpoint.address, output=None, timeout="30s"))
    bench.ask(panel, [{"a": score, "b": 0} for score in scores * 300])
    assert ("PREDICT_PROBA=true" in (panel.health()["m"].alert or "")) == remarked


@pytest.mark.parametrize("error_text", [False, True])
def test_a_reply_that_quotes_the_event_is_shown_only_on_request(bench, endpoint, caplog, error_text):
    async def quote(request):
        return web.Response(status=400, text=f"cannot use {(await request.json())['inputs'][0]['data']}")

    endpoint.fault = quote
    panel = bench.panel(m=remote(endpoint.address, error_text=error_text, timeout="30s"))
    bench.ask(panel, [{"a": 411111111111}] * 20)
    for shown in (caplog.text, panel.health()["m"].alert):
        assert ("status 400" in shown, "411111111111" in shown) == (True, error_text)


def test_secrets_are_sent_and_never_shown(bench, endpoint, monkeypatch, caplog):
    caplog.set_level("DEBUG")
    keys = remote(endpoint.address, token_env="MODEL_TOKEN", error_text=True, headers_env={"X-Api-Key": "MODEL_KEY"})
    monkeypatch.setenv("MODEL_KEY", "hunter2-key")
    with pytest.raises(UsageError, match="token_env"):
        bench.panel(m=keys)
    monkeypatch.setenv("MODEL_TOKEN", "hunter2-token\n")
    endpoint.fault = overloaded
    panel = bench.panel(m=keys)
    bench.ask(panel, EVENTS[:1])
    headers = endpoint.requests[0].headers
    assert (headers["Authorization"], headers["X-Api-Key"]) == ("Bearer hunter2-token", "hunter2-key")
    assert "status 503" in caplog.text
    assert "hunter2" not in caplog.text + repr(panel.health())
