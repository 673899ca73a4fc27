"""Keeps a head's logical volume ahead of its writer."""

import logging
import time

from agent.storage.export.outlet import size_of
from agent.storage.export.plan import Plan
from agent.storage.lun.errors import NoSpace
from agent.storage.node.options import Allocation
from agent.storage.node.site import Site
from agent.storage.qsd import chain
from agent.storage.qsd.daemon import Daemon
from agent.storage.qsd.images import MIB, Image, full_size

log = logging.getLogger(__name__)

# Between tries on a full group, each of which runs LVM.
RETRY_SECONDS = 1.0


class Room:
    def __init__(self, site: Site, volume_id: str, plan: Plan) -> None:
        self._group = site.group
        self._growth = site.options.growth
        self._volume_id = volume_id
        allocation = site.options.allocation
        self._thin = plan.pauses_when_full if allocation is Allocation.AUTO else allocation is Allocation.THIN
        self._not_before = 0.0
        self.extensions = 0
        self.short = False
        """The head needs more room, and the group has none."""
        self.overrun = False
        """A write has gone past the end of the head, and cannot succeed yet."""

    async def reserve(self, head: Image, size: int) -> None:
        """Before a head is written to at that size. A writer that cannot be paused gets all its room."""
        if self._thin or size_of(head.device) >= full_size(size):
            return
        try:
            await self._group.extend(head.name, full_size(size))
        except NoSpace as error:
            raise NoSpace(
                f"volume {self._volume_id} is allocated in full on this node, which takes "
                f"{full_size(size) // MIB} MiB: {error}"
            ) from None

    async def keep_ahead(self, daemon: Daemon, head: Image, size: int) -> bool:
        """Extend the head as far as is due, and ask for an event when more is. Says whether it did either."""
        acted = False
        while True:
            room, filling = size_of(head.device), await chain.filling(daemon, head.name)
            self.overrun = filling.highest > room
            wanted = self._growth.wanted(size, room, filling.highest)
            if wanted > room:
                if not await self._extend(head, room, wanted):
                    break
            elif filling.threshold != (threshold := self._growth.threshold(size, room)):
                # The writer may pass it before it is set, so the loop looks once more.
                await chain.set_threshold(daemon, head.name, threshold)
            else:
                self.short = False
                break
            acted = True
        return acted

    async def _extend(self, head: Image, room: int, wanted: int) -> bool:
        if time.monotonic() < self._not_before:
            return False
        try:
            try:
                room = await self._group.extend(head.name, wanted)
            except NoSpace:
                if (free := (await self._group.capacity()).free) < self._group.extent:
                    raise
                room = await self._group.extend(head.name, min(wanted, room + free))
        except NoSpace as error:
            if not self.short:
                log.error("volume %s cannot grow, as the volume group is full: %s", self._volume_id, error)
            self.short, self._not_before = True, time.monotonic() + RETRY_SECONDS
            return False
        self.extensions += 1
        log.info("extended the head of volume %s to %d MiB", self._volume_id, room // MIB)
        return True
