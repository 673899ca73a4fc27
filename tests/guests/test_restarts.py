"""I/O goes on when the driver or a storage daemon dies."""

import asyncio
from contextlib import AsyncExitStack
from dataclasses import replace

import pytest

from agent.storage.catalog.model import Export
from testbed.guests import kernel, san
from testbed.guests.cluster import MIB
from testbed.guests.writer import Writer

pytestmark = pytest.mark.guest

EXPORTS = Export.VDUSE, Export.NBD, Export.FUSE


async def test_writers_outlive_the_driver_and_their_daemons(csi):
    """All exports at once, since a driver is slow to start here."""
    node, guest = csi.a, csi.a.guest
    claims = [replace(await csi.create(64 * MIB, block=True, export=e), single_node=True) for e in EXPORTS]
    devices = [await node.open(claim) for claim in claims]
    writers = [Writer(guest.exchange) for _ in claims]

    async def advance():
        await asyncio.gather(*(writer.advance() for writer in writers))

    async with AsyncExitStack() as stack:
        for writer, device in zip(writers, devices, strict=True):
            await stack.enter_async_context(writer.writing(guest, device))
        daemons = await kernel.daemons(guest)
        assert len(daemons) == len(EXPORTS)
        # So these daemons pass on no flush, and must lose nothing all the same.
        caches = f"for lv in /dev/{san.GROUP}/gpuplane-layer-*; do lsblk -ndo KNAME $lv; done"
        for name in (await guest.shell(caches)).split() or ["no layer"]:
            assert await guest.run("cat", f"/sys/block/{name}/queue/write_cache") == "write through\n"
        await node.driver.kill()
        await advance()
        await node.driver.start()
        await advance()
        assert await kernel.daemons(guest) == daemons

        # Stopped first, so that each dies with a request in flight.
        await guest.run("sh", "-ec", 'kill -STOP "$@"; sleep 1; kill -KILL "$@"', "sh", *daemons)
        await advance()
        assert set(await kernel.daemons(guest)).isdisjoint(daemons)

    for writer, device in zip(writers, devices, strict=True):
        await writer.check(guest, device)
