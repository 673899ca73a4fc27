"""What lies between the components and the API server while a scenario has faults of either."""

import asyncio
import random
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from fakes.apiserver.server import MemoryTransport
from gpuplane.kube.errors import ApiError, Unreachable, api_error
from gpuplane.kube.informer import Informer
from gpuplane.kube.transport import RawEvent, Request
from simulator.scenario.fault_format import Component, FaultEntry, FaultKind

READS = ("get", "list", "watch")


def strikes(entry: FaultEntry, component: Component) -> bool:
    return not entry.components or component in entry.components


class Network:
    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        # The faults of the API server that are in force.
        self.weather: list[FaultEntry] = []
        self.links: list[Link] = []
        # Tasks whose list or watch has failed, or not begun, and that do not yet watch again.
        self._behind: dict[asyncio.Task[Any], str] = {}

    def wire(self, component: Component, transport: MemoryTransport) -> "Link":
        return Link(self, component, transport)

    def note(self, what: str | None) -> None:
        """What the calling task has lost sight of, or None once it watches."""
        if task := asyncio.current_task():
            if what:
                self._behind[task] = what
            else:
                self._behind.pop(task, None)

    def still_behind(self) -> str:
        while self._behind:
            task, what = next(iter(self._behind.items()))
            if not task.done():
                return what
            del self._behind[task]
        return ""


class Link:
    """A `Transport` that is as good as the one behind it, until a fault says otherwise."""

    def __init__(self, network: Network, component: Component, inner: MemoryTransport) -> None:
        self.component = component
        self._network = network
        self._inner = inner
        network.links.append(self)

    def drop_watches(self) -> None:
        self._inner.disconnect()
        self._inner.reconnect()

    async def send(self, request: Request) -> bytes:
        if request.verb == "list" and _in_informer():
            self._fall_behind(request)
        if not self._network.weather:
            return await self._inner.send(request)
        await self._travel()
        answer_lost = self._refuse(request)
        try:
            answer = await self._inner.send(request)
        except ApiError:
            await self._travel()
            raise
        await self._travel()
        if answer_lost:
            raise Unreachable("the connection broke before the answer came")
        return answer

    async def stream(self, request: Request) -> AsyncGenerator[bytes, None]:
        yield await self.send(request)

    async def watch(self, request: Request) -> AsyncGenerator[list[RawEvent], None]:
        try:
            await self._travel()
            self._refuse(request)
            self._network.note(None)
            async with aclosing(self._inner.watch(request)) as batches:
                async for batch in batches:
                    await self._travel()
                    yield batch
        except ApiError:
            self._fall_behind(request)
            raise

    def _fall_behind(self, request: Request) -> None:
        self._network.note(f"a {self.component} does not watch {request.kind.plural}")

    def _faults(self) -> list[FaultEntry]:
        return [entry for entry in self._network.weather if strikes(entry, self.component)]

    async def _travel(self) -> None:
        """One way, which is half of the latency."""
        if latency := sum(entry.latency for entry in self._faults() if entry.kind is FaultKind.API_LATENCY):
            await asyncio.sleep(latency * self._network.rng.uniform(0.25, 0.75))

    def _refuse(self, request: Request) -> bool:
        """Raises what a fault makes of the request. Returns whether it is to land with its answer lost."""
        rng, answer_lost = self._network.rng, False
        for entry in self._faults():
            if entry.kind is FaultKind.WATCH_DROP and request.verb == "watch":
                raise api_error(503, "ServiceUnavailable", "the server takes no watches")
            if entry.kind is FaultKind.API_THROTTLING and rng.random() < entry.share:
                # Priority and Fairness keeps a share of the server for leader election.
                if request.kind.plural != "leases":
                    raise api_error(
                        429, "TooManyRequests", "too many requests", retry_after=entry.retry_after
                    )
            elif entry.kind is FaultKind.API_ERRORS and rng.random() < entry.share:
                if not (entry.lost_answers and request.verb not in READS):
                    raise _failure(rng)
                answer_lost = True
        return answer_lost


def _in_informer() -> bool:
    """Anyone else lists once, and no watch follows."""
    task = asyncio.current_task()
    return task is not None and getattr(task.get_coro(), "cr_code", None) is Informer.run.__code__


def _failure(rng: random.Random) -> ApiError:
    return rng.choice(
        (
            api_error(500, "InternalError", "etcd did not answer in time"),
            api_error(503, "ServiceUnavailable", "the server is shutting down"),
            Unreachable("the connection was refused"),
        )
    )
