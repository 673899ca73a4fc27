"""A volume group, as one host sees it."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Protocol


class Lease(StrEnum):
    SHARED = "shared"
    EXCLUSIVE = "exclusive"


@dataclass(frozen=True)
class Capacity:
    total: int
    free: int


class VolumeGroup(Protocol):
    """Our logical volumes; the catalog's own and anybody else's are out of sight and out of reach.

    Every call can be repeated, also after a kill part way. Sizes are bytes, rounded up to whole extents. A
    name is up to 64 of `a-z`, `0-9` and `-`. A holder is any string that says who on this host uses a volume.
    """

    @property
    def extent(self) -> int: ...

    async def volumes(self) -> dict[str, int]:
        """The size of each, by name."""

    async def capacity(self) -> Capacity: ...

    async def create(self, name: str, size: int) -> int:
        """Make it, inactive, and return its size. One that exists is left as it is. Raises NoSpace."""

    async def extend(self, name: str, size: int) -> int:
        """Grow it to at least `size`, and return its size, which an active device has by then.

        Raises NoSpace, and HeldElsewhere if its lease is shared or another host's.
        """

    async def shrink(self, name: str, size: int, holder: str) -> int:
        """Take the exclusive lease, zero and free whatever lies beyond `size`, and return the new size."""

    async def activate(self, name: str, lease: Lease, holder: str) -> Path:
        """Take the lease, or convert the holder's, and return the block device. Never waits for a lease.

        Raises HeldElsewhere, leaving the holder what it had. A lease outlasts the driver, but not the host.
        """

    async def deactivate(self, name: str, holder: str) -> None:
        """Give up the holder's lease, if any. The last holder on a host must first close the device."""

    async def held(self, holder: str) -> dict[str, Lease]:
        """What the holder has, or was taking or giving up when it was killed. Runs no program."""

    async def holders(self) -> set[str]:
        """All on this host for whom `held` is not empty."""

    async def remove(self, name: str, holder: str) -> None:
        """Zero it, then free its extents. Raises HeldElsewhere while anyone else holds it."""
