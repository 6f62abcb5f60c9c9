import asyncio
from contextlib import suppress

import pytest
import uvloop
from aiohttp import web

from reweigh.streams.listener import ConnectionLimits, listen

WHOLE = b"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\nhi"


def against(limits, scenario):
    """Run `scenario(listener, connect)` against a server that echoes the body."""

    async def echo(request):
        return web.Response(body=await request.read())

    async def run():
        application = web.Application()
        application.router.add_post("/", echo)
        listener = await listen(application, "127.0.0.1", 0, limits)
        async with asyncio.timeout(30):
            await scenario(listener, lambda: asyncio.open_connection("127.0.0.1", listener.port))
        await listener.close()

    uvloop.run(run())


async def ask(reader, writer):
    writer.write(WHOLE)
    assert b"200 OK" in await reader.readuntil(b"\r\n\r\nhi")


async def closed(reader):
    with suppress(ConnectionError):
        assert await reader.read() == b""


@pytest.mark.parametrize("sent", [b"", WHOLE[:20], WHOLE[:-1]], ids=["nothing", "half the head", "half the body"])
def test_a_half_sent_request_is_cut_off_and_an_idle_connection_is_kept(sent):
    async def scenario(listener, connect):
        idle = await connect()
        await ask(*idle)
        reader, writer = await connect()
        if sent:
            await ask(reader, writer)
        writer.write(sent)
        await closed(reader)
        await ask(*idle)
        assert listener.dropped == 1

    against(ConnectionLimits(request_s=0.5), scenario)


def test_a_connection_is_closed_when_it_has_idled_too_long():
    async def scenario(listener, connect):
        reader, writer = await connect()
        await ask(reader, writer)
        await closed(reader)
        assert listener.dropped == 0

    against(ConnectionLimits(request_s=1, idle_s=0.1), scenario)


def test_stalled_clients_make_room_for_those_that_work():
    async def scenario(listener, connect):
        busy, stalled = await connect(), []
        for _ in range(20):
            stalled.append(await connect())
            stalled[-1][1].write(WHOLE[:20])
            await ask(*busy)
        await ask(*await connect())
        assert len(listener.connections) <= 5
        await closed(stalled[0][0])

    against(ConnectionLimits(connections=5, request_s=60), scenario)
