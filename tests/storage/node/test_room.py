"""Whatever else is asked of the owner, a head that is full gets its room once the group has some."""

import asyncio

import pytest

from agent.storage.node import chores
from agent.storage.node.options import Allocation
from agent.storage.qsd import chain
from agent.storage.qsd.daemon import DaemonError
from agent.storage.qsd.images import CLUSTER
from testbed.waiting import eventually
from tests.storage.csi.rig import MIB, refusal
from tests.storage.node.rig import GROWTH, PAGE, read, write

pytestmark = pytest.mark.storage


async def overrun(device):
    """Cluster by cluster, so that not one is left."""
    with pytest.raises(OSError, match=r"Input/output|No space"):
        for offset in range(0, GROWTH.chunk, CLUSTER):
            await write(device, offset, b"a" * PAGE)


async def test_an_expansion_that_waits_for_room_does_not_keep_the_head_from_getting_it(open_rig):
    async with open_rig(capacity=32 * MIB) as rig:
        node = await rig.driver(allocation=Allocation.THIN, patience_seconds=0)
        volume = await rig.volume(size=64 * MIB)
        device = await node.open(volume)
        await rig.group.create("ballast", (await rig.group.capacity()).free)
        await overrun(device)
        # Past 1 GiB the image needs a new top table, and that needs room.
        await refusal(node.expand(volume, 2048 * MIB))

        await rig.group.remove("ballast", "test")

        await eventually(lambda: node.state_of(volume).extensions)
        await rig.keeper.until(lambda catalog: catalog.volume(volume).owner.size == 2048 * MIB)
        assert await node.expand(volume, 2048 * MIB) == 2048 * MIB
        await write(device, 2047 * MIB, b"b" * MIB)
        assert await read(device, 2047 * MIB, MIB) == b"b" * MIB


async def test_a_full_head_is_extended_before_a_snapshot_flushes_it(open_rig, monkeypatch):
    async with open_rig(patience_seconds=0.05) as rig:
        node, volume = await rig.driver(allocation=Allocation.THIN), await rig.volume(size=64 * MIB)
        device, head = await node.open(volume), (await rig.entry(volume)).head
        await node.stop()
        await overrun(device)
        assert "ABORTED" in await refusal(rig.snapshot("s", volume))
        switch = chain.open_chain

        async def needing_room(daemon, images):
            # As when a block of counts lies past the end, which takes a head of 8 GiB.
            if (await rig.group.volumes())[head] == GROWTH.chunk:
                raise DaemonError("No space left on device")
            await switch(daemon, images)

        monkeypatch.setattr(chain, "open_chain", needing_room)
        await node.start()

        async def frozen():
            return (await rig.entry(volume)).owner.chain[-1] != head

        await eventually(frozen)


async def over_hidden_data(rig, node):
    """A thin volume in use, whose head has more data of its own than the 20 MiB hidden beneath it."""
    volume = await rig.volume(size=200 * MIB)
    for offset, length in ((0, 20 * MIB), (100 * MIB, 28 * MIB)):
        await rig.group.extend((await rig.entry(volume)).head, length + GROWTH.chunk)
        await write(await node.open(volume), offset, b"a" * length)
        await node.close(volume)
        if not offset:
            await rig.call("delete_snapshot", snapshot_id=await rig.snapshot("old", volume))
    await node.open(volume)
    return volume


async def test_an_owner_takes_the_room_for_a_stream_beforehand_and_only_once(rig, monkeypatch):
    node = await rig.driver(allocation=Allocation.THIN)
    volume, rooms, stream = await over_hidden_data(rig, node), [], chores.stream
    before = await rig.room(volume)

    async def never_reported(*arguments):
        rooms.append(await rig.room(volume))
        await stream(*arguments)
        rooms.append(await rig.room(volume))
        await asyncio.Future()

    monkeypatch.setattr(chores, "stream", never_reported)
    await rig.janitor.drain()
    await eventually(lambda: len(rooms) == 2)
    await node.stop()
    await node.start()
    await eventually(lambda: len(rooms) == 4)

    assert rooms == [before + 24 * MIB] * 4


async def test_with_no_controller_to_call_it_off_a_stream_still_leaves_the_writer_its_room(
    rig, monkeypatch, caplog
):
    monkeypatch.setattr(chores, "RETRY_SECONDS", 0.1)
    node = await rig.driver(allocation=Allocation.THIN)
    volume = await over_hidden_data(rig, node)
    await node.stop()
    await rig.janitor.drain()
    await rig.group.create("ballast", (await rig.group.capacity()).free)

    await node.start()
    await eventually(lambda: "tidying the layers" in caplog.text)
    await write(node.target(volume), 150 * MIB, b"b" * MIB)

    await rig.group.remove("ballast", "test")
    await rig.keeper.until(lambda catalog: len(catalog.chain_of(volume)) == 1)
    assert await read(node.target(volume), 0, 20 * MIB) == b"a" * 20 * MIB
