"""The LUN's contract on lvmlockd and sanlock, and what only that kind has."""

import asyncio
import hashlib
import json
import secrets
from contextlib import asynccontextmanager

import pytest

from testbed.guests import san
from testbed.guests.machine import LUN
from testbed.waiting import eventually
from tests.storage.lun import contract
from tests.storage.lun.contract import EXTENT, Site, active
from tests.storage.lun.manual import by_hand
from tests.storage.lun.peer import MODULE, Remote
from tests.support.opener import Opener

pytestmark = pytest.mark.guest

STATE = "/run/lun-contract"


async def start_peer(guest):
    """It, and its process id."""
    socket = f"/run/{secrets.token_hex(4)}.sock"
    peer = Remote(await guest.forward(socket))
    process = await guest.start("python", "-m", MODULE, socket, STATE, "shared", san.GROUP, log="peer")

    async def answers():
        alive = await guest.attempt("test", "-d", f"/proc/{process}")
        assert alive.status == 0, guest.log("peer").read_text()
        await asyncio.sleep(1)  # Each look costs the guest a process.
        return await peer.answers()

    await eventually(answers, within=400)
    return peer, process


@pytest.fixture(scope="module")
def peers(started_pair):
    """They start together, so on a new group they race to set it up."""

    async def start():
        return await asyncio.gather(*map(start_peer, started_pair))

    started = asyncio.run(start())
    yield [peer for peer, _ in started]
    for guest, (_, process) in zip(started_pair, started, strict=True):
        asyncio.run(guest.shell(f"kill {process}"))


@pytest.fixture
def site(pair, peers):
    """Leaves the group and the catalog as it found them, for the tests that share the guests."""

    @asynccontextmanager
    async def another_process():
        peer, process = await start_peer(pair.a)
        try:
            yield peer
        finally:
            await pair.a.shell(f"kill -KILL {process}")

    @asynccontextmanager
    async def opened():
        a, b = peers
        volumes, record = await a.group.volumes(), await a.store.read()
        try:
            yield Site(a, b, pair.lun_file, another_process)
        finally:
            for group in (a.group, b.group):
                for holder in await group.holders():
                    for name in await group.held(holder):
                        await group.deactivate(name, holder)
            for name in (await a.group.volumes()).keys() - volumes.keys():
                await a.group.remove(name, "tidying")
            if (await a.store.read()).payload != record.payload:
                async with a.store.transaction() as transaction:
                    await transaction.commit(record.payload)

    return Opener(opened)


class TestContract(contract.Volumes, contract.Leases, contract.Records):
    pass


async def test_the_manuals_commands_copy_a_scattered_volume_out_with_no_lock_manager(site, pair):
    group = site.a.group
    device = await active(site.a, "layer-1")
    await group.create("between", EXTENT)
    await group.extend("layer-1", 2 * EXTENT)
    segments = await pair.a.run("lvs", "--noheadings", "-o", "seg_count", f"{san.GROUP}/gpuplane-layer-1")
    assert int(segments) == 2
    await pair.a.shell(f"""
        qemu-img create -f qcow2 {device} 5M
        qemu-io -f qcow2 -t none -c 'write -P 0x78 0 5M' {device}
    """)
    volume = {"id": "vol-1", "name": "mine", "size": 5 * 2**20, "head": "layer-1"}
    async with site.a.store.transaction() as transaction:
        await transaction.commit(
            json.dumps({"volumes": {"vol-1": volume}, "layers": {"layer-1": {}}}).encode()
        )
    script = f"mount -t tmpfs tmpfs /run; cd /run; lun={LUN} name=mine\n{by_hand()}\nsha256sum disk.raw"
    said = await pair.b.run("unshare", "--mount", "sh", "-ec", script)
    assert hashlib.sha256(b"x" * volume["size"]).hexdigest() in said
