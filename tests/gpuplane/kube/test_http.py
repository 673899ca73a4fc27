"""What a real API server does not do on request: a loopback server that misbehaves."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from gpuplane.api.core import NAMESPACE
from gpuplane.kube.errors import ApiError, Gone, Unreachable
from gpuplane.kube.http import HttpTransport
from gpuplane.kube.transport import Request
from gpuplane.tasks import forever
from simulator.live.programs import free_port

pytestmark = pytest.mark.sockets

GET, WATCH = Request("get", NAMESPACE, name="a"), Request("watch", NAMESPACE)
EVENT = b'{"type":"ADDED","object":{"metadata":{"name":"a"}}}\n'


@asynccontextmanager
async def transport_to(handler, **options):
    runner = web.ServerRunner(web.Server(handler, handler_cancellation=True))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    transport = HttpTransport(f"http://127.0.0.1:{runner.addresses[0][1]}", **options)
    try:
        yield transport
    finally:
        await transport.close()
        await runner.cleanup()


def streaming(*chunks):
    async def handler(request):
        response = web.StreamResponse()
        await response.prepare(request)
        for chunk in chunks:
            await (chunk.wait() if isinstance(chunk, asyncio.Event) else response.write(chunk))
        await forever()

    return handler


async def test_a_silent_watch_ends_at_its_idle_deadline():
    async with transport_to(streaming(), watch_idle_seconds=0.1) as transport:
        assert [batch async for batch in transport.watch(WATCH)] == []


async def test_events_split_across_chunks_arrive_whole_and_before_an_error():
    first_seen, seen = asyncio.Event(), []
    error = b'{"type":"ERROR","object":{"code":410,"reason":"Expired","message":"too old"}}\n'
    async with transport_to(streaming(EVENT + EVENT[:20], first_seen, EVENT[20:] + error)) as transport:
        with pytest.raises(Gone, match="too old"):
            async for batch in transport.watch(WATCH):
                seen += [(type, bytes(raw)) for type, raw in batch]
                first_seen.set()
    assert seen == [("ADDED", b'{"metadata":{"name":"a"}}')] * 2


async def test_a_proxys_refusal_keeps_its_code_text_and_wait():
    async def handler(_):
        return web.Response(status=429, text="<h1>slow down</h1>", headers={"Retry-After": "3"})

    async with transport_to(handler) as transport:
        with pytest.raises(ApiError, match="slow down") as refusal:
            await transport.send(GET)
    assert (refusal.value.code, refusal.value.retry_after) == (429, 3)


async def test_a_name_stays_one_path_segment_and_headers_are_fresh():
    async def handler(request):
        return web.Response(text=f"{request.raw_path} {request.headers['Authorization']}")

    tokens = iter(["old", "new"])
    async with transport_to(handler, headers=lambda: {"Authorization": next(tokens)}) as transport:
        await transport.send(GET)
        assert (
            await transport.send(Request("get", NAMESPACE, name="../a?b"))
            == b"/api/v1/namespaces/..%2Fa%3Fb new"
        )


async def test_a_closed_port_is_unreachable():
    transport = HttpTransport(f"http://127.0.0.1:{free_port()}")
    with pytest.raises(Unreachable, match="no answer from"):
        await transport.send(GET)
    await transport.close()
