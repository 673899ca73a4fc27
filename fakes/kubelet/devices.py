"""The kubelet's device manager. To an agent it is a `KubeletLink` that calls its servicers directly."""

import asyncio
import random
from collections.abc import AsyncGenerator, Callable, Collection, Iterable, Sequence
from contextlib import aclosing
from typing import NamedTuple, Protocol

from agent.engines.injection import ContainerAllocation, Mount
from agent.engines.plugin import AllocationRefused, Checkpoint, CheckpointEntry, HeldDevices, PluginDevice
from gpuplane.tasks import TaskScope, forever

# How long a plugin takes to notice that a restarted kubelet has deleted its socket.
REREGISTER_SECONDS = 1.0
# How long a restarted kubelet takes to learn of its Pods.
READMIT_SECONDS = 0.5
# How long the kubelet keeps the capacity of a plugin that has gone.
GRACE_SECONDS = 300.0


class Plugin(Protocol):
    """An agent's `DevicePlugin` itself, or one that is behind a socket."""

    resource_name: str

    def list_and_watch(self) -> AsyncGenerator[list[PluginDevice], None]: ...

    def prefer(self, available: Sequence[str], must_include: Sequence[str], size: int) -> list[str]: ...

    def allocate(self, ids: Sequence[str]) -> ContainerAllocation: ...


class Grant(NamedTuple):
    """The devices of one resource that one container got."""

    resource: str
    ids: tuple[str, ...]
    envs: dict[str, str]
    # An ordinary init container, whose devices the containers after it may use again.
    init: bool
    cdi_devices: tuple[str, ...] = ()
    mounts: tuple[Mount, ...] = ()


class Booking(NamedTuple):
    namespace: str
    pod: str
    grants: list[Grant]


