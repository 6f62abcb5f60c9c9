"""An HTTP port that slow, idle or too many clients cannot tie up, nor use to take the process's file handles."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from reweigh.experts.errors import UsageError


@dataclass(frozen=True)
class ConnectionLimits:
    connections: int = 128
    """A connection beyond this many takes the place of the one that has gone longest without a reply."""
    request_s: float = 10.0
    """From connecting, or from the first byte of a later request, to the reply."""
    idle_s: float = 75.0
    """From a reply to the next request. Longer than the 60 s after which load balancers usually close theirs."""


class Listener:
    """Made by `listen`."""

    def __init__(self, runner: web.AppRunner, limits: ConnectionLimits) -> None:
        self.limits = limits
        self.dropped = 0
        """Connections that were closed to make room, or with a request unfinished."""
        self.connections: dict[_Connection, asyncio.Transport] = {}
        """The one that has gone longest without a reply comes first."""
        self._runner = runner

    async def open(self, host: str, port: int) -> None:
        loop = asyncio.get_running_loop()
        self._server = await loop.create_server(lambda: _Connection(self, self._runner.server, loop), host, port)
        self._sweeper = asyncio.create_task(self._sweep())
        self.port: int = self._server.sockets[0].getsockname()[1]
        """The system chooses it if 0 was asked for."""

    async def close(self) -> None:
        """Take no more connections, and give the requests in hand a moment to finish."""
        self._server.close()
        self._sweeper.cancel()
        await self._runner.cleanup()

    def admit(self, connection: "_Connection", transport: asyncio.Transport) -> None:
        if len(self.connections) >= self.limits.connections:
            self.dropped += 1
            self.connections.pop(next(iter(self.connections))).abort()
        self.connections[connection] = transport

    async def _sweep(self) -> None:
        """One timer for all connections costs less than one for each request."""
        while True:
            await asyncio.sleep(self.limits.request_s / 10)
            now = time.monotonic()
            for connection in [connection for connection in self.connections if connection.deadline < now]:
                self.dropped += not connection.is_idle
                self.connections.pop(connection).abort()


async def listen(
    application: web.Application, host: str, port: int, limits: ConnectionLimits, finish_s: float = 1.0
) -> Listener:
    """Serve until `close`, which waits up to `finish_s` for the requests in hand."""
    runner = web.AppRunner(application, shutdown_timeout=finish_s)
    await runner.setup()
    listener = Listener(runner, limits)
    try:
        await listener.open(host, port)
    except (OSError, OverflowError, UnicodeError) as error:
        await runner.cleanup()
        raise UsageError(f"cannot listen on {host}:{port} ({error}); choose another --port or --host") from None
    return listener


class _Connection(web.RequestHandler):
    """aiohttp's handler of one connection, with a deadline."""

    def __init__(self, listener: Listener, server: Any, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(server, loop=loop, access_log=None)  # type: ignore[arg-type]
        self._listener = listener
        self.is_idle = False
        self.deadline = time.monotonic() + listener.limits.request_s

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._listener.admit(self, transport)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._listener.connections.pop(self, None)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self.is_idle:
            self.is_idle, self.deadline = False, time.monotonic() + self._listener.limits.request_s
        super().data_received(data)

    async def finish_response(
        self, request: web.BaseRequest, resp: web.StreamResponse, start_time: float | None
    ) -> tuple[web.StreamResponse, bool]:
        listener = self._listener
        self.is_idle, self.deadline = True, time.monotonic() + listener.limits.idle_s
        if transport := listener.connections.pop(self, None):
            listener.connections[self] = transport
        return await super().finish_response(request, resp, start_time)
