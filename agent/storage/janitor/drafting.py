"""Makes the LVs of new layers, and fits those of finished ones."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from agent.storage.catalog import layers
from agent.storage.catalog.keeper import Keeper
from agent.storage.host import Host
from agent.storage.janitor.jobs import Job
from agent.storage.lun.group import Lease
from agent.storage.qsd.images import Image, format_layer, used_bytes


@asynccontextmanager
async def drafts(keeper: Keeper, job: Job, count: int) -> AsyncIterator[list[str]]:
    """Names for new LVs. Those that are not in the tree at the end are retired."""
    catalog = await keeper.change(lambda catalog: layers.draft(catalog, job.name, count))
    names = layers.drafts_of(catalog, job.name)
    try:
        yield names
    finally:
        await keeper.change(lambda catalog: layers.discard(catalog, names))


async def make_blank(host: Host, job: Job, name: str, *, size: int, room: int) -> Image:
    """The job keeps the exclusive lease."""
    await job.group.create(name, room)
    image = await job.take(name, Lease.EXCLUSIVE)
    await format_layer(host, image.device, size)
    return image


async def trim(host: Host, job: Job, name: str) -> None:
    """Free the room that a layer kept for growing, and give up its lease. Later it may be shared for good."""
    image = await job.take(name, Lease.EXCLUSIVE)
    try:
        await job.group.shrink(name, await used_bytes(host, image.device), job.name)
    finally:
        await job.group.deactivate(name, job.name)
