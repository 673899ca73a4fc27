"""The HAMi engine. It speaks to the kubelet through the DevicePlugin engine's endpoints."""

import asyncio
from collections.abc import Callable, Sequence

from agent.engines.device_plugin import DevicePluginEngine
from agent.engines.hami import contract
from agent.engines.hami.files import LIBRARY_MISSING, HamiFiles
from agent.engines.hami.sweeper import Sweeper
from agent.engines.injection import ContainerAllocation, Injector
from agent.engines.interface import Holder, Serving
from agent.engines.plugin import AllocationRefused, Unit, parts_of
from agent.hardware.interface import Gpu
from agent.obstacle import Obstacle
from gpuplane.api.hami import layout_problem
from gpuplane.api.node_state import Problem
from gpuplane.api.pool import Backend, PoolResource
from gpuplane.tasks import TaskScope


class HamiEngine:
    def __init__(
        self,
        endpoints: DevicePluginEngine,
        injector: Injector,
        files: HamiFiles | None,
        *,
        scope: TaskScope,
        on_change: Callable[[], None],
    ) -> None:
        """Without `files` the node has no library. `on_change` asks for a pass."""
        self._endpoints = endpoints
        self._injector = injector
        self._files = files
        self._scope = scope
        self._on_change = on_change
        self._watch: asyncio.Task[object] | None = None
        self._sweeper = Sweeper(files, endpoints.unmounted, scope=scope) if files else None
        if self._sweeper:
            self._sweeper.wake()
        endpoints.answer_for(Backend.HAMI, self._allocate)

    async def require_usable(self, gpu: Gpu, resource: PoolResource) -> None:
        if problem := layout_problem(resource):
            raise Obstacle(problem.reason, problem.message)
        if resource.mig_profile:
            return
        if self._files is None:
            raise Obstacle(
                LIBRARY_MISSING,
                "the agent has no path for HAMi-core's libvgpu.so; put the library on the node, and set "
                "the chart's agent.hami.library (--hami-library)",
            )
        await self._files.prepare()
        if not gpu.hardware.memory_mib:
            raise Obstacle(
                "MemoryUnknown", "NVML gives no size for its memory, so it has no shares; use another backend"
            )

    async def offer(self, servings: Sequence[Serving]) -> None:
        if self._watch and (self._watch.done() or not servings):
            self._watch.cancel()
            self._watch = None
        if self._files and not self._watch and any(map(_is_card, servings)):
            self._watch = self._scope.spawn(self._watch_library(self._files))
        await self._endpoints.offer(servings, Backend.HAMI)

    def narrow(self, servings: Sequence[Serving]) -> None:
        self._endpoints.narrow(servings, Backend.HAMI)

    def has_offered(self, serving: Serving) -> bool:
        return self._endpoints.has_offered(serving)

    def hindrance(self, serving: Serving) -> Problem | None:
        return self._endpoints.hindrance(serving)

    async def holders(self) -> list[Holder]:
        """The DevicePlugin engine lists ours with its own: they are in the same books."""
        return []

    async def close(self) -> None:
        if self._watch:
            self._watch.cancel()

    async def _watch_library(self, files: HamiFiles) -> None:
        await files.outdated()
        self._on_change()

    def _allocate(self, units: Sequence[Unit]) -> ContainerAllocation:
        units = sorted(units, key=lambda unit: contract.bus_order(unit.serving))
        parts = parts_of(units)
        given = self._injector.inject(parts)
        if not (self._files and self._sweeper and _is_card(units[0].serving)):
            return given
        if len(parts) > contract.MOST_GPUS:
            raise AllocationRefused(
                f"HAMi-core limits at most {contract.MOST_GPUS} GPUs in a container, not {len(parts)}"
            )
        self._sweeper.wake()
        try:
            files = self._files.create()
        except OSError as error:
            self._on_change()
            raise AllocationRefused(f"cannot make the container's files for HAMi-core: {error}") from error
        limits = contract.variables([unit.serving for unit in units])
        return given._replace(envs=given.envs | limits, mounts=contract.mounts(files))


def _is_card(serving: Serving) -> bool:
    return serving.partitions[0].start is None
