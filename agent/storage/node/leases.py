"""The leases by which a node owns a volume: the head's alone, and a share in each frozen layer's."""

from collections.abc import Collection, Sequence
from contextlib import suppress

from agent.storage.catalog.model import Catalog
from agent.storage.errors import Stale
from agent.storage.lun.errors import HeldElsewhere, NoSuchVolume
from agent.storage.lun.group import Lease
from agent.storage.node.site import Site
from agent.storage.qsd.images import Image


class Leases:
    def __init__(self, site: Site, volume_id: str) -> None:
        self._site = site
        self._volume_id = volume_id
        self.holder = f"node-{volume_id}"

    async def take(self, catalog: Catalog, *, in_use: Sequence[Image] = ()) -> list[Image]:
        """Those of the volume's chain, from the bottom up. Raises HeldElsewhere, and keeps what it got.

        Layers that are in use are not asked for again, which would wait for one that is being trimmed.
        """
        group, chain = self._site.group, catalog.chain_of(self._volume_id)
        owner, held = catalog.volume(self._volume_id).owner, await self._site.group.held(self.holder)
        # First the one that the owner is writing to, so that a living owner is never kept from a new head.
        first = [owner.chain[-1]] if owner and owner.chain[-1] in chain else []
        devices = {image.name: image.device for image in in_use}
        for layer in [*first, *reversed(chain)]:
            if layer in devices:
                continue
            # A head that has just been frozen stays exclusive until it has been trimmed.
            lease = Lease.EXCLUSIVE if layer == chain[-1] else held.get(layer, Lease.SHARED)
            devices[layer] = await group.activate(layer, lease, self.holder)
        # Only a layer that is still in the tree once it is leased is sure not to have been wiped.
        if (await self._site.keeper.read()).chain_of(self._volume_id) != chain:
            raise Stale(f"the layers of volume {self._volume_id} have changed")
        return [Image(layer, devices[layer]) for layer in chain]

    async def share(self, frozen: Sequence[str]) -> None:
        """For a second node: with these in hand, the pause of a handover does not grow with the chain."""
        held = await self._site.group.held(self.holder)
        await self.give_up(keep=frozen)
        for layer in frozen:
            if layer not in held:
                with suppress(HeldElsewhere, NoSuchVolume):
                    await self._site.group.activate(layer, Lease.SHARED, self.holder)

    async def exclusive(self) -> list[str]:
        held = await self._site.group.held(self.holder)
        return [layer for layer, lease in held.items() if lease is Lease.EXCLUSIVE]

    async def give_up_exclusive(self) -> None:
        for layer in await self.exclusive():
            await self._site.group.deactivate(layer, self.holder)

    async def give_up(self, *, keep: Collection[str] = ()) -> None:
        for layer in await self._site.group.held(self.holder):
            if layer not in keep:
                await self._site.group.deactivate(layer, self.holder)
