"""What every controller is given, and the writes that several of them make."""

from dataclasses import dataclass
from typing import Any

from gpuplane.api.device import GPU_DEVICE, Device, DeviceStatus
from gpuplane.api.pool import Pool, PoolRef
from gpuplane.controllers.cache import Cache
from gpuplane.controllers.settings import ControllerSettings
from gpuplane.kube.client import Client
from gpuplane.kube.events import EventRecorder


@dataclass(frozen=True)
class Context:
    """Each write names the version it was based on, so a stale or deposed leader undoes nothing."""

    client: Client
    cache: Cache
    events: EventRecorder
    settings: ControllerSettings

    async def patch_device(self, device: Device, **metadata: dict[str, Any]) -> Device:
        written = await self.client.patch_unchanged(GPU_DEVICE, device.metadata, {"metadata": metadata})
        return self.cache.devices.remember(written)

    async def write_device_status(self, device: Device, status: DeviceStatus) -> None:
        status = status.with_state()
        if status != device.status:
            metadata = {"resourceVersion": device.metadata.resource_version}
            manifest = GPU_DEVICE.manifest(device.metadata.name, metadata=metadata, status=status)
            self.cache.devices.remember(await self.client.update(GPU_DEVICE, manifest, subresource="status"))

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
        return min(20.0, 1 + self.cache.members(pool_ref).total() / 500)
