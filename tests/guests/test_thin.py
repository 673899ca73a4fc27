"""A writer that has no room waits for it, and sees no error."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from agent.storage.catalog.model import Export
from testbed.guests import kernel, san
from testbed.guests.cluster import GROWTH, MIB
from testbed.waiting import eventually

pytestmark = pytest.mark.guest

DATA = 2 * GROWTH


@asynccontextmanager
async def stopped(driver):
    assert await driver.signal("STOP")
    try:
        yield
    finally:
        await driver.signal("CONT")


@asynccontextmanager
async def full_group(guest):
    await guest.run("lvcreate", "--name=filler", "--extents=100%FREE", "--activate=n", "--zero=n", san.GROUP)
    try:
        yield
    finally:
        await guest.run("lvremove", "--yes", f"{san.GROUP}/filler")


async def paused_write(guest, device, offset):
    """The task of a write that has run out of room."""
    refusals = await kernel.refusals(guest)
    copy = f"dd if=/tmp/data of={device} bs=1M seek={offset // MIB} oflag=direct conv=fsync"
    writing = asyncio.create_task(guest.shell(copy))

    async def refused():
        return writing.done() or await kernel.refusals(guest) > refusals

    await eventually(refused, within=120, every=2)
    assert not writing.done(), writing.result()
    return writing


async def expect_data(guest, device, offset):
    await guest.shell(
        f"dd if={device} bs=1M skip={offset // MIB} count={DATA // MIB} iflag=direct | cmp - /tmp/data"
    )


@pytest.mark.parametrize("export", [Export.VDUSE, Export.NBD])
async def test_a_writer_that_outruns_its_room_or_fills_the_group_pauses_and_resumes(csi, export):
    node, guest = csi.a, csi.a.guest
    claim = await csi.create(1024 * MIB, block=True, export=export)
    device = await node.open(claim)
    [head] = await kernel.open_layers(guest)
    assert (await kernel.layers(guest))[head] < DATA
    await guest.shell(f"head -c {DATA} /dev/urandom >/tmp/data")

    # No driver is so slow as one that is stopped.
    async with stopped(node.driver):
        writing = await paused_write(guest, device, 0)
    await writing
    assert DATA < (await kernel.layers(guest))[head] <= DATA + 2 * GROWTH

    async with full_group(csi.b.guest):
        writing = await paused_write(guest, device, DATA)
        assert await csi.control.free() == 0
        assert not writing.done()
    await writing

    # Read by a daemon that knows only what is on the LUN.
    device = await csi.move(claim, node, node)
    await expect_data(guest, device, 0)
    await expect_data(guest, device, DATA)


async def test_a_writer_on_the_second_node_waits_for_room_too(csi):
    a, b = csi.nodes
    claim = await csi.create(1024 * MIB, block=True)
    await a.open(claim)
    device = await b.open(claim)
    await b.guest.shell(f"head -c {DATA} /dev/urandom >/tmp/data")
    async with stopped(a.driver):
        writing = await paused_write(b.guest, device, 0)
    await writing
    await expect_data(b.guest, device, 0)
