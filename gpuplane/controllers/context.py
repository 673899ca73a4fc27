"""What every controller is given, and the writes that several of them make."""

from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from gpuplane.api.device import GPU_DEVICE, Device, DeviceStatus
from gpuplane.api.model import Model
from gpuplane.api.pool import Pool, PoolRef
from gpuplane.controllers.cache import Cache
from gpuplane.controllers.settings import ControllerSettings
from gpuplane.controllers.sharing import share_parts
from gpuplane.controllers.support import Support
from gpuplane.kube.client import Client
from gpuplane.kube.events import EventRecorder
from gpuplane.kube.informer import Handler


class _Version(Model, frozen=True):
    resource_version: str


class _Receipt(Model, frozen=True):
    metadata: _Version


_DEVICE_RECEIPT = GPU_DEVICE.view(_Receipt)


@dataclass(frozen=True)
class Context:
    """Each write names the version it was based on, so a stale or deposed leader undoes nothing."""

    client: Client
    cache: Cache
    events: EventRecorder
    settings: ControllerSettings
    support: Support = field(default_factory=Support)

    async def patch_device(self, device: Device, **metadata: dict[str, Any]) -> Device:
        written = await self.client.patch_unchanged(GPU_DEVICE, device.metadata, {"metadata": metadata})
        return self.remember_device(written)

    def remember_device(self, written: Device) -> Device:
        share_parts(written)
        return self.cache.devices.remember(written)

    async def write_device_status(
        self, device: Device, status: DeviceStatus, *, unheard_by: Handler[Device] | None = None
    ) -> None:
        """`status` has its `state` set, and differs from the device's."""
        metadata = device.metadata
        manifest = {
            "apiVersion": GPU_DEVICE.api_version,
            "kind": GPU_DEVICE.name,
            "metadata": {"name": metadata.name, "resourceVersion": metadata.resource_version},
            "status": status,
        }
        receipt = await self.client.update(_DEVICE_RECEIPT, manifest, subresource="status")
        # It was written on that very version, so the rest of the answer is known, and shares our memory.
        metadata = replace(metadata, resource_version=receipt.metadata.resource_version)
        self.cache.devices.remember(Device(metadata, status), unheard_by=unheard_by)

    async def patch_pool_status(self, pool: Pool, **status: object) -> None:
        ref = pool.ref
        written = await self.client.patch_unchanged(
            ref.kind, pool.metadata, {"status": status}, subresource="status"
        )
        self.cache.pools.informer_of(ref).remember(written)

    def pool_status_delay(self, pool_ref: PoolRef) -> float:
        """How long to gather changes to a pool's status.

        Every agent of a pool hears each write, so the larger the pool, the fewer it gets.
        """
        return min(20.0, 1 + sum(self.cache.members(pool_ref).values()) / 500)
