"""I/O goes on when the driver or a storage daemon dies."""

import asyncio

import pytest

from agent.storage.catalog.model import Export
from testbed.guests import kernel
from testbed.guests.cluster import MIB
from testbed.guests.writer import Writer

pytestmark = pytest.mark.guest


async def test_writers_outlive_the_driver_and_their_daemons(csi):
    """Both exports at once, since a driver is slow to start here."""
    node, guest = csi.a, csi.a.guest
    claims = [await csi.create(64 * MIB, block=True, export=each) for each in (Export.VDUSE, Export.NBD)]
    devices = [await node.open(claim) for claim in claims]
    writers = [Writer(guest.exchange) for _ in claims]

    async def advance():
        await asyncio.gather(*(writer.advance() for writer in writers))

    async with writers[0].writing(guest, devices[0]), writers[1].writing(guest, devices[1]):
        daemons = await kernel.daemons(guest)
        assert len(daemons) == 2
        await node.driver.kill()
        await advance()
        await node.driver.start()
        await advance()
        assert await kernel.daemons(guest) == daemons

        await guest.shell(f"kill -KILL {daemons[0]} {daemons[1]}")
        await advance()
        assert set(await kernel.daemons(guest)).isdisjoint(daemons)

    for writer, device in zip(writers, devices, strict=True):
        await writer.check(guest, device)
