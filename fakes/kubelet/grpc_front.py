"""The fake kubelet's sockets, so that its device manager can face an agent that speaks gRPC.

Admission is one step for the device manager, so `Allocate` blocks its event loop. An agent must therefore be
in another process or thread, unless `DeviceManager.allocate` is itself called from a thread.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self, TypeVar

import grpc
import msgspec

from agent.engines.injection import ContainerAllocation, Mount
from agent.engines.plugin import AllocationRefused, HeldDevices, PluginDevice
from agent.kubelet import checkpoint
from agent.kubelet.directory import POD_LOGS, KubeletDirectory
from agent.kubelet.wire import deviceplugin_pb2 as messages
from agent.kubelet.wire import methods, podresources_pb2
from agent.rpc.methods import CHANNEL_OPTIONS, Method, address, handlers
from fakes.kubelet.devices import Booking, DeviceManager

T = TypeVar("T")

CALL_SECONDS = 10.0


class _RemotePlugin:
    """Raises `grpc.RpcError` if nothing answers at the socket."""

    def __init__(self, resource_name: str, socket: Path) -> None:
        self.resource_name = resource_name
        self.channel = grpc.insecure_channel(address(socket), CHANNEL_OPTIONS)
        try:
            self._options = methods.GET_OPTIONS.on(self.channel)(messages.Empty(), timeout=CALL_SECONDS)
        except grpc.RpcError:
            self.channel.close()
            raise

    async def list_and_watch(self) -> AsyncGenerator[list[PluginDevice], None]:
        loop, reader = asyncio.get_running_loop(), ThreadPoolExecutor(1)
        try:
            stream = methods.LIST_AND_WATCH.on(self.channel)(messages.Empty())
            while answer := await loop.run_in_executor(reader, next, stream, None):
                yield [
                    PluginDevice(
                        d.ID, d.health == methods.HEALTHY, next((n.ID for n in d.topology.nodes), None)
                    )
                    for d in answer.devices
                ]
        except grpc.RpcError:
            return
        finally:
            self.channel.close()
            reader.shutdown(wait=False)

    def prefer(self, available: Sequence[str], must_include: Sequence[str], size: int) -> list[str]:
        if not self._options.get_preferred_allocation_available:
            return []
        request = messages.PreferredAllocationRequest()
        request.container_requests.add(
            available_deviceIDs=available, must_include_deviceIDs=must_include, allocation_size=size
        )
        return list(self._for_container(methods.PREFER, request).deviceIDs)

    def allocate(self, ids: Sequence[str]) -> ContainerAllocation:
        request = messages.AllocateRequest(
            container_requests=[messages.ContainerAllocateRequest(devices_ids=ids)]
        )
        given = self._for_container(methods.ALLOCATE, request)
        return ContainerAllocation(
            dict(given.envs),
            tuple(device.name for device in given.cdi_devices),
            tuple(Mount(m.container_path, m.host_path, m.read_only) for m in given.mounts),
        )

    def _for_container(self, method: Method, request: object) -> Any:
        try:
            return method.on(self.channel)(request, timeout=CALL_SECONDS).container_responses[0]
        except grpc.RpcError as error:
            raise AllocationRefused(f"{error.code().name}: {error.details()}") from error


class GrpcFront:
    """`async with GrpcFront(kubelet.devices, root)` serves in `root`, which is an agent's --kubelet-dir.

    The Pods' log folders are below `root` too, as if it were the node's `/`.
    """

    def __init__(self, devices: DeviceManager, root: Path) -> None:
        self.directory = KubeletDirectory(root, host_root=root)
        self._devices = devices
        self._has_run = False
        self._loop = asyncio.get_running_loop()
        self._servers: list[grpc.Server] = []
        self._plugins: dict[str, _RemotePlugin] = {}

    async def __aenter__(self) -> Self:
        await self.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def start(self, *, delete_sockets: bool = True) -> None:
        """Like the real kubelet, it first deletes every socket in the plugin directory."""
        if self._has_run and not self._checkpoint_is_sound():
            self._devices.lose_books()
        self._has_run = True
        self._devices.start_over()
        self._devices.on_checkpoint = self._write_checkpoint
        directory = self.directory
        if delete_sockets:
            for path in filter(Path.is_socket, list(directory.plugins.glob("*"))):
                path.unlink(missing_ok=True)
        self._listen(directory.pod_resources, methods.LIST_POD_RESOURCES, self._list)
        self._listen(directory.registration, methods.REGISTER, self._register)

    async def stop(self) -> None:
        """Its bookings stay, as the real checkpoint does."""
        self._devices.on_checkpoint = None
        while self._servers:
            await asyncio.to_thread(self._servers.pop().stop(None).wait)
        for resource in list(self._plugins):
            await self.drop(resource)

    async def restart(self, *, delete_sockets: bool = True) -> None:
        await self.stop()
        await self.start(delete_sockets=delete_sockets)

    async def drop(self, resource: str) -> None:
        """Hang up on one plugin, and never call it again unless it registers."""
        if plugin := self._plugins.pop(resource, None):
            await self._devices.close(plugin)
            plugin.channel.close()

    def _checkpoint_is_sound(self) -> bool:
        try:
            return checkpoint.read(self.directory).intact
        except OSError:
            return False

    def _write_checkpoint(self) -> None:
        written, entries = self._devices.last_written(), []
        for index, (uid, resource, ids, host_paths) in enumerate(written.entries):
            answer = messages.ContainerAllocateResponse(
                mounts=[messages.Mount(host_path=path) for path in host_paths]
            )
            entries.append(
                checkpoint.Entry(
                    uid, f"c{index}", resource, self._by_numa_node(resource, ids), answer.SerializeToString()
                )
            )
        for uid, pod in list(self._devices.bookings.items()):
            logs = self.directory.host_root / POD_LOGS.relative_to("/")
            (logs / f"{pod.namespace}_{pod.pod}_{uid}").mkdir(parents=True, exist_ok=True)
        books = checkpoint.Books(entries or None, {r: list(units) for r, units in written.offered.items()})
        draft = self.directory.plugins / f".{written.version}"
        draft.write_bytes(msgspec.json.encode(checkpoint.File(books, checkpoint.checksum(books))))
        draft.replace(self.directory.checkpoint)

    def _by_numa_node(self, resource: str, ids: Sequence[str]) -> dict[int, list[str]]:
        groups: dict[int, list[str]] = {}
        for unit in ids:
            node = self._devices.numa_nodes.get(resource, {}).get(unit)
            groups.setdefault(-1 if node is None else node, []).append(unit)
        return groups

    def _listen(self, socket: Path, method: Method, behaviour: Callable[..., Any]) -> None:
        socket.parent.mkdir(parents=True, exist_ok=True)
        server = grpc.server(ThreadPoolExecutor(4), handlers({method: behaviour}))
        server.add_insecure_port(address(socket))
        server.start()
        self._servers.append(server)

    def _on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(CALL_SECONDS)

    def _register(self, request: messages.RegisterRequest, context: grpc.ServicerContext) -> messages.Empty:
        if request.version != methods.VERSION:
            context.abort(grpc.StatusCode.UNKNOWN, f"the API version {request.version!r} is not supported")
        domain, slash, _ = request.resource_name.partition("/")
        if not slash or domain.endswith("kubernetes.io"):
            context.abort(grpc.StatusCode.UNKNOWN, f"{request.resource_name!r} is no extended resource")
        try:
            plugin = _RemotePlugin(request.resource_name, self.directory.plugins / request.endpoint)
        except grpc.RpcError:
            context.abort(grpc.StatusCode.UNKNOWN, f"no plugin answers at {request.endpoint}")
        self._on_loop(self._adopt(plugin))
        return messages.Empty()

    async def _adopt(self, plugin: _RemotePlugin) -> None:
        if not self._servers:  # It stopped while it was dialling.
            plugin.channel.close()
            return
        await self.drop(plugin.resource_name)
        self._plugins[plugin.resource_name] = plugin
        await self._devices.open(plugin)

    async def _pods(self) -> tuple[list[HeldDevices], list[Booking]]:
        return await self._devices.held_devices(), self._devices.admitted()

    def _list(
        self, request: podresources_pb2.ListPodResourcesRequest, context: grpc.ServicerContext
    ) -> podresources_pb2.ListPodResourcesResponse:
        try:
            held, admitted = self._on_loop(self._pods())
        except OSError as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, str(error))
        answer = podresources_pb2.ListPodResourcesResponse()
        pods: dict[tuple[str, str], podresources_pb2.PodResources] = {}
        for namespace, name, _ in admitted:
            pods[namespace, name] = answer.pod_resources.add(name=name, namespace=namespace)
        for namespace, name, resource, ids in held:
            container = pods[namespace, name].containers.add()
            for node, units in self._by_numa_node(resource, ids).items():
                listed = container.devices.add(resource_name=resource, device_ids=units)
                if node >= 0:
                    listed.topology.nodes.add(ID=node)
        return answer
