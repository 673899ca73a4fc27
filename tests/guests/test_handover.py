"""A volume on two nodes, as for a live migration."""

import pytest

from agent.storage.catalog.model import Export
from testbed.guests import kernel
from testbed.guests.cluster import MIB
from testbed.guests.writer import Writer
from testbed.waiting import eventually

pytestmark = pytest.mark.guest


async def hand_over(claim, source, target, leaving, staying):
    """Both nodes write, in the same clusters, and then the owner leaves under the other's writer."""
    device = await target.open(claim)
    async with staying.writing(target.guest, device):
        async with leaving.writing(source.guest, device):
            await staying.advance()
        assert await kernel.open_layers(source.guest)
        assert await kernel.open_layers(target.guest) == []
        await leaving.check(target.guest, device)

        await source.close(claim)
        await staying.advance()
        assert await kernel.open_layers(source.guest) == []
        assert await kernel.open_layers(target.guest)
    await leaving.check(target.guest, device)
    await staying.check(target.guest, device)


async def test_a_volume_moves_there_and_back_under_writers_and_loses_nothing(csi):
    a, b = csi.nodes
    claim = await csi.create(64 * MIB, block=True, export=Export.VDUSE)
    await a.open(claim)
    on_a, on_b = Writer(a.guest.exchange, lane=0), Writer(b.guest.exchange, lane=1)
    await hand_over(claim, a, b, on_a, on_b)
    await hand_over(claim, b, a, on_b, on_a)


async def test_a_handover_over_nbd_loses_nothing(csi):
    a, b = csi.nodes
    claim = await csi.create(64 * MIB, block=True, export=Export.NBD)
    await a.open(claim)
    await hand_over(claim, a, b, Writer(a.guest.exchange, lane=0), Writer(b.guest.exchange, lane=1))


@pytest.mark.parametrize("export", [Export.VDUSE, Export.NBD])
async def test_a_second_node_follows_the_owner_until_it_is_detached_by_force(csi, export):
    a, b = csi.nodes
    claim = await csi.create(64 * MIB, block=True, export=export)
    await a.open(claim)
    device = await b.open(claim)
    writer = Writer(b.guest.exchange)
    async with writer.writing(b.guest, device):
        # These reach the owner through the LUN.
        await csi.control.snapshot(f"of-{claim.id}", claim)
        await b.expand(claim, 128 * MIB)
        await writer.advance()
    last_block = "dd", "if=/dev/zero", f"of={device}", "bs=1M", "seek=127", "count=1", "oflag=direct"
    await b.guest.run(*last_block)

    await csi.force_detach(claim, b)

    async def refused():
        return "Input/output error" in (await b.guest.attempt(*last_block)).stderr

    await eventually(refused, within=120, every=1)
    await b.close(claim)
    await writer.check(a.guest, device)


async def test_the_link_is_open_only_to_the_key_and_only_while_two_nodes_are_attached(csi):
    a, b = csi.nodes
    claim = await csi.create(64 * MIB, block=True)
    await a.open(claim)
    assert await kernel.listening_ports(a.guest) == []
    device = await b.open(claim)
    [port] = await kernel.listening_ports(a.guest)

    listing = "qemu-nbd", "--list", f"--bind={a.guest.address}", f"--port={port}"
    plain = await b.guest.attempt(*listing)
    assert plain.status and "TLS" in plain.stderr, plain
    await b.guest.shell(f"mkdir -p /tmp/guess; echo qemu:{'5a' * 32} >/tmp/guess/keys.psk")
    credentials = "--object=tls-creds-psk,id=guess,endpoint=client,dir=/tmp/guess", "--tls-creds=guess"
    guessed = await b.guest.attempt(*listing, *credentials)
    assert guessed.status and "TLS handshake failed" in guessed.stderr, guessed

    await b.guest.run("dd", f"if={device}", "of=/dev/null", "bs=4k", "count=1", "iflag=direct")
    await b.close(claim)

    async def closed():
        return not await kernel.listening_ports(a.guest)

    await eventually(closed, every=1)
