"""What differs between the two kinds of volume group."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Protocol

from agent.storage.lun.group import Capacity, Lease
from agent.storage.lun.lvm import Lvm

# A tenant's volume has a dash where these have an underscore, so no name given to the group can reach them.
VOLUME_PREFIX = "gpuplane-"
CATALOG = "gpuplane_catalog"
MUTEX = "gpuplane_mutex"


class Backend(Protocol):
    """Names are LVM's, sizes whole extents, and a lease the whole host's. `lock` is passed on to programs."""

    @property
    def lvm(self) -> Lvm: ...

    @property
    def extent(self) -> int: ...

    async def capacity(self) -> Capacity: ...

    async def create(self, name: str, size: int, lock: int, tags: Sequence[str] = ()) -> None: ...

    async def extend(self, name: str, size: int, lock: int) -> None: ...

    async def shrink(self, name: str, size: int, lock: int) -> None: ...

    async def refresh(self, name: str, lock: int) -> None:
        """Bring an active device to the size that the metadata gives."""

    async def remove(self, name: str, lock: int) -> None:
        """It is active here, exclusively."""

    async def take(self, name: str, lease: Lease, lock: int) -> Path: ...

    async def release(self, name: str, lock: int) -> None: ...

    def device(self, name: str) -> Path | None:
        """None unless it is active here."""

    def mutex(self) -> AbstractAsyncContextManager[object]:
        """Held by one task of one host at a time, and freed if its process dies."""
