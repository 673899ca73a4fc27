"""What the owner of a volume does: it makes the layers that its daemon has open follow the catalog."""

import logging
from collections.abc import Callable

from agent.storage.catalog import owning
from agent.storage.catalog.model import Catalog, Link, Volume
from agent.storage.export.plan import Plan
from agent.storage.lun.errors import NoSpace
from agent.storage.node.chores import Chores
from agent.storage.node.flushing import follow_cache
from agent.storage.node.leases import Leases
from agent.storage.node.room import Room
from agent.storage.node.site import Site
from agent.storage.qsd import chain, exports
from agent.storage.qsd.daemon import Daemon
from agent.storage.qsd.images import Image

log = logging.getLogger(__name__)


class Ownership:
    def __init__(self, site: Site, volume_id: str, plan: Plan, wake: Callable[[], None]) -> None:
        self._site = site
        self._volume_id = volume_id
        self.leases = Leases(site, volume_id)
        self.room = Room(site, volume_id, plan)
        self.chores = Chores(site, volume_id, self.leases, wake)
        # What the daemon has open. Empty while that is not known.
        self.images: list[Image] = []

    async def claim(self, catalog: Catalog) -> Catalog:
        """Before any layer is opened. Raises HeldElsewhere for as long as another node has the lease."""
        volume, node = catalog.volume(self._volume_id), self._site.options.name
        try:
            names = _names(await self.leases.take(catalog))
            return await self._site.keeper.change(lambda now: owning.claim(now, volume.id, node, names))
        except Exception:
            if not is_owner(volume, node):
                await self.leases.give_up_exclusive()
            raise

    def follows(self, catalog: Catalog) -> bool:
        return _names(self.images) == catalog.chain_of(self._volume_id)

    async def switch(self, daemon: Daemon, catalog: Catalog) -> None:
        """To the catalog's chain. This takes a snapshot, and lets go of layers that have been merged."""
        if self.follows(catalog):
            return
        volume = catalog.volume(self._volume_id)
        images = await self.leases.take(catalog, in_use=self.images)
        if volume.owner and volume.owner.chain[-1] != volume.head:
            await self.room.reserve(images[-1], volume.size)
        await self.chores.stop_stream(daemon)
        self.images = []
        await chain.open_chain(daemon, images)
        await self.leases.give_up(keep=_names(images))
        self.images = images

    async def keep_ahead(self, daemon: Daemon, size: int) -> bool:
        heads = self.images[-1:] or await chain.writable_layers(daemon)
        acted = any([await self.room.keep_ahead(daemon, head, size) for head in heads])
        for head in heads:
            await follow_cache(self._site.host, daemon, head)
        return acted

    async def resize(self, daemon: Daemon, size: int) -> None:
        if self.room.overrun:
            raise NoSpace(f"volume {self._volume_id} cannot be expanded while it waits for room")
        await self.room.reserve(self.images[-1], size)
        await self.chores.stop_stream(daemon)
        await exports.stop_serving_all(daemon)
        await chain.resize(daemon, size)

    async def report(self, size: int, link: Link | None) -> None:
        node, names = self._site.options.name, _names(self.images)

        def rule(catalog: Catalog) -> Catalog:
            catalog = owning.applied(catalog, self._volume_id, node, names, size)
            return owning.set_link(catalog, self._volume_id, node, link)

        await self._site.keeper.change(rule)

    async def release(self) -> None:
        """Once the daemon is dead. A second node is waiting, and needs only the first two steps."""
        node = self._site.options.name
        await self.leases.give_up_exclusive()
        await self._site.keeper.change(lambda catalog: owning.release(catalog, self._volume_id, node))
        await self.leases.give_up()


def is_owner(volume: Volume, node: str) -> bool:
    return volume.owner is not None and volume.owner.node == node


def _names(images: list[Image]) -> tuple[str, ...]:
    return tuple(image.name for image in images)
