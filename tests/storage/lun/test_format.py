"""format-1.tar.xz is a LUN of the first release. Every release must open it, so it is never remade."""

import subprocess
from pathlib import Path

import pytest

from agent.storage.lun.slots import BLOCK
from tests.storage.csi.rig import open_rig
from tests.storage.lun.manual import by_hand

__all__ = ["open_rig"]

pytestmark = pytest.mark.storage

MIB = 2**20
CONTENTS = {
    "snapshot-early": (b"a" * 8192).ljust(4 * MIB, b"\0"),
    "pvc-expanded": (b"a" * 4096 + b"b" * 8192).ljust(6 * MIB, b"\0"),
    "pvc-restored": (bytes(4096) + b"a" * 4096).ljust(8 * MIB - 4096, b"\0") + b"c" * 4096,
}
# The file's own metadata comes first, and then the catalog.
CATALOG_AT = 4 * MIB


@pytest.fixture
def sample(lun_file):
    archive = Path(__file__).with_name("format-1.tar.xz")
    subprocess.run(["tar", "--extract", "--file", archive, "--directory", lun_file.parent], check=True)
    return lun_file


async def test_a_lun_of_format_1_opens_with_its_volumes_and_snapshots(sample, open_rig):
    async with open_rig() as rig:
        catalog = await rig.keeper.read()
        ids = {entry.name: entry.id for entry in (*catalog.volumes.values(), *catalog.snapshots.values())}
        assert ids.keys() == CONTENTS.keys()
        for name, content in CONTENTS.items():
            assert await rig.read(ids[name]) == content, name
        await rig.assert_tidy()


@pytest.mark.parametrize(
    ("name", "damage"), [("snapshot-early", 12), ("pvc-expanded", BLOCK), ("pvc-restored", None)]
)
async def test_the_manuals_commands_get_the_data_out_even_past_a_damaged_copy(sample, host, name, damage):
    if damage:
        with sample.open("r+b") as lun:
            lun.seek(CATALOG_AT + damage)
            lun.write(b"\xff" * 4)
    start = 'cd "$0"; name=$1; lun=$(losetup --find --show --read-only lun); export LVM_SYSTEM_DIR="$0"\n'
    await host.run("sh", "-ec", start + by_hand(), sample.parent, name)
    assert sample.with_name("disk.raw").read_bytes() == CONTENTS[name]
