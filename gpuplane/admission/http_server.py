"""HTTPS for the webhooks: small POSTs on kept connections, and no more.

aiohttp's server takes several times the CPU of a verdict to build a request and a response around it.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from ssl import SSLContext
from typing import NamedTuple, cast

from gpuplane.admission.http_reader import Refusal, Request, RequestReader
from gpuplane.process.options import Address
from gpuplane.process.status import FINISH_SECONDS, cannot_listen

log = logging.getLogger(__name__)

# Longer than Go's clients keep an idle connection, so that we never close one that the API server is
# just reusing.
IDLE_SECONDS = 3600.0
# A client that is refused in mid-request reads the answer only once it has sent the rest.
LINGER_SECONDS = 10.0

# Gives a status and a body: JSON with 200, else text. It may clear the request's `keep_alive`.
Handler = Callable[[Request], Awaitable[tuple[int, bytes]]]


class Limits(NamedTuple):
    body_bytes: int
    # From a request's first byte to its last.
    seconds: float


@lru_cache(maxsize=8)
def _head(status: int, keep_alive: bool, now: int) -> bytes:
    lines = [
        f"HTTP/1.1 {status} {HTTPStatus(status).phrase}",
        f"Date: {formatdate(now, usegmt=True)}",
        f"Connection: {'keep-alive' if keep_alive else 'close'}",
        f"Content-Type: {'application/json' if status == 200 else 'text/plain; charset=utf-8'}",
        *(["Allow: POST"] if status == 405 else []),
    ]
    return "\r\n".join(lines).encode()


class _Listener:
    def __init__(self, handler: Handler, limits: Limits) -> None:
        self.handler = handler
        self.limits = limits
        self.connections: dict[_Connection, asyncio.Task[None]] = {}
        self.stopping = False
        # One for all, as each read is parsed before the next. Without it, each would allocate 256 KiB.
        self.buffer = memoryview(bytearray(64 << 10))


class _Connection(asyncio.BufferedProtocol):
    """Its task answers the requests one by one, in their order."""

    def __init__(self, listener: _Listener) -> None:
        self._listener = listener
        self._loop = asyncio.get_running_loop()
        self._requests: deque[Request] = deque()
        self._reader = RequestReader(self._requests.append, listener.limits.body_bytes)
        self._wakeup = self._loop.create_future()
        self._lost = self._reading_paused = self._writing_paused = False
        self._used = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._idle_timer = self._loop.call_later(IDLE_SECONDS, self._close_if_idle)
        self._listener.connections[self] = self._loop.create_task(self._serve())

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._listener.buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._reader.feed(self._listener.buffer[:nbytes])
        # A client that sends without waiting for answers must not fill our memory.
        if len(self._requests) > 1 and not self._reading_paused:
            self._reading_paused = True
            self._transport.pause_reading()
        self.wake()

    def pause_writing(self) -> None:
        self._writing_paused = True

    def resume_writing(self) -> None:
        self._writing_paused = False
        self.wake()

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost = True
        if self._reader.partial:
            self._reader.refuse(Refusal(400, "the client left before its request was complete"))
        self.wake()

    def wake(self) -> None:
        if not self._wakeup.done():
            self._wakeup.set_result(None)

    def _woken(self) -> asyncio.Future[None]:
        self._wakeup = self._loop.create_future()
        return self._wakeup

    async def _serve(self) -> None:
        try:
            while request := await self._next_request():
                self._used = True
                await self._answer(request)
                if request.refusal:
                    await self._linger()
                if not request.keep_alive:
                    break
                while self._writing_paused and not self._lost:
                    await self._woken()
        finally:
            self._idle_timer.cancel()
            del self._listener.connections[self]
            self._transport.close()

    async def _next_request(self) -> Request | None:
        while not self._requests:
            if self._lost:
                return None
            if self._reading_paused:
                self._reading_paused = False
                self._transport.resume_reading()
            elif partial := self._reader.partial:
                await self._wait_for_more(partial)
            elif self._listener.stopping:
                return None
            else:
                await self._woken()
        return self._requests.popleft()

    async def _wait_for_more(self, request: Request) -> None:
        if request.waits_for_leave and request.method:
            request.waits_for_leave = False
            self._write(b"HTTP/1.1 100 Continue\r\n\r\n")
        limit = self._listener.limits.seconds
        if (left := request.began + limit - time.perf_counter()) <= 0:
            self._reader.refuse(Refusal(408, f"the request did not arrive within {limit:g} s"))
            return
        timer = self._loop.call_later(left, self.wake)
        try:
            await self._woken()
        finally:
            timer.cancel()

    async def _answer(self, request: Request) -> None:
        try:
            status, body = await self._listener.handler(request)
        except Exception:
            log.exception("a review failed", extra={"path": request.path})
            status, body = 500, b"the webhook failed; its log says why\n"
        head = _head(status, request.keep_alive, int(time.time()))
        sent = b"" if request.method == b"HEAD" else body
        self._write(b"%b\r\nContent-Length: %d\r\n\r\n%b" % (head, len(body), sent))

    def _write(self, data: bytes) -> None:
        if not self._lost:
            self._transport.write(data)

    async def _linger(self) -> None:
        if self._reading_paused and not self._lost:
            self._transport.resume_reading()
        with suppress(TimeoutError):
            async with asyncio.timeout(LINGER_SECONDS):
                while not (self._lost or self._listener.stopping):
                    await self._woken()

    def _close_if_idle(self) -> None:
        if self._used or self._reader.partial:
            self._used = False
            self._idle_timer = self._loop.call_later(IDLE_SECONDS, self._close_if_idle)
        else:
            self._transport.abort()


@asynccontextmanager
async def serving_https(
    handler: Handler, address: Address, tls: SSLContext, limits: Limits
) -> AsyncIterator[None]:
    """At its end, requests in flight get `FINISH_SECONDS`, those whose body is under way included."""
    listener = _Listener(handler, limits)
    try:
        server = await asyncio.get_running_loop().create_server(
            lambda: _Connection(listener), address.host, address.port, ssl=tls, backlog=1024
        )
    except (OSError, UnicodeError) as error:
        raise cannot_listen(address, error) from None
    log.info("listening on %s", Address(address.host, server.sockets[0].getsockname()[1]))
    try:
        yield
    finally:
        server.close()
        listener.stopping = True
        for connection in listener.connections:
            connection.wake()
        # Past the time, this cancels them.
        with suppress(TimeoutError):
            async with asyncio.timeout(FINISH_SECONDS):
                await asyncio.gather(*listener.connections.values())
