import asyncio
from socket import MSG_DONTWAIT

import pytest

from agent.storage.export.vhost_user import SOCKET
from agent.storage.qsd import daemon
from testbed.storage.scratch import leftovers
from testbed.waiting import eventually
from tests.storage.csi.rig import MIB, mount
from tests.storage.node.rig import PAGE, SIZE
from tests.storage.node.virtio import Disk

pytestmark = pytest.mark.storage

VHOST_USER = {"export": "vhost-user"}


async def test_a_machine_keeps_its_bytes_through_a_snapshot_an_expansion_and_a_new_daemon(rig):
    node, volume = await rig.driver(), await rig.volume(use=mount(), parameters=VHOST_USER)
    socket = await node.open(volume, mount()) / SOCKET
    await node.expand(volume, SIZE + MIB)
    assert node.state_of(volume).daemon_restarts == 0
    with Disk(socket) as disk:
        disk.write(0, b"1" * PAGE)
        await rig.snapshot("s", volume)
        assert await node.expand(volume, 2 * SIZE) == 2 * SIZE
        assert disk.notices.recv(64, MSG_DONTWAIT), "the machine is told of its new size"
        disk.write(2 * SIZE // 512 - 8, b"2" * PAGE)

    # Nothing was flushed, and the machine cannot know that its daemon has died.
    await daemon.kill(node.folder(volume))
    await eventually(lambda: node.state_of(volume).daemon_restarts)
    await node.stage(volume, mount())
    with Disk(socket) as disk:
        assert (disk.read(0, PAGE), disk.read(2 * SIZE // 512 - 8, PAGE)) == (b"1" * PAGE, b"2" * PAGE)
    await node.close(volume)
    assert leftovers(node.state) == []


async def test_a_machine_that_has_migrated_keeps_its_connection_through_the_handover(rig):
    first, second = await rig.driver("node-a"), await rig.driver("node-b")
    use = mount(mode="MULTI_NODE_MULTI_WRITER")
    volume = await rig.volume(use=use, parameters=VHOST_USER)
    old, new = await first.open(volume, use), await second.open(volume, use)
    with Disk(new / SOCKET) as arrived:
        with Disk(old / SOCKET) as leaving:
            assert arrived.read(0, PAGE) == bytes(PAGE)
            leaving.write(0, b"1" * PAGE)
        assert arrived.read(0, PAGE) == b"1" * PAGE
        arrived.write(8, b"2" * PAGE)

        await first.close(volume)

        assert await asyncio.to_thread(arrived.read, 8, PAGE) == b"2" * PAGE
        assert second.state_of(volume).owned
