"""The DevicePlugin backend: one endpoint for each pool that has a GPU on this node, HAMi's included."""

import asyncio
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from itertools import chain

from agent.engines.holders import Holders
from agent.engines.injection import Injector
from agent.engines.interface import KUBELET_UNAVAILABLE, Holder, Serving
from agent.engines.plugin import Answer, DevicePlugin, KubeletLink
from agent.hardware.interface import Gpu
from agent.obstacle import Obstacle
from gpuplane.api.node_state import Problem
from gpuplane.api.pool import Backend, PoolResource
from gpuplane.tasks import run_together

FAREWELL_SECONDS = 2.0
# An endpoint that only makes the kubelet write stays from one look at a draining GPU to the next.
LINGER_SECONDS = 5.0
# Its resource, where the node knows of no pool's. The Node shows it from then on, with a capacity of 0.
SPARE_RESOURCE = "agent.gpu.deckhouse.io/none"

_REMEDY = "check that it runs, and that --kubelet-dir is its root directory"


class DevicePluginEngine:
    def __init__(
        self,
        link: KubeletLink,
        injector: Injector,
        *,
        on_offered: Callable[[], None],
        is_foreign: Callable[[str], bool] = lambda _: False,
    ) -> None:
        """`is_foreign` tells the resources that another engine serves, and that no endpoint may claim."""
        self._is_foreign = is_foreign
        self._injector = injector
        self._answers: dict[Backend, Answer] = {}
        self._servings: dict[Backend, Sequence[Serving]] = {}
        # By resource, which a pool that is created again takes to another backend.
        self._wanted: dict[str, list[Serving]] = {}
        self._link = link
        self._on_offered = on_offered
        self._plugins: dict[str, DevicePlugin] = {}
        # An endpoint leaves in a task of its own, so that a kubelet that is slow to read delays no other.
        self._leaving: dict[str, asyncio.Task[None]] = {}
        self._lingering = "", 0.0
        self._holders = Holders(link, send_list=self._send_list)

    def answer_for(self, backend: Backend, answer: Answer) -> None:
        """For an engine that offers through this one, and gives a container more than its GPUs."""
        self._answers[backend] = answer

    async def require_usable(self, gpu: Gpu, resource: PoolResource) -> None:
        """It needs only the kubelet, whose absence is a `hindrance`."""

    async def offer(self, servings: Sequence[Serving], backend: Backend = Backend.DEVICE_PLUGIN) -> None:
        self.narrow(servings, backend)
        await self._open_missing()

    def narrow(self, servings: Sequence[Serving], backend: Backend = Backend.DEVICE_PLUGIN) -> None:
        if not (servings or self._servings.get(backend)):
            return
        self._servings[backend] = servings
        self._wanted = {}
        for serving in chain.from_iterable(self._servings.values()):
            self._wanted.setdefault(serving.resource_name, []).append(serving)
        for resource, plugin in self._plugins.items():
            plugin.update(tuple(self._wanted.get(resource, ())))
        self._dismiss_unwanted()

    def has_offered(self, serving: Serving) -> bool:
        plugin = self._plugins.get(serving.resource_name)
        return plugin is not None and serving in plugin.sent

    def hindrance(self, serving: Serving) -> Problem | None:
        plugin = self._plugins.get(serving.resource_name)
        if plugin is None or not plugin.trouble:
            return None
        return Problem(
            KUBELET_UNAVAILABLE, f"the kubelet takes no registration ({plugin.trouble}); {_REMEDY}"
        )

    async def holders(self) -> list[Holder]:
        try:
            return await self._holders.find()
        except OSError as error:
            raise Obstacle(
                KUBELET_UNAVAILABLE, f"the kubelet does not say which GPUs are held ({error}); {_REMEDY}"
            ) from error

    async def unmounted(self, host_paths: Collection[str]) -> list[str]:
        return await self._holders.unmounted(host_paths)

    async def close(self) -> None:
        for task in self._leaving.values():
            task.cancel()
        plugins, self._plugins, self._leaving = self._plugins, {}, {}
        await run_together(*map(self._close, plugins.values()))

    async def _close(self, plugin: DevicePlugin) -> None:
        try:
            if plugin.resource_name not in self._wanted:
                await _farewell(plugin)
        finally:
            await self._link.close(plugin)

    async def _open_missing(self) -> None:
        # What is wanted is read afresh at each turn: `narrow` may have run meanwhile.
        while missing := [r for r in self._wanted if r not in self._plugins and r not in self._leaving]:
            await self._open(missing[0])

    async def _open(self, resource: str) -> None:
        plugin = self._plugins[resource] = DevicePlugin(
            resource,
            injector=self._injector,
            on_sent=self._on_offered,
            on_allocate=self._holders.note_allocation,
            answers=self._answers,
        )
        plugin.update(tuple(self._wanted.get(resource, ())))
        self._holders.note_plugin(resource)
        await self._link.open(plugin)

    def _dismiss_unwanted(self) -> None:
        for resource, plugin in self._plugins.items():
            if resource not in self._wanted and resource not in self._leaving:
                self._leaving[resource] = asyncio.create_task(self._leave(plugin))

    async def _leave(self, plugin: DevicePlugin) -> None:
        resource, loop = plugin.resource_name, asyncio.get_running_loop()
        while True:
            await _farewell(plugin)
            if self._lingering[0] != resource or (rest := self._lingering[1] - loop.time()) < 0.001:
                break
            await asyncio.sleep(rest)
        if resource not in self._wanted:
            del self._plugins[resource]
            await self._link.close(plugin)
        # Only now may the resource get a new endpoint, or the kubelet would tidy that up with the old one.
        if self._leaving.pop(resource, None):
            await self._open_missing()

    async def _send_list(self, resource: str) -> None:
        """Any endpoint will do. Where none works, one is opened that offers nothing."""
        plugin = min(self._plugins.values(), key=lambda p: (not p.watched, bool(p.trouble)), default=None)
        if plugin and not plugin.trouble:
            resource = plugin.resource_name
        elif not resource or resource in self._plugins or self._is_foreign(resource):
            resource = SPARE_RESOURCE
        self._lingering = resource, asyncio.get_running_loop().time() + LINGER_SECONDS
        if resource in self._plugins:
            self._plugins[resource].send_again()
            return
        if leaving := self._leaving.get(resource):
            await asyncio.shield(leaving)
        if resource not in self._plugins:
            await self._open(resource)
            self._dismiss_unwanted()


async def _farewell(plugin: DevicePlugin) -> None:
    """Without an empty list first, the kubelet would show the old capacity for five minutes."""
    with suppress(TimeoutError):
        async with asyncio.timeout(FAREWELL_SECONDS):
            await plugin.flushed()
