"""The device-plugin servicer for one resource, apart from how the kubelet reaches it."""

import asyncio
import logging
import re
from collections.abc import AsyncGenerator, Callable, Collection, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple, Protocol

from agent.engines import preference
from agent.engines.injection import ContainerAllocation, Injector, Part
from agent.engines.interface import Serving, pool_tag
from gpuplane.api.pool import Backend

log = logging.getLogger(__name__)


class PluginDevice(NamedTuple):
    id: str
    healthy: bool
    numa_node: int | None = None


class HeldDevices(NamedTuple):
    """One container's devices of one resource, as the kubelet's PodResources service lists them."""

    namespace: str
    pod: str
    resource_name: str
    ids: tuple[str, ...]


class CheckpointEntry(NamedTuple):
    """One container's devices of one resource, be it an ordinary init container."""

    pod_uid: str
    resource_name: str
    ids: tuple[str, ...]
    # What it mounts each time it starts, by its plugin's answer.
    host_paths: tuple[str, ...] = ()


class Checkpoint(NamedTuple):
    """The kubelet's books, as it last wrote them."""

    entries: tuple[CheckpointEntry, ...] = ()
    # The healthy ids of each resource.
    offered: Mapping[str, Collection[str]] = MappingProxyType({})
    # Differs from one write to the next.
    version: int = 0
    # Whether its checksum is right.
    intact: bool = True


class Unit(NamedTuple):
    """What is behind a device id."""

    serving: Serving
    part: Part
    healthy: bool


class AllocationRefused(Exception):
    pass


# Works out what one container gets. Raises `AllocationRefused`.
Answer = Callable[[Sequence[Unit]], ContainerAllocation]


class KubeletLink(Protocol):
    async def open(self, plugin: "DevicePlugin") -> None:
        """Give the plugin an endpoint, and keep it registered, across kubelet restarts too."""

    async def close(self, plugin: "DevicePlugin") -> None: ...

    async def held_devices(self) -> list[HeldDevices]:
        """At once, and so without init containers, or the Pods that a starting kubelet has yet to admit.

        Raises `OSError` if the kubelet does not answer.
        """

    async def checkpoint(self) -> Checkpoint:
        """Raises `OSError` if it cannot be read."""

    async def pod_names(self, uids: Collection[str]) -> dict[str, str]:
        """The namespace/name of those Pods that the node knows."""


def _units(serving: Serving) -> Iterator[tuple[str, Unit]]:
    """By device id: `<GPU UUID>_<pool tag>[_h][_m<placement>][_s<slice>]`, where `_h` marks HAMi's."""
    stem = f"{serving.gpu_uuid}_{pool_tag(serving.pool_uid)}{'_h' if serving.backend is Backend.HAMI else ''}"
    for partition in serving.partitions:
        name = stem if partition.start is None else f"{stem}_m{partition.start}"
        healthy = serving.healthy and partition.start not in serving.failed_starts
        unit = Unit(serving, Part(serving.gpu_uuid, partition), healthy)
        if serving.slices == 1:
            yield name, unit
        else:
            yield from ((f"{name}_s{index}", unit) for index in range(serving.slices))


def parts_of(units: Sequence[Unit]) -> list[Part]:
    return list(dict.fromkeys(unit.part for unit in units))


def parse_device_id(device_id: str) -> tuple[str, str]:
    """The GPU's UUID and the pool tag. NVIDIA's own ids, `<UUID>` and `<UUID>::<n>`, have no tag."""
    uuid, _, rest = device_id.partition("::")[0].partition("_")
    return uuid, rest.partition("_")[0]


def backend_in(device_id: str) -> Backend | None:
    """None for another plugin's id. It outlives the pool, which may be gone while its Pods run."""
    found = re.match(r"GPU-[^_]+_[0-9a-f]{8}(_h)?(_|$)", device_id)
    return found and (Backend.HAMI if found[1] else Backend.DEVICE_PLUGIN)


def placement_in(device_id: str) -> int | None:
    found = re.search(r"_m([0-9]{1,3})(_|$)", device_id)
    return int(found[1]) if found else None


class DevicePlugin:
    def __init__(
        self,
        resource_name: str,
        *,
        injector: Injector,
        on_sent: Callable[[], None],
        on_allocate: Callable[[Sequence[str]], None],
        answers: Mapping[Backend, Answer] = MappingProxyType({}),
    ) -> None:
        """`answers` has the backends whose containers get more than their GPUs."""
        self._injector = injector
        self._answers = answers
        self.resource_name = resource_name
        # What a kubelet last received.
        self.sent: tuple[Serving, ...] = ()
        # Why no kubelet is listening, once its link has given up on a quick return.
        self.trouble = ""
        self._servings: tuple[Serving, ...] = ()
        self._units: dict[str, Unit] = {}
        self._on_sent = on_sent
        self._on_allocate = on_allocate
        self._streams = 0
        # Counts the reasons to send a list.
        self._edition = 0
        self._waiters: list[asyncio.Future[None]] = []

    def update(self, servings: tuple[Serving, ...]) -> None:
        if servings != self._servings:
            self._servings = servings
            self._units = {name: unit for serving in servings for name, unit in _units(serving)}
            self.send_again()

    def send_again(self) -> None:
        self._edition += 1
        self._wake()

    @property
    def watched(self) -> bool:
        return self._streams > 0

    def set_trouble(self, trouble: str) -> None:
        """For the link to call. It holds until a kubelet has received a list."""
        if trouble != self.trouble:
            self.trouble = trouble
            self._on_sent()

    async def flushed(self) -> None:
        """Returns once the kubelet has the present list, or is not listening."""
        while self._streams and self.sent != self._servings:
            await self._change()

    async def list_and_watch(self) -> AsyncGenerator[list[PluginDevice], None]:
        self._streams += 1
        try:
            while True:
                servings, edition = self._servings, self._edition
                yield [
                    PluginDevice(name, unit.healthy, unit.serving.locality.numa_node)
                    for name, unit in self._units.items()
                ]
                self.sent, self.trouble = servings, ""
                self._wake()
                self._on_sent()
                while self._edition == edition:
                    await self._change()
        finally:
            self._streams -= 1
            self._wake()

    def prefer(self, available: Sequence[str], must_include: Sequence[str], size: int) -> list[str]:
        """For one container. Never raises, since on an error the kubelet would fail the Pod."""
        try:
            stock = preference.Stock(
                {n: (u.part.gpu_uuid, u.part.partition.start) for n, u in self._units.items() if u.healthy},
                {serving.gpu_uuid: serving.locality for serving in self._servings},
                any(serving.pack for serving in self._servings),
            )
            return preference.prefer(stock, available, must_include, size)
        except Exception:
            log.exception("no preference among the devices of %s; any will do", self.resource_name)
            return preference.any_valid(available, must_include, size)

    def allocate(self, ids: Sequence[str]) -> ContainerAllocation:
        """For one container. The kubelet's list may lag ours, so a withdrawn id is refused here."""
        for unit in ids:
            if unit not in self._units or not self._units[unit].healthy:
                raise AllocationRefused(f"{self.resource_name} no longer offers the device {unit}")
        units = [self._units[unit] for unit in ids]
        answer = self._answers.get(units[0].serving.backend) if units else None
        given = answer(units) if answer else self._injector.inject(parts_of(units))
        self._on_allocate(ids)
        return given

    def _change(self) -> asyncio.Future[None]:
        self._waiters.append(asyncio.get_running_loop().create_future())
        return self._waiters[-1]

    def _wake(self) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(None)
