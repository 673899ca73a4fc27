"""Between them, these take a volume through every operation. Each ends with everything deleted."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from agent.storage.qsd.images import MIB
from testbed.waiting import eventually
from tests.storage.sweep.world import Disk

SIZE = 64 * MIB


class Story(NamedTuple):
    tell: Callable
    nodes: tuple[str, ...] = ("a",)
    allocation: str = "thin"


async def verify_from_the_lun(caller, claim, disk):
    """Of a volume that is closed: a new daemon has nothing of it in a cache."""
    disk.path = await caller.open(claim)
    disk.verify()
    await caller.close(claim)


async def block_volume(world):
    a = world.a
    claim = await world.do("create", a.create("disk", SIZE, block=True))
    disk = Disk(await world.do("attach, stage and publish", a.open(claim)))
    free = await a.free()

    async def has_grown():
        return await a.free() < free

    async with world.operation("extend ahead of the writer"):
        await asyncio.to_thread(disk.write, 5 * MIB)
        await eventually(has_grown)
    async with disk.busy():
        await world.do("expand", a.expand(claim, 2 * SIZE))
    with disk.path.open("rb") as device:
        assert device.seek(0, os.SEEK_END) == 2 * SIZE
    disk.write()
    await world.do("unpublish, unstage and detach", a.close(claim))
    await verify_from_the_lun(a, claim, disk)
    await world.do("delete", a.delete(claim))


async def file_system(world):
    a = world.a
    claim = await a.create("files", SIZE)
    disk = Disk(await world.do("format and mount", a.open(claim)) / "file")
    disk.path.write_bytes(disk.contents)
    disk.write()
    await world.do("unmount", a.close(claim))
    await world.do("mount again", a.open(claim))
    disk.verify()
    await a.close(claim)
    await a.delete(claim)


async def snapshots(world):
    a = world.a
    claim = replace(await a.create("disk", SIZE, block=True), single_node=True)
    disk = Disk(await a.open(claim))
    async with disk.busy():
        disk.write()
        first = await world.do("snapshot", a.snapshot("first", claim))
        disk.write()
        second, as_snapshotted = await a.snapshot("second", claim), Disk(None, disk.contents)
        disk.write()
        restored = await world.do("restore", a.create("restored", SIZE, block=True, snapshot=second))
        await world.do("delete a snapshot, and merge two layers", a.delete_snapshot(first))
        await verify_from_the_lun(a, restored, as_snapshotted)
        await a.delete(restored)
        await world.do("delete a snapshot, and stream it into a live head", a.delete_snapshot(second))
    await a.close(claim)
    await verify_from_the_lun(a, claim, disk)
    await a.delete(claim)


async def clones(world):
    a = world.a
    claim = await a.create("disk", SIZE, block=True)
    disk = Disk(await a.open(claim))
    async with disk.busy():
        disk.write()
        clone = await world.do("clone", a.create("clone", SIZE, block=True, clone=claim.id))
    as_cloned = Disk(None, disk.contents)
    disk.write()
    disk.verify()
    await a.close(claim)
    await world.do("delete a clone's source, and stream into an idle head", a.delete(claim))
    await verify_from_the_lun(a, clone, as_cloned)
    await a.delete(clone)


async def migration(world):
    a, b = world.a, world.b
    claim = await a.create("disk", SIZE, block=True)
    disk = Disk(await a.open(claim))
    disk.write()
    async with disk.busy():
        second = await world.do("attach to a second node", b.open(claim))
    disk.path = second
    disk.verify()
    disk.write()

    async def has_moved():
        owner = (await world.catalog()).volume(claim.id).owner
        return owner and owner.node == b.node_name

    async with disk.busy(), world.operation("hand over"):
        await a.close(claim)
        await eventually(has_moved)
    disk.write()
    await b.close(claim)
    await verify_from_the_lun(a, claim, disk)
    await a.delete(claim)


STORIES = {
    "block": Story(block_volume),
    # mkfs would outrun so small a step, and nothing here can pause it.
    "filesystem": Story(file_system, allocation="full"),
    "snapshots": Story(snapshots),
    "clones": Story(clones),
    "migration": Story(migration, nodes=("a", "b")),
}
