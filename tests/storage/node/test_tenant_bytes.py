import pytest

from tests.storage.csi.rig import MIB
from tests.storage.node.rig import PAGE, SIZE, read, write

pytestmark = pytest.mark.storage


async def test_a_volume_that_holds_an_image_is_never_probed_and_reads_as_it_was_written(rig):
    """A probe anywhere would show the backing file's bytes, and the inner image's size."""
    backing, inner = rig.folder / "backing", rig.folder / "inner"
    backing.write_bytes(b"s" * MIB)
    await rig.host.run("qemu-img", "create", "-q", "-f", "qcow2", "-b", backing, "-F", "raw", inner, MIB)
    written = inner.read_bytes().ljust(SIZE, b"\0")
    node, volume = await rig.driver(), await rig.volume()
    await write(await node.open(volume), 0, written[:MIB])
    first = await rig.snapshot("first", volume)
    await write(node.target(volume), 0, written[:PAGE])
    second = await rig.snapshot("second", volume)
    await node.close(volume)

    await rig.call("delete_snapshot", snapshot_id=first)
    await rig.janitor.drain()
    copy = await rig.volume("copy", snapshot=second)

    assert len((await rig.keeper.read()).chain_of(copy)) == 2
    for each in (volume, copy):
        assert await read(await node.open(each), 0, 2 * SIZE) == written
