"""The Node service's calls, with the idempotency and the status codes of the specification."""

import os

import pytest

from agent.storage.catalog import owning
from agent.storage.csi.csi_pb2 import VolumeUsage
from agent.storage.mounts import is_mounted
from agent.storage.node import volumes
from testbed.storage.scratch import leftovers
from tests.storage.csi.rig import MIB, mount, refusal
from tests.storage.node.rig import PAGE, SIZE, read, write

pytestmark = pytest.mark.storage


async def test_a_file_system_is_made_once_and_every_call_can_be_repeated(rig):
    node, volume, use = await rig.driver(), await rig.volume(use=mount()), mount()
    use["mount"]["mount_flags"] = ["noatime"]
    for _ in range(2):
        folder = await node.open(volume, use)
    (folder / "file").write_bytes(b"kept" * MIB)
    assert os.statvfs(folder).f_flag & os.ST_NOATIME

    stats = await node.stats(volume)
    usage = {each.unit: each for each in stats.usage}
    assert 4 * MIB <= usage[VolumeUsage.BYTES].used < usage[VolumeUsage.BYTES].total <= SIZE
    assert usage[VolumeUsage.INODES].used > 0
    assert not stats.volume_condition.abnormal

    shown = await node.publish(volume, use, "reader", readonly=True)
    with pytest.raises(OSError, match="Read-only"):
        (shown / "other").touch()
    assert os.statvfs(shown).f_flag & os.ST_NOATIME
    assert "FAILED_PRECONDITION" in await refusal(node.unstage(volume))
    await node.unpublish(volume, "reader")
    for _ in range(2):
        await node.close(volume)
    assert not folder.exists()
    assert not is_mounted(node.staging(volume))
    assert leftovers(node.state) == []
    assert await node.lun.group.holders() == set()
    assert (await rig.entry(volume)).owner is None

    assert ((await node.open(volume, use)) / "file").read_bytes() == b"kept" * MIB


async def test_a_mounted_file_system_grows_and_so_does_a_larger_copy_of_it(rig):
    node, use = await rig.driver(), mount("xfs")
    volume = await rig.volume(size=300 * MIB, use=use)
    folder = await node.open(volume, use)
    (folder / "file").write_text("kept")
    before = os.statvfs(folder).f_blocks

    assert await node.expand(volume, 320 * MIB) == 320 * MIB
    assert os.statvfs(folder).f_blocks == before + 20 * MIB // PAGE

    await rig.host.run("sync", "--file-system", folder)
    copy = await rig.volume("copy", 340 * MIB, use=use, snapshot=await rig.snapshot("s", volume))
    restored = await node.open(copy, use)
    assert (restored / "file").read_text() == "kept"
    assert os.statvfs(restored).f_blocks == before + 40 * MIB // PAGE


async def test_a_device_grows_and_a_read_only_one_cannot_be_written(rig):
    node, volume = await rig.driver(), await rig.volume()
    device, shown = await node.open(volume), await node.publish(volume, pod="reader", readonly=True)

    for _ in range(2):
        assert await node.expand(volume, 2 * SIZE) == 2 * SIZE
    await write(device, 2 * SIZE - PAGE, b"e" * PAGE)

    assert [each.total for each in (await node.stats(volume)).usage] == [2 * SIZE]
    assert await read(shown, 2 * SIZE - PAGE, PAGE) == b"e" * PAGE
    with pytest.raises(PermissionError):
        await write(shown, 0, b"x" * PAGE)
    await node.unpublish(volume, "reader")
    await node.close(volume)
    assert leftovers(node.state) == []


async def test_a_device_is_found_at_any_path_that_leads_to_it(rig):
    node, volume, elsewhere = await rig.driver(), await rig.volume(), rig.folder / "elsewhere"
    elsewhere.touch()
    asked = {"volume_id": volume, "volume_path": str(elsewhere)}
    device = await node.open(volume)
    assert "NOT_FOUND" in await refusal(node.call("node_get_volume_stats", **asked))
    await rig.host.run("mount", "--bind", device, elsewhere)
    assert (await node.call("node_get_volume_stats", **asked)).usage[0].total == SIZE


