"""Models behind the Open Inference Protocol v2, as KServe, Seldon's MLServer and Triton serve them."""

import os
from typing import Any

import aiohttp
import numpy as np
import orjson

from reweigh.experts.adapters.fields import Event
from reweigh.experts.adapters.kinds.http import HttpSettings
from reweigh.experts.adapters.model import CallFailed, LoadContext
from reweigh.experts.adapters.runtimes.features import Features
from reweigh.experts.adapters.runtimes.tensors import answers_in, require_column_order
from reweigh.experts.errors import UsageError

MAX_REPLY_BYTES = 32_000_000
EVENTS_AT_FAULT = (400, 413, 422, 500)
"""Statuses that one event, or too many, can cause. Any other but 200 is about the endpoint."""


class RemoteModel:
    """Once it sends a secret, its errors quote nothing from the server, which could echo it."""

    def __init__(self, settings: HttpSettings, context: LoadContext) -> None:
        require_column_order(context.task, settings)
        self._task = context.task
        self._settings = settings
        self._address = settings.http.rstrip("/").removesuffix("/infer") + "/infer"
        self._features = Features(settings.features or (), context.tracker)
        self._secrets = {
            name: _secret(f"headers_env.{name}", variable) for name, variable in settings.headers_env.items()
        }
        if settings.token_env:
            self._secrets["Authorization"] = f"Bearer {_secret('token_env', settings.token_env)}"
        self._session: aiohttp.ClientSession | None = None

    async def call(self, events: list[Event]) -> list[Any]:
        matrix = self._features.matrix(events)
        tensor = {"name": self._settings.input, "datatype": self._settings.datatype, "shape": matrix.shape}
        request = {"inputs": [{**tensor, "data": matrix.ravel()}], "outputs": [{"name": self._settings.output}]}
        status, body = await self._post(orjson.dumps(request, option=orjson.OPT_SERIALIZE_NUMPY))
        if status != 200:
            detail = f"{self._address} replied with status {status}"
            quote = "" if self._secrets else body[:1000].decode(errors="replace")
            raise CallFailed("error" if status in EVENTS_AT_FAULT else "unavailable", detail, quote)
        try:
            [output] = [item for item in orjson.loads(body)["outputs"] if item["name"] == self._settings.output]
            rows = np.array(output["data"]).reshape(output["shape"])
        except (ValueError, TypeError, KeyError):
            raise CallFailed("invalid", f"its reply had no tensor named {self._settings.output!r}") from None
        return answers_in(rows, len(events), self._task, self._settings)

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _post(self, request: bytes) -> tuple[int, bytearray]:
        try:
            try:
                return await self._exchange(request)
            except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionError):
                # Servers close a kept connection unannounced: when it idles, and some after each error.
                return await self._exchange(request)
        except aiohttp.ClientConnectorError as error:
            raise CallFailed("unavailable", f"cannot reach {self._address}: {error.os_error}") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise CallFailed("unavailable", f"the request to {self._address} failed: {type(error).__name__}") from None

    async def _exchange(self, request: bytes) -> tuple[int, bytearray]:
        self._session = self._session or aiohttp.ClientSession(
            headers={"Content-Type": "application/json", **self._secrets},
            timeout=aiohttp.ClientTimeout(),  # the caller keeps the time
        )
        body = bytearray()
        # A redirect would take events and secrets to an address that the config does not name.
        async with self._session.post(self._address, data=request, allow_redirects=False) as reply:
            async for chunk in reply.content.iter_any():
                body += chunk
                if len(body) > MAX_REPLY_BYTES:
                    raise CallFailed("unavailable", f"its reply was over {MAX_REPLY_BYTES:,} bytes; lower `batch`")
            return reply.status, body


def _secret(key: str, variable: str) -> str:
    value = os.environ.get(variable, "").strip()
    # The variable is not quoted: people paste the secret itself in its place.
    if not value:
        raise UsageError(f"the environment variable that {key} names is not set; set it")
    if not (value.isascii() and value.isprintable()):
        raise UsageError(f"the environment variable that {key} names cannot go in a header; make it one line of ASCII")
    return value
