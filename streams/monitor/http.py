"""A worker's HTTP port. Everything on it is read-only, and none of it shows an event or a label."""

import asyncio
from collections.abc import AsyncIterator

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.aiohttp import make_aiohttp_handler

from reweigh.experts.errors import UsageError
from reweigh.streams.config import Config
from reweigh.streams.monitor.live import LivePage
from reweigh.streams.monitor.metrics import VitalsCollector
from reweigh.streams.monitor.vitals import Vitals


class Server:
    def __init__(self, runner: web.AppRunner) -> None:
        self._runner = runner
        self.port: int = runner.addresses[0][1]
        """The port that it listens on, which the system chose if 0 was asked for."""

    async def close(self) -> None:
        await self._runner.cleanup()


async def serve(vitals: Vitals, config: Config, host: str, port: int) -> Server:
    runner = web.AppRunner(_application(vitals, config), access_log=None, shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()
    except (OSError, OverflowError, UnicodeError) as error:
        await runner.cleanup()
        raise UsageError(f"cannot listen on {host}:{port} ({error}); choose another --port or --host") from None
    return Server(runner)


def _application(vitals: Vitals, config: Config) -> web.Application:
    registry = CollectorRegistry()
    registry.register(VitalsCollector(vitals, config))
    ProcessCollector(registry=registry)
    page = LivePage(vitals, config)

    async def healthz(_: web.Request) -> web.Response:
        return _verdict(vitals.why_unhealthy())

    async def readyz(_: web.Request) -> web.Response:
        return _verdict(vitals.why_not_ready())

    async def index(_: web.Request) -> web.Response:
        return web.Response(text=await page.html(), content_type="text/html", headers={"Cache-Control": "no-store"})

    async def recording(_: web.Application) -> AsyncIterator[None]:
        task = asyncio.create_task(page.record())
        yield
        task.cancel()

    application = web.Application()
    application.cleanup_ctx.append(recording)
    application.router.add_get("/", index)
    application.router.add_get("/metrics", make_aiohttp_handler(registry))
    application.router.add_get("/healthz", healthz)
    application.router.add_get("/readyz", readyz)
    return application


def _verdict(problem: str | None) -> web.Response:
    return web.Response(text=f"{problem or 'ok'}\n", status=503 if problem else 200)
