"""How much of the volume group a fold may take. Writers come first."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from agent.storage.catalog.model import Catalog, Volume
from agent.storage.lun.group import VolumeGroup
from agent.storage.qsd.growth import Growth
from agent.storage.qsd.images import full_size

# One for the step that a writer may be taking, and one for the time that a fold needs to give way.
RESERVED_STEPS = 2


@dataclass(frozen=True)
class Room:
    free: int
    # Kept for the volumes that are in use.
    reserved: int
    extent: int
    # Of each LV.
    sizes: Mapping[str, int]

    @classmethod
    async def measure(cls, group: VolumeGroup, catalog: Catalog, growth: Growth) -> Self:
        # In this order, so that a head that grows meanwhile is not thought to need the room that it took.
        free = (await group.capacity()).free
        sizes = await group.volumes()
        reserved = sum(
            min(RESERVED_STEPS * growth.chunk, _growth_left(volume, sizes))
            for volume in catalog.volumes.values()
            if volume.attachments or volume.owner
        )
        return cls(free, reserved, group.extent, sizes)

    def allows(self, more: int) -> bool:
        return more <= 0 or -(-more // self.extent) * self.extent <= self.free - self.reserved

    @property
    def is_short(self) -> bool:
        """Writers have used up half of what was kept for them."""
        return self.free < self.reserved // RESERVED_STEPS

    def growth_left(self, volume: Volume) -> int:
        return _growth_left(volume, self.sizes)


def _growth_left(volume: Volume, sizes: Mapping[str, int]) -> int:
    return max(0, full_size(volume.size) - sizes.get(volume.head, 0))
