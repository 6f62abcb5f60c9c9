"""`reweigh serve` processes, and requests to them."""

import json
from contextlib import closing
from http.client import HTTPConnection

from tests.service.harness import PATIENCE, REWEIGH, Worker


class ServerProcess(Worker):
    def __init__(self, config, state_dir, env=None, program=None):
        log_path = state_dir.with_suffix(f".{len(list(state_dir.parent.glob('*.log')))}.log")
        super().__init__([*(program or REWEIGH), "serve", str(config)], state_dir, log_path, env or {})

    def request(self, body, method="POST", path="/v1/predict", **headers):
        """Return the status and the bytes of the response. A body that is not bytes goes as JSON."""
        headers = {"content-type": "application/json"} | {key.replace("_", "-"): text for key, text in headers.items()}
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)) as connection:
            connection.request(method, path, body if isinstance(body, bytes) else json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.read()

    def predict(self, body, **headers):
        status, reply = self.request(body, **headers)
        assert status == 200, reply
        return json.loads(reply)
