"""What the owner does while a volume is in use, and what becomes of that when something dies."""

import pytest

from agent.storage.lun.group import Lease
from agent.storage.node.options import Allocation
from agent.storage.qsd import daemon
from agent.storage.qsd.images import full_size
from testbed.storage.scratch import leftovers
from testbed.waiting import eventually
from tests.storage.csi.rig import BLOCK, MIB, SHARED_BLOCK, mount, refusal
from tests.storage.node.rig import GROWTH, PAGE, SIZE, Writer, read, write

pytestmark = pytest.mark.storage


@pytest.mark.parametrize("use", [BLOCK, SHARED_BLOCK], ids=["fuse", "anchored"])
async def test_snapshots_are_taken_and_merged_under_a_writer(rig, use):
    node, volume = await rig.driver(), await rig.volume()
    device = await node.open(volume, use)
    await write(device, 8 * MIB, b"1" * MIB)
    async with Writer(device) as writer:
        first = await rig.snapshot("first", volume)
        await write(device, 8 * MIB, b"2" * PAGE)
        await writer.goes_on()
        second = await rig.snapshot("second", volume)
        await write(device, 8 * MIB, b"3" * PAGE)
        copy = await rig.volume("copy", snapshot=first)
        assert await read(await node.open(copy), 8 * MIB, MIB) == b"1" * MIB
        await node.close(copy)

        await rig.call("delete_volume", volume_id=copy)
        for snapshot in (first, second):
            await rig.call("delete_snapshot", snapshot_id=snapshot)

        async def merged():
            await rig.janitor.drain()
            return len(await rig.group.volumes()) == 1

        await eventually(merged)
        await writer.goes_on()
    await node.close(volume)
    device = await node.open(volume)
    await writer.verify(device)
    assert await read(device, 8 * MIB, MIB) == b"3" * PAGE + b"1" * (MIB - PAGE)


async def test_a_writer_that_cannot_be_paused_gets_all_its_room_and_a_frozen_layer_gives_it_back(rig):
    node, volume = await rig.driver(), await rig.volume()
    await write(await node.open(volume), 0, b"x" * SIZE)
    assert await rig.room(volume) >= full_size(SIZE)

    await rig.snapshot("full", volume)
    almost_empty = (await rig.entry(volume)).head
    await rig.snapshot("empty", volume)

    async def shared():
        return (await node.lun.group.held(f"node-{volume}"))[almost_empty] is Lease.SHARED

    await eventually(shared)
    assert (await rig.group.volumes())[almost_empty] == rig.group.extent
    assert await rig.room(volume) >= full_size(SIZE)
    assert await read(node.target(volume), 0, SIZE) == b"x" * SIZE


async def test_a_thin_volume_grows_ahead_of_its_writer_and_survives_a_full_group(open_rig):
    async with open_rig(capacity=48 * MIB) as rig:
        node, volume = await rig.driver(allocation=Allocation.THIN), await rig.volume(size=64 * MIB)
        device = await node.open(volume)
        assert await rig.room(volume) == GROWTH.chunk
        await rig.group.create("ballast", 28 * MIB)

        await write(device, 0, b"a" * 4 * MIB)
        await eventually(lambda: node.state_of(volume).extensions)
        await write(device, 4 * MIB, b"b" * 11 * MIB)
        await eventually(lambda: node.state_of(volume).short_of_room)
        assert await rig.room(volume) == 20 * MIB
        # Here nothing can pause the writer. The guests' tests show the pause.
        with pytest.raises(OSError, match=r"Input/output|No space"):
            await write(device, 15 * MIB, b"c" * 8 * MIB)
        await eventually(lambda: node.state_of(volume).paused)
        assert "the volume group is full" in (await node.stats(volume)).volume_condition.message

        await rig.group.remove("ballast", "test")
        await eventually(lambda: not node.state_of(volume).short_of_room)
        await write(device, 15 * MIB, b"c" * 8 * MIB)
        await node.close(volume)
        assert (
            await read(await node.open(volume), 0, 23 * MIB)
            == b"a" * 4 * MIB + b"b" * 11 * MIB + b"c" * 8 * MIB
        )


async def test_a_snapshot_without_room_waits_and_the_writer_goes_on(open_rig):
    async with open_rig(capacity=40 * MIB, patience_seconds=0.05) as rig:
        node, volume = await rig.driver(), await rig.volume()
        async with Writer(await node.open(volume)) as writer:
            assert "ABORTED" in await refusal(rig.snapshot("s", volume))
            await eventually(lambda: "allocated in full" in node.state_of(volume).trouble)
            await writer.goes_on()
        await writer.verify(node.target(volume))


async def test_a_volume_that_was_expanded_past_the_groups_room_can_still_be_used(open_rig):
    async with open_rig(capacity=40 * MIB) as rig:
        node, volume = await rig.driver(), await rig.volume()
        await write(await node.open(volume), 0, b"a" * PAGE)
        assert "RESOURCE_EXHAUSTED" in await refusal(node.expand(volume, 64 * MIB))
        await node.close(volume)
        assert await read(await node.open(volume), 0, 64 * MIB) == (b"a" * PAGE).ljust(SIZE, b"\0")


async def test_io_goes_on_without_the_driver_and_the_next_one_takes_up_the_same_daemon(rig):
    node, volume = await rig.driver(), await rig.volume()
    async with Writer(await node.open(volume)) as writer:
        process = daemon.process_of(node.folder(volume))
        await node.stop()
        await writer.goes_on()
        await node.start()
        await rig.snapshot("s", volume)
        await writer.goes_on()
        assert daemon.process_of(node.folder(volume)) == process
    await writer.verify(await node.open(volume))
    await node.close(volume)
    assert leftovers(node.state) == []


async def test_a_dead_daemon_is_replaced_under_a_writer_that_can_wait(rig):
    node, volume = await rig.driver(), await rig.volume()
    async with Writer(await node.open(volume, SHARED_BLOCK)) as writer:
        await daemon.kill(node.folder(volume))
        await writer.goes_on()
    assert node.state_of(volume).daemon_restarts == 1
    await node.close(volume)
    await writer.verify(await node.open(volume))


async def test_a_mount_that_died_with_its_daemon_is_reported_and_the_next_pod_gets_a_new_one(rig):
    node, volume = await rig.driver(), await rig.volume(use=mount())
    file = await node.open(volume, mount()) / "file"
    file.write_text("flushed")
    await rig.host.run("sync", "--file-system", file)

    await daemon.kill(node.folder(volume))
    await eventually(lambda: "restart the Pod" in node.state_of(volume).trouble)
    assert (await node.stats(volume)).volume_condition.abnormal

    await node.unpublish(volume)
    await node.publish(volume, mount())
    assert file.read_text() == "flushed"
    assert not (await node.stats(volume)).volume_condition.abnormal
    await node.close(volume)
    assert leftovers(node.state) == []
