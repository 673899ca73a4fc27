"""Which flushes reach the LUN, by the kernel's own count."""

import pytest

from agent.storage.export.outlet import in_sysfs
from agent.storage.node import flushing, tender
from agent.storage.qsd import daemon
from testbed.waiting import eventually
from tests.storage.csi.rig import SHARED_BLOCK
from tests.storage.node.rig import PAGE, Writer, write

_FLUSHES = 15


@pytest.mark.parametrize(
    ("shown", "needed"), [("write through\n", False), ("write back\n", True), ("", True), (None, True)]
)
def test_only_a_device_that_says_it_has_no_cache_needs_no_flushes(tmp_path, monkeypatch, shown, needed):
    monkeypatch.setattr(flushing, "in_sysfs", lambda _: tmp_path)
    if shown is not None:
        (tmp_path / "queue").mkdir()
        (tmp_path / "queue/write_cache").write_text(shown)
    assert flushing.needs_flushes(tmp_path) is needed


@pytest.mark.storage
async def test_flushes_follow_the_luns_cache_under_a_writer_whose_daemon_dies(rig, monkeypatch):
    monkeypatch.setattr(tender, "RECHECK_SECONDS", 0.1)
    node, volume = await rig.driver(), await rig.volume()
    device = await node.open(volume, SHARED_BLOCK)
    heads, really = [], flushing.needs_flushes

    async def reaches_the_lun():
        def count():
            return int((in_sysfs(heads[-1]) / "stat").read_text().split()[_FLUSHES])

        before = count()
        await write(device, 2048 * PAGE, b"x" * PAGE)
        return count() > before

    async def is_spared():
        return not await reaches_the_lun()

    async with Writer(device) as writer:
        monkeypatch.setattr(flushing, "needs_flushes", lambda head: bool(heads.append(head)))
        await eventually(lambda: heads)
        await eventually(is_spared)
        await writer.goes_on()
        await daemon.kill(node.folder(volume))
        await writer.goes_on()
        await eventually(is_spared)

        monkeypatch.setattr(flushing, "needs_flushes", really)
        await eventually(reaches_the_lun)
        assert await reaches_the_lun()
    await node.close(volume)
    await writer.verify(await node.open(volume))
