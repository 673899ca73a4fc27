"""A volume's life, over each export that needs a kernel of its own."""

import asyncio

import pytest

from agent.storage.catalog.model import Export
from testbed.guests import kernel
from testbed.guests.cluster import MIB
from testbed.waiting import eventually

pytestmark = pytest.mark.guest


async def write(guest, file):
    """The digest of what it flushed there."""
    script = (
        f"head -c 2M /dev/urandom >/tmp/data; dd if=/tmp/data of={file} bs=1M conv=fsync; md5sum </tmp/data"
    )
    return await guest.shell(script)


async def read(guest, file):
    return await guest.shell(f"dd if={file} bs=1M iflag=direct | md5sum")


async def capacity(node, claim, folder):
    answer = await node.driver("node_get_volume_stats", volume_id=claim.id, volume_path=str(folder))
    [total] = [usage.total for usage in answer.usage if usage.unit == usage.BYTES]
    return total


@pytest.fixture(params=[Export.VDUSE, Export.NBD])
def best_export(request, pair):
    """The best that the guests' kernels have, for as long as the test lasts."""

    async def modprobe(*options):
        await asyncio.gather(*(guest.run("modprobe", *options, "vduse") for guest in pair))

    if request.param is Export.NBD:
        asyncio.run(modprobe("--remove"))
    yield request.param
    asyncio.run(modprobe())


async def test_a_file_system_is_snapshotted_grown_restored_moved_and_deleted(csi, best_export):
    a, b = csi.nodes
    claim = await csi.create(64 * MIB)
    folder = await a.open(claim)
    assert await kernel.export_of(a.guest, folder) is best_export
    before = await write(a.guest, folder / "file")
    snapshot = await csi.control.snapshot(f"of-{claim.id}", claim)
    after = await write(a.guest, folder / "file")

    assert await capacity(a, claim, folder) <= 64 * MIB
    await a.expand(claim, 128 * MIB)
    assert await capacity(a, claim, folder) > 100 * MIB

    # Both nodes now have the snapshot's layer open.
    restored = await csi.create(64 * MIB, snapshot=snapshot)
    assert await read(b.guest, await b.open(restored) / "file") == before
    await b.close(restored)
    await csi.control.delete(restored)

    await csi.control.delete_snapshot(snapshot)

    async def merged():
        return len(await kernel.open_layers(a.guest)) == 1

    await eventually(merged, within=300, every=2)
    assert await read(a.guest, folder / "file") == after

    folder = await csi.move(claim, a, b)
    assert await read(b.guest, folder / "file") == after
    await b.close(claim)
    await csi.control.delete(claim)

    async def freed():
        return not await kernel.layers(a.guest)

    await eventually(freed, within=300, every=2)
