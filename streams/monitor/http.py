"""A worker's HTTP port. Everything on it is read-only, and none of it shows an event or a label."""

import asyncio
from collections.abc import AsyncIterator

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.aiohttp import make_aiohttp_handler

from reweigh.streams.config import Config
from reweigh.streams.listener import ConnectionLimits, Listener, listen
from reweigh.streams.monitor.live import LivePage
from reweigh.streams.monitor.metrics import VitalsCollector
from reweigh.streams.monitor.vitals import Vitals


async def serve(vitals: Vitals, config: Config, host: str, port: int) -> Listener:
    return await listen(_application(vitals, config), host, port, ConnectionLimits())


def _application(vitals: Vitals, config: Config) -> web.Application:
    registry = CollectorRegistry()
    registry.register(VitalsCollector(vitals, config))
    ProcessCollector(registry=registry)
    page = LivePage(vitals, config)

    async def healthz(_: web.Request) -> web.Response:
        return _verdict(vitals.why_unhealthy())

    async def readyz(request: web.Request) -> web.Response:
        unsafe = (why := vitals.why_not_safe_to_stop()) and f"not safe to stop: {why}"
        problem = vitals.why_not_ready() or (unsafe if "safe-to-stop" in request.query else None)
        return _verdict(problem, f"ok: {unsafe or 'safe to stop'}")

    async def index(_: web.Request) -> web.Response:
        headers = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
        return web.Response(text=await page.html(), content_type="text/html", headers=headers)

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


def _verdict(problem: str | None, otherwise: str = "ok") -> web.Response:
    return web.Response(text=f"{problem or otherwise}\n", status=503 if problem else 200)
