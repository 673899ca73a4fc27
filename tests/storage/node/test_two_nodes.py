"""A second node goes through the owner, and takes the volume over when that leaves or dies."""

import json
import socket

import pytest

from agent.storage.catalog import owning
from agent.storage.host import ProgramFailed
from agent.storage.qsd import daemon
from testbed.storage.scratch import leftovers
from testbed.waiting import eventually
from tests.storage.csi.rig import MIB, SHARED_BLOCK, refusal
from tests.storage.node.rig import ADDRESS, PAGE, SIZE, Writer, read, write

pytestmark = pytest.mark.storage


@pytest.fixture(autouse=True)
def eager(monkeypatch):
    monkeypatch.setattr("agent.storage.node.tender.RECHECK_SECONDS", 0.5)


async def attached_to_both(rig, **options):
    first, second = await rig.driver("node-a"), await rig.driver("node-b", **options)
    volume = await rig.volume()
    await write(await first.open(volume, SHARED_BLOCK), 8 * MIB, b"a" * MIB)
    await second.open(volume, SHARED_BLOCK)
    return volume, first, second


async def test_ownership_moves_there_and_back_under_a_writer(rig):
    volume, first, second = await attached_to_both(rig)
    assert await second.lun.group.holders() == set()
    async with Writer(second.target(volume)) as writer:
        await first.close(volume)
        await eventually(lambda: second.state_of(volume).owned)
        await writer.goes_on()
        await first.open(volume, SHARED_BLOCK)
    writer.path = first.target(volume)
    async with writer:
        await second.close(volume)
        await writer.goes_on()
    await first.close(volume)
    assert leftovers(first.state) == leftovers(second.state) == []

    device = await second.open(volume)
    await writer.verify(device)
    assert await read(device, 8 * MIB, MIB) == b"a" * MIB


async def test_snapshots_expansion_and_restarts_work_while_two_are_attached(rig):
    volume, first, second = await attached_to_both(rig)
    async with Writer(second.target(volume)) as writer:
        await rig.snapshot("s", volume)
        assert await second.expand(volume, 2 * SIZE) == 2 * SIZE
        await write(second.target(volume), 2 * SIZE - PAGE, b"e" * PAGE)
        link = (await rig.entry(volume)).owner.link
        for node in (first, second):
            await node.stop()
            await writer.goes_on()
            await node.start()
        await daemon.kill(first.folder(volume) / "relay")
        await writer.goes_on()
        assert (await rig.entry(volume)).owner.link == link
        assert await read(first.target(volume), 2 * SIZE - PAGE, PAGE) == b"e" * PAGE
        # It has the frozen layer's lease ready for the handover.
        await eventually(second.lun.group.holders)
        await first.close(volume)
        await writer.goes_on()
    await writer.verify(second.target(volume))


async def test_the_link_serves_only_who_has_its_key_and_only_while_two_are_attached(rig):
    volume, _, second = await attached_to_both(rig)
    link = (await rig.entry(volume)).owner.link
    plain = {
        "driver": "nbd",
        "export": "peer",
        "server": {"type": "inet", "host": link.host, "port": str(link.port)},
    }

    def reading(key):
        (rig.folder / "keys.psk").write_text(f"peer:{key or link.key}\n")
        credentials = f"tls-creds-psk,id=tls,endpoint=client,username=peer,dir={rig.folder}"
        image = "json:" + json.dumps(plain | ({"tls-creds": "tls"} if key else {}))
        return rig.host.run("qemu-io", "--object", credentials, "-r", "-c", "read -P 97 8M 1M", image)

    assert "read 1048576" in await reading(link.key)
    for key in ("", "0" * len(link.key)):
        with pytest.raises(ProgramFailed, match="TLS"):
            await reading(key)

    await second.close(volume)
    await rig.keeper.until(lambda catalog: catalog.volume(volume).owner.link is None)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((link.host, link.port))


async def test_the_second_node_takes_over_from_a_dead_owner_once_its_lease_has_expired(rig):
    volume, first, second = await attached_to_both(rig)
    async with Writer(second.target(volume)) as writer:
        await first.lose_power()
        await second.stage(volume, SHARED_BLOCK)
        assert (await rig.entry(volume)).owner.node == "node-a"

        await first.expire()
        await writer.goes_on()
        assert second.state_of(volume).owned
    await second.close(volume)
    await first.detach(volume)
    await writer.verify(await second.open(volume))


async def test_a_volume_follows_its_pod_from_a_dead_node_only_once_the_lease_has_expired(rig):
    first, second = await rig.driver("node-a"), await rig.driver("node-b", patience_seconds=0)
    volume = await rig.volume()
    await write(await first.open(volume), 0, b"a" * PAGE)
    await first.lose_power()
    await first.detach(volume)

    assert "ABORTED: node node-a has volume" in await refusal(second.open(volume))
    await first.expire()
    assert await read(await second.open(volume), 0, PAGE) == b"a" * PAGE

    # The first comes back, finds that it is too late, and can be cleared up.
    await first.start()
    await first.close(volume)
    assert leftovers(first.state) == []
    assert (await rig.entry(volume)).owner.node == "node-b"


async def test_an_owner_that_finds_another_in_its_place_writes_no_more_and_fails_its_io(rig):
    node, other = await rig.driver("node-a"), await rig.driver("node-b")
    volume = await rig.volume()
    device = await node.open(volume, SHARED_BLOCK)
    await other.attach(volume, SHARED_BLOCK)
    await node.detach(volume)
    await write(device, 0, b"a" * PAGE)

    await rig.keeper.change(lambda catalog: owning.claim(catalog, volume, "node-b", catalog.chain_of(volume)))

    await eventually(lambda: "has been detached" in node.state_of(volume).trouble)
    assert await node.lun.group.holders() == set()
    with pytest.raises(OSError, match="Input/output"):
        await write(device, 0, b"b" * PAGE)
    await node.close(volume)
    assert leftovers(node.state) == []
    assert await read(await other.open(volume, SHARED_BLOCK), 0, PAGE) == b"a" * PAGE


async def test_an_owner_that_cannot_serve_a_second_node_goes_on_and_both_say_why(rig):
    with socket.create_server((ADDRESS, 0)) as taken:
        port = taken.getsockname()[1]
        first = await rig.driver("node-a", ports=range(port, port + 1))
        second, volume = await rig.driver("node-b", patience_seconds=0), await rig.volume()
        await first.open(volume, SHARED_BLOCK)
        assert "does not serve it to this node" in await refusal(second.open(volume, SHARED_BLOCK))
        await eventually(lambda: "are all in use" in first.state_of(volume).trouble)
        await rig.snapshot("s", volume)
    assert leftovers(second.state) == []
