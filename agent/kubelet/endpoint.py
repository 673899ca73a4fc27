"""One plugin's gRPC server, for the length of one registration."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from typing import Any

import grpc

from agent.engines.plugin import AllocationRefused, DevicePlugin
from agent.kubelet.wire import deviceplugin_pb2 as messages
from agent.kubelet.wire import methods
from agent.rpc import server
from agent.rpc.methods import Method
from gpuplane.tasks import TaskScope

_Context = grpc.aio.ServicerContext[Any, Any]


class Endpoint:
    def __init__(self, plugin: DevicePlugin, *, on_allocate: Callable[[], None]) -> None:
        # Set once a ListAndWatch stream has opened, and once the last one has ended.
        self.watched = asyncio.Event()
        self.abandoned = asyncio.Event()
        self._plugin = plugin
        self._on_allocate = on_allocate
        self._closing = asyncio.Event()
        self._streams = 0

    @asynccontextmanager
    async def serving(self, socket: Path) -> AsyncIterator[None]:
        """Raises `OSError` if the socket cannot be bound."""
        behaviours: dict[Method, Any] = {
            methods.GET_OPTIONS: self._options,
            methods.LIST_AND_WATCH: self._list_and_watch,
            methods.PREFER: self._prefer,
            methods.ALLOCATE: self._allocate,
        }
        async with server.serving(socket, behaviours):
            try:
                yield
            finally:
                # A stream that ends in good order delivers its last list. One that is cut off may not.
                self._closing.set()

    async def _options(self, request: messages.Empty, context: _Context) -> messages.DevicePluginOptions:
        return messages.DevicePluginOptions(get_preferred_allocation_available=True)

    async def _list_and_watch(self, request: messages.Empty, context: _Context) -> None:
        self._streams += 1
        self.watched.set()
        try:
            async with TaskScope() as scope:
                scope.spawn(self._send_lists(context))
                await self._closing.wait()
        except grpc.aio.InternalError:
            pass  # The kubelet hung up during a write.
        finally:
            self._streams -= 1
            if not self._streams:
                self.abandoned.set()

    async def _send_lists(self, context: _Context) -> None:
        async with aclosing(self._plugin.list_and_watch()) as lists:
            async for devices in lists:
                answer = messages.ListAndWatchResponse()
                for unit, healthy, numa_node in devices:
                    device = answer.devices.add(
                        ID=unit, health=methods.HEALTHY if healthy else methods.UNHEALTHY
                    )
                    if numa_node is not None:
                        device.topology.nodes.add(ID=numa_node)
                await context.write(answer)

    async def _prefer(
        self, request: messages.PreferredAllocationRequest, context: _Context
    ) -> messages.PreferredAllocationResponse:
        answer = messages.PreferredAllocationResponse()
        for asked in request.container_requests:
            available, must_include = list(asked.available_deviceIDs), list(asked.must_include_deviceIDs)
            answer.container_responses.add(
                deviceIDs=self._plugin.prefer(available, must_include, asked.allocation_size)
            )
        return answer

    async def _allocate(
        self, request: messages.AllocateRequest, context: _Context
    ) -> messages.AllocateResponse:
        try:
            allocations = [self._plugin.allocate(list(c.devices_ids)) for c in request.container_requests]
        except AllocationRefused as refusal:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(refusal))
        self._on_allocate()
        answer = messages.AllocateResponse()
        for envs, cdi_devices, mounts in allocations:
            named = [messages.CDIDevice(name=name) for name in cdi_devices]
            mounted = [messages.Mount(**mount._asdict()) for mount in mounts]
            answer.container_responses.add(envs=envs, mounts=mounted, cdi_devices=named)
        return answer
