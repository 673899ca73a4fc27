"""A loopback proxy in front of the test's own API server, for faults that it does not produce on request."""

import asyncio
import ssl
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import aiohttp
from aiohttp import web

from gpuplane.tasks import forever

_PASSED_ON = ("Accept", "Authorization", "Content-Type", "Retry-After")


@dataclass(eq=False)
class Call:
    method: str
    path: str
    query: dict
    at: float
    status: int = 0
    answer: bytearray = field(default_factory=bytearray)
    # The connection stays open, and the answer goes no further.
    silent: bool = False
    task: asyncio.Task | None = None

    def lists(self, plural):
        return self.method == "GET" and self.path.endswith(f"/{plural}") and "watch" not in self.query

    def watches(self, plural):
        return self.path.endswith(f"/{plural}") and "watch" in self.query


class Proxy:
    def __init__(self, upstream, session):
        self.calls = []
        # Awaited with each call. It may change the call, hold it back, or return an answer of its own.
        self.intercept = None
        self._upstream, self._session = upstream, session

    @classmethod
    @asynccontextmanager
    async def before(cls, plane):
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        plane.authority.issue_cert("127.0.0.1").configure_cert(tls)
        connector = aiohttp.TCPConnector(ssl=plane.tls, limit=0)
        async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session:
            proxy = cls(plane.url, session)
            runner = web.ServerRunner(web.Server(proxy._handle), shutdown_timeout=0.1)
            await runner.setup()
            await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
            proxy.url = f"https://127.0.0.1:{runner.addresses[0][1]}"
            try:
                yield proxy
            finally:
                for call in proxy.calls:
                    call.task.cancel()
                await runner.cleanup()

    def watches(self, plural):
        return [call for call in self.calls if call.watches(plural)]

    def lists(self, plural):
        return [call for call in self.calls if call.lists(plural)]

    async def _handle(self, request):
        call = Call(request.method, request.path, dict(request.query), asyncio.get_running_loop().time())
        call.task = asyncio.current_task()
        self.calls.append(call)
        response = web.StreamResponse()
        # Either side may go away at any time.
        with suppress(ConnectionError, aiohttp.ClientError):
            body = await request.read()
            if self.intercept and (own := await self.intercept(call)) is not None:
                call.status = own.status
                return own
            async with self._session.request(
                call.method,
                self._upstream + call.path,
                params=call.query,
                data=body or None,
                headers=_passed_on(request.headers),
            ) as answer:
                call.status = answer.status
                response = web.StreamResponse(status=answer.status, headers=_passed_on(answer.headers))
                await response.prepare(request)
                async for chunk in answer.content.iter_any():
                    call.answer += chunk
                    if not call.silent:
                        await response.write(chunk)
            if call.silent:
                await forever()
        return response


def _passed_on(headers):
    return {name: headers[name] for name in _PASSED_ON if name in headers}
