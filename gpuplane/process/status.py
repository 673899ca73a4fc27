"""/metrics, /healthz and /readyz."""

import asyncio
import logging
import os
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress

from aiohttp import web
from aiohttp.http import HttpProcessingError
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from gpuplane.process.options import Address

log = logging.getLogger(__name__)

# Says what is wrong, or returns None.
Check = Callable[[], str | None]
Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

# How long requests in flight get to finish when a server stops.
FINISH_SECONDS = 10.0


class StartError(Exception):
    """The process cannot work with what it was given. The message names the cause."""


def _without_a_clients_traceback(record: logging.LogRecord) -> bool:
    """aiohttp logs a request that is not HTTP as it would a bug of ours."""
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, HttpProcessingError | web.RequestPayloadError):
        log.warning("refused a request that is not valid HTTP: %s", type(error).__name__)
        return False
    return True


_server_log = logging.getLogger("aiohttp.server")
_server_log.addFilter(_without_a_clients_traceback)


def cannot_listen(address: Address, error: Exception) -> StartError:
    """Not in the event loop's own words, which would repeat the address."""
    number = None if isinstance(error, socket.gaierror) else getattr(error, "errno", None)
    return StartError(f"cannot listen on {address}: {os.strerror(number) if number else error}")


@asynccontextmanager
async def serving(handler: Handler, address: Address) -> AsyncIterator[None]:
    in_flight = 0
    idle = asyncio.Event()

    async def counted(request: web.BaseRequest) -> web.StreamResponse:
        nonlocal in_flight
        in_flight += 1
        idle.clear()
        try:
            return await handler(request)
        finally:
            in_flight -= 1
            if not in_flight:
                idle.set()

    # Kept alive for longer than Go's clients keep an idle connection, so that we never close one that
    # Prometheus is just reusing.
    server = web.Server(counted, access_log=None, keepalive_timeout=3600, auto_decompress=False)
    runner = web.ServerRunner(server, shutdown_timeout=1)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, address.host, address.port, backlog=1024).start()
        except (OSError, UnicodeError) as error:
            raise cannot_listen(address, error) from None
        log.info("listening on %s", Address(address.host, runner.addresses[0][1]))
        yield
    finally:
        for site in runner.sites:
            await site.stop()
        # aiohttp's own shutdown stops reading at once, and so would starve a request whose body is under way.
        if in_flight:
            with suppress(TimeoutError):
                async with asyncio.timeout(FINISH_SECONDS):
                    await idle.wait()
        await runner.cleanup()


class _Computed(Collector):
    def __init__(self, metrics: Callable[[], Iterable[Metric]]) -> None:
        self._metrics = metrics

    def collect(self) -> Iterable[Metric]:
        return self._metrics()


class Status:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self._readiness: list[Check] = []
        self._liveness: list[Check] = []
        self._before_scrape: list[Callable[[], Awaitable[None]]] = []

    def ready_unless(self, check: Check) -> None:
        """A process is not ready until it has added one."""
        self._readiness.append(check)

    def alive_unless(self, check: Check) -> None:
        """For what only a restart can mend."""
        self._liveness.append(check)

    def collect(self, metrics: Callable[[], Iterable[Metric]]) -> None:
        """Metrics that are worked out at each scrape, and cost nothing in between."""
        self.registry.register(_Computed(metrics))

    def before_scrape(self, refresh: Callable[[], Awaitable[None]]) -> None:
        self._before_scrape.append(refresh)

    async def handle(self, request: web.BaseRequest) -> web.Response:
        if request.path == "/metrics":
            for refresh in self._before_scrape:
                await refresh()
            body = generate_latest(self.registry)
            return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})
        if request.path == "/healthz":
            return _verdict(self._liveness)
        if request.path == "/readyz":
            return _verdict([*self._liveness, *(self._readiness or [lambda: "starting"])])
        return web.Response(status=404, text="the paths are /metrics, /healthz and /readyz\n")


def _verdict(checks: Iterable[Check]) -> web.Response:
    problems = [problem for check in checks if (problem := check())]
    return web.Response(status=503 if problems else 200, text="\n".join(problems or ["ok"]) + "\n")
