"""A node takes a volume from another only when that one can write no more."""

import time

import pytest

from testbed.guests import kernel, san
from testbed.guests.cluster import MIB
from testbed.guests.writer import Writer

pytestmark = pytest.mark.guest

# A lease is renewed this often, so its last renewal may be that much older than its holder's end.
RENEWAL_SECONDS = 2 * san.IO_TIMEOUT
# Only the leases are on it, so the guest's volumes work on.
CUT_OFF = f"dmsetup wipe_table --force --noudevsync {san.GROUP}-lvmlock"


async def test_a_dead_owner_is_succeeded_once_its_lease_has_expired_and_not_before(csi):
    """The second node is attached and writing, as if the first died during a migration."""
    a, b = csi.nodes
    claim = await csi.create(64 * MIB, block=True)
    device = await a.open(claim)
    await b.open(claim)
    on_a, on_b = Writer(a.guest.exchange, lane=0), Writer(b.guest.exchange, lane=1)
    async with on_b.writing(b.guest, device):
        async with on_a.writing(a.guest, device, doomed=True):
            died = time.monotonic()
            await a.guest.kill()
        await on_b.advance()
        waited = time.monotonic() - died
    print(f"the second node wrote again after {waited:.0f} s")
    assert waited > san.LEASE_SECONDS - RENEWAL_SECONDS
    assert await kernel.open_layers(b.guest)
    await on_a.check(b.guest, device)
    await on_b.check(b.guest, device)


async def test_an_owner_that_loses_its_lease_while_writing_is_reset_before_another_writes(csi):
    a, b = csi.nodes
    claim = await csi.create(64 * MIB, block=True)
    device = await a.open(claim)
    # A node without leases extends nothing, and a pause for room is not what is to stop this writer.
    [head] = await kernel.open_layers(a.guest)
    await a.guest.run("lvextend", "--size=80m", f"{san.GROUP}/{head}")
    writer = Writer(a.guest.exchange)
    async with writer.writing(a.guest, device, doomed=True):
        await a.guest.shell(CUT_OFF)
        cut = time.time()
        await csi.force_detach(claim, a)
        await b.open(claim)
        assert await a.guest.ending() == "watchdog"
    wrote, waited = writer.journal.stat().st_mtime - cut, time.time() - cut
    print(f"the owner wrote for {wrote:.0f} s more, and the other node had the volume after {waited:.0f} s")
    # sanlock gives its leases up for lost when it could not renew them for this long.
    assert wrote > 8 * san.IO_TIMEOUT

    async with writer.writing(b.guest, device):
        await writer.check(b.guest, device)
