"""Strikes out an owner whose leases have expired. Nothing else says that a node is dead."""

import logging

from agent.storage.catalog import owning
from agent.storage.catalog.keeper import Keeper
from agent.storage.catalog.model import Catalog, Volume
from agent.storage.janitor.jobs import Jobs
from agent.storage.lun.errors import HeldElsewhere, NoSuchVolume
from agent.storage.lun.group import Lease

log = logging.getLogger(__name__)


def is_awaited(catalog: Catalog, volume: Volume) -> bool:
    """Whether the volume has an owner with something left to do."""
    owner = volume.owner
    return owner is not None and (
        owner.chain != catalog.chain(volume.head)
        or bool(volume.absorb)
        or owner.node not in volume.attachments
    )


async def evict_if_dead(keeper: Keeper, jobs: Jobs, volume: Volume) -> None:
    if (owner := volume.owner) is None:
        return

    def evict(catalog: Catalog) -> Catalog:
        now = catalog.volumes.get(volume.id)
        same = now and (now.head, now.owner) == (volume.head, owner)
        return owning.release(catalog, volume.id, owner.node) if same else catalog

    async with jobs.start() as job:
        try:
            # The old head first. A living owner gives that up only once it has the new one, so it is never
            # kept from either.
            if owner.chain[-1] != volume.head:
                await job.take(owner.chain[-1], Lease.SHARED)
            await job.take(volume.head, Lease.EXCLUSIVE)
        except (HeldElsewhere, NoSuchVolume):
            return
        await keeper.change(evict)
        log.info("node %s no longer holds the lease of volume %s", owner.node, volume.id)