async def test_a_device_that_is_still_open_is_not_unstaged(rig):
    node, volume = await rig.driver(), await rig.volume()
    device = (await node.open(volume)).stat().st_rdev
    await node.unpublish(volume)
    with os.fdopen(os.open(f"/dev/loop{os.minor(device)}", os.O_RDONLY), "rb", 0) as held:
        assert "FAILED_PRECONDITION: /dev/loop" in await refusal(node.unstage(volume))
        assert held.read(PAGE) == bytes(PAGE)
    await node.unstage(volume)
    assert leftovers(node.state) == []


async def test_what_was_a_block_device_is_never_formatted_and_a_failed_stage_keeps_nothing(rig):
    node, volume = await rig.driver(), await rig.volume()
    await write(await node.open(volume), MIB, b"d" * PAGE)
    await node.close(volume)

    assert "formatting it would destroy" in await refusal(node.open(volume, mount()))

    assert (node.service.volumes(), leftovers(node.state)) == ([], [])
    assert (await rig.entry(volume)).owner is None
    await node.detach(volume)
    assert await read(await node.open(volume), MIB, PAGE) == b"d" * PAGE


async def test_wrong_calls_get_the_codes_of_the_specification(rig):
    node, volume = await rig.driver(), await rig.volume()
    alone = {"block": {}, "access_mode": {"mode": "SINGLE_NODE_SINGLE_WRITER"}}
    target = str(node.target(volume))

    async def code(call):
        return (await refusal(call)).partition(":")[0]

    def expanding(**fields):
        return node.call("node_expand_volume", **{"volume_id": volume, "volume_path": target} | fields)

    assert (await node.call("node_get_info")).node_id == "node-a"
    assert len((await node.call("node_get_capabilities")).capabilities) == 5
    for method in (
        "stage_volume",
        "unstage_volume",
        "publish_volume",
        "unpublish_volume",
        "get_volume_stats",
    ):
        assert await code(node.call(f"node_{method}")) == "INVALID_ARGUMENT"
        assert await code(node.call(f"node_{method}", volume_id=volume)) == "INVALID_ARGUMENT"
    for path in ("relative", "/a/../b", "/a\0", "/" + "a" * 5000):
        assert await code(node.stage(volume, staging_target_path=path)) == "INVALID_ARGUMENT"
    for call in (node.stage, node.unstage, node.publish, node.unpublish, node.stats):
        assert await code(call("nothing")) == "NOT_FOUND"
    assert "is not attached" in await refusal(node.stage(volume))

    await node.attach(volume, alone)
    for call in (node.publish(volume), node.stage(volume, mount()), node.stage(volume, mount("vfat"))):
        assert await code(call) == "FAILED_PRECONDITION"
    await node.stage(volume, alone)
    assert await code(node.stage(volume, mount())) == "ALREADY_EXISTS"
    assert await code(node.stage(volume, staging_target_path=str(node.pods))) == "FAILED_PRECONDITION"
    assert await code(node.publish(volume, staging_target_path="")) == "FAILED_PRECONDITION"
    assert await code(node.publish(volume, mount())) == "FAILED_PRECONDITION"
    assert await code(node.stats(volume)) == await code(expanding()) == "NOT_FOUND"

    await node.publish(volume, alone)
    assert await code(node.publish(volume, alone, readonly=True)) == "ALREADY_EXISTS"
    assert await code(node.publish(volume, alone, "second")) == "FAILED_PRECONDITION"
    assert await code(expanding(capacity_range={"required_bytes": 2 * SIZE})) == "OUT_OF_RANGE"
    assert await code(expanding(volume_capability=mount())) == "INVALID_ARGUMENT"
    await node.call("node_unstage_volume", volume_id=volume, staging_target_path=str(node.pods))
    assert await read(target, 0, PAGE) == bytes(PAGE)

    await node.close(volume)
    await rig.call("delete_volume", volume_id=volume)
    node.target(volume).write_text("somebody's")
    await node.close(volume)
    assert node.target(volume).read_text() == "somebody's"


async def test_an_idle_node_whose_name_newer_ones_have_pushed_out_gets_volumes_again(rig, monkeypatch):
    monkeypatch.setattr(owning, "REMEMBERED_NODES", 1)
    monkeypatch.setattr(volumes, "REGISTER_SECONDS", 0.05)
    node, volume = await rig.driver(), await rig.volume()
    assert node.name not in (await rig.keeper.change(lambda now: owning.register(now, "newer"))).nodes

    await rig.keeper.until(lambda catalog: node.name in catalog.nodes)

    assert await read(await node.open(volume), 0, PAGE) == bytes(PAGE)