class DeviceManager:
    """Like the real one, it books each resource apart, and cannot tell that two offer the same GPU."""

    def __init__(self, scope: TaskScope, *, rng: random.Random, on_change: Callable[[], None]) -> None:
        # By resource, then by id: whether the device is healthy.
        self.devices: dict[str, dict[str, bool]] = {}
        # By resource, then by id.
        self.numa_nodes: dict[str, dict[str, int | None]] = {}
        # By Pod UID: the Pods that have not ended.
        self.bookings: dict[str, Booking] = {}
        # By Pod UID: what a restart calls, for the Pods that it may fail.
        self.readmissions: dict[str, Callable[[], None]] = {}
        self.registrations = 0
        self.answering = True
        # Why the checkpoint cannot be read. Its next write mends it.
        self.checkpoint_damage = ""
        self.on_checkpoint: Callable[[], None] | None = None
        # The Pods that it remembers, ended ones too; and those, with the devices, as it last wrote them.
        self._remembered: dict[str, Booking] = {}
        self._written: tuple[dict[str, Booking], dict[str, dict[str, bool]]] = {}, {}
        self._writes = 0
        self._readmitted_at = 0.0
        self._stopped = False
        self._expiries: dict[str, asyncio.TimerHandle] = {}
        # Resources that stay in `devices`, empty, only because the Node goes on showing them.
        self._forgotten: set[str] = set()
        self._scope = scope
        self._rng = rng
        self._on_change = on_change
        self._endpoints: dict[str, tuple[Plugin, asyncio.Task[object]]] = {}

    async def open(self, plugin: Plugin) -> None:
        self._connect(plugin, delay=0)

    async def close(self, plugin: Plugin) -> None:
        resource = plugin.resource_name
        if resource in self._endpoints and self._endpoints[resource][0] is plugin:
            self._endpoints.pop(resource)[1].cancel()
            self._lose(resource)

    async def held_devices(self) -> list[HeldDevices]:
        if not self.answering:
            raise ConnectionRefusedError("the PodResources socket does not answer")
        if asyncio.get_running_loop().time() < self._readmitted_at:
            return []
        self._forget_ended()
        # PodResources leaves out ordinary init containers.
        return [
            HeldDevices(booking.namespace, booking.pod, grant.resource, grant.ids)
            for booking in self.bookings.values()
            for grant in booking.grants
            if not grant.init
        ]

    def admitted(self) -> list[Booking]:
        """The Pods that PodResources lists, with devices or without."""
        return [] if asyncio.get_running_loop().time() < self._readmitted_at else list(self.bookings.values())

    async def checkpoint(self) -> Checkpoint:
        if self.checkpoint_damage:
            raise OSError(self.checkpoint_damage)
        return self.last_written()

    async def pod_names(self, uids: Collection[str]) -> dict[str, str]:
        known = {**self._written[0], **self.bookings}
        return {uid: f"{known[uid].namespace}/{known[uid].pod}" for uid in uids if uid in known}

    def last_written(self) -> Checkpoint:
        bookings, devices = self._written
        return Checkpoint(
            tuple(
                CheckpointEntry(uid, g.resource, g.ids, tuple(mount.host_path for mount in g.mounts))
                for uid, b in bookings.items()
                for g in b.grants
            ),
            {resource: [unit for unit in units if units[unit]] for resource, units in devices.items()},
            self._writes,
        )

    def serving(self) -> list[str]:
        return list(self._endpoints)

    def stop(self) -> None:
        """Until `restart`, it hears no plugin and answers no call."""
        self._stopped, self.answering = True, False
        for _, listener in self._endpoints.values():
            listener.cancel()

    def restart(self) -> None:
        if self._stopped:
            self._stopped, self.answering = False, True
        for plugin, _ in list(self._endpoints.values()):
            self._connect(plugin, delay=REREGISTER_SECONDS)
        self.start_over()

    def start_over(self) -> None:
        """A kubelet that starts knows its resources by name alone, and admits its Pods again."""
        self._remembered = self._written[0]
        if self._remembered:
            self._readmitted_at = asyncio.get_running_loop().time() + READMIT_SECONDS
        if self.devices:
            self.devices.update({resource: {} for resource in self.devices})
            self._on_change()
        for resource, expiry in self._expiries.items():
            expiry.cancel()
            self._begin_grace(resource)
        for readmit in list(self.readmissions.values()):
            readmit()

    def lose_books(self) -> None:
        """As on a start without a readable checkpoint: containers run on, and their devices seem free."""
        for booking in self.bookings.values():
            booking.grants.clear()
        self._remembered, self._written = {}, ({}, {})

    def manages(self, resource: str) -> bool:
        """The real one admits a Pod that asks for any other resource, and gives it nothing."""
        return resource in self.devices and resource not in self._forgotten

    def allocate(self, booking: Booking, resource: str, count: int, *, init: bool) -> Grant:
        """Raises `AllocationRefused`, on which the real kubelet fails the Pod."""
        mine = [grant for grant in booking.grants if grant.resource == resource]
        reusable = _ids(g for g in mine if g.init).keys() - _ids(g for g in mine if not g.init).keys()
        booked = _ids(g for other in self.bookings.values() for g in other.grants if g.resource == resource)
        free = [
            unit for unit, healthy in self.devices.get(resource, {}).items() if healthy and unit not in booked
        ]
        self._forget_ended()
        if (there := len(reusable) + len(free)) < count or resource not in self._endpoints:
            raise AllocationRefused(f"requested {count} of {resource}, and {min(there, count)} are available")
        plugin = self._endpoints[resource][0]
        ids = self._choose(plugin, sorted(reusable)[:count], free, count)
        given = plugin.allocate(ids)
        grant = Grant(resource, ids, given.envs, init, given.cdi_devices, given.mounts)
        booking.grants.append(grant)
        self._write_checkpoint()
        return grant

    def _choose(self, plugin: Plugin, reused: list[str], free: list[str], count: int) -> tuple[str, ...]:
        """The real one takes what is free of the plugin's answer, and the rest from an unordered set."""
        if len(reused) == count:
            return tuple(reused)
        left = dict.fromkeys(free, True)
        preferred = [unit for unit in plugin.prefer([*free, *reused], reused, count) if left.pop(unit, False)]
        ids = [*reused, *preferred][:count]
        if len(ids) < count:
            ids += self._rng.sample(list(left), count - len(ids))
        return tuple(ids)

    def _forget_ended(self) -> None:
        """Only a PodResources call or an allocation does this, and neither writes the checkpoint for it."""
        self._remembered = dict(self.bookings)

    def _write_checkpoint(self) -> None:
        self._remembered = {**self._remembered, **self.bookings}
        self._written = self._remembered, {r: units for r, units in self.devices.items() if self.manages(r)}
        self._writes += 1
        self.checkpoint_damage = ""
        if self.on_checkpoint:
            self.on_checkpoint()

    def _connect(self, plugin: Plugin, *, delay: float) -> None:
        if previous := self._endpoints.get(plugin.resource_name):
            previous[1].cancel()
        self._endpoints[plugin.resource_name] = plugin, self._scope.spawn(self._listen(plugin, delay))

    async def _listen(self, plugin: Plugin, delay: float) -> None:
        await (forever() if self._stopped else asyncio.sleep(delay))
        self.registrations += 1
        resource = plugin.resource_name
        if expiry := self._expiries.pop(resource, None):
            expiry.cancel()
        self._forgotten.discard(resource)
        async with aclosing(plugin.list_and_watch()) as stream:
            async for devices in stream:
                self.devices[resource] = {device.id: device.healthy for device in devices}
                self.numa_nodes[resource] = {device.id: device.numa_node for device in devices}
                self._write_checkpoint()
                self._on_change()
        await self.close(plugin)

    def _lose(self, resource: str) -> None:
        """Without its plugin, a resource keeps its capacity, but none of it is allocatable."""
        self.devices[resource] = dict.fromkeys(self.devices.get(resource, ()), False)
        if resource not in self._expiries:
            self._begin_grace(resource)
        self._on_change()

    def _begin_grace(self, resource: str) -> None:
        self._expiries[resource] = asyncio.get_running_loop().call_later(GRACE_SECONDS, self._drop, resource)

    def _drop(self, resource: str) -> None:
        """Its capacity goes to 0, and its name out of the checkpoint. Its Pods keep their devices."""
        del self._expiries[resource]
        self.devices[resource] = {}
        self._forgotten.add(resource)
        self._write_checkpoint()
        self._on_change()


def _ids(grants: Iterable[Grant]) -> dict[str, None]:
    return {unit: None for grant in grants for unit in grant.ids}
