"""The contract on a volume group in a file, and what only that kind has."""

import asyncio
import os
import sys
from contextlib import asynccontextmanager

import pytest

from agent.storage.host import Host
from agent.storage.lun import file, loops
from agent.storage.lun.errors import Unusable
from agent.storage.lun.opening import open_file
from testbed.waiting import eventually
from tests.storage.lun import contract
from tests.storage.lun.contract import BLOCK, EXCLUSIVE, EXTENT, Site, active, secret
from tests.storage.lun.peer import MODULE, Peer, Remote
from tests.support.opener import Opener

pytestmark = pytest.mark.storage


@pytest.fixture
def site(open_lun, lun_file, programs):
    @asynccontextmanager
    async def another_process():
        socket = lun_file.with_name("peer.sock")
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", MODULE, socket, lun_file.with_name("a"), "file", lun_file),
            env={**os.environ, "PATH": f"{programs}:{os.environ['PATH']}"},
        )
        try:
            await eventually(Remote(socket).answers)
            yield Remote(socket)
        finally:
            process.kill()
            await process.wait()

    @asynccontextmanager
    async def opened():
        a, b = await asyncio.gather(open_lun("a"), open_lun("b"))
        yield Site(Peer(a), Peer(b), lun_file, another_process)

    return Opener(opened)


class TestContract(contract.Volumes, contract.Leases, contract.Records):
    pass


async def test_the_file_keeps_its_capacity_and_data_when_every_device_is_gone(open_lun, lun_file):
    before, block = Peer(await open_lun(capacity=3 * EXTENT + 1)), secret()
    await before.write(await active(before, "one", extents=3), 0, block)
    await file.detach(lun_file)
    assert loops.on(lun_file) == []
    after = Peer(await open_lun())
    capacity = await after.group.capacity()
    assert (capacity.total, capacity.free) == (3 * EXTENT, 0)
    assert await after.read(await after.group.activate("one", EXCLUSIVE, "first"), 0, BLOCK) == block


@pytest.mark.parametrize("content", [b"", b"somebody's work" * 1000], ids=["empty", "text"])
async def test_a_file_that_is_not_ours_is_left_as_it_is(open_lun, lun_file, content):
    lun_file.write_bytes(content)
    with pytest.raises(Unusable, match="holds no volume group of ours"):
        await open_lun()
    assert (lun_file.read_bytes(), loops.on(lun_file)) == (content, [])


async def test_a_folder_is_not_a_lun(open_lun, lun_file):
    lun_file.mkdir()
    with pytest.raises(Unusable, match="not a regular file"):
        await open_lun()


@pytest.mark.parametrize("capacity", [0, file.MAX_CAPACITY + 1])
async def test_a_capacity_out_of_range_makes_no_file(open_lun, lun_file, capacity):
    with pytest.raises(Unusable, match="from 4 MiB to 256 GiB"):
        await open_lun(capacity=capacity)
    assert not lun_file.exists()


async def test_a_path_stays_text(programs, lun_file):
    folder = lun_file.with_name("""a "b" 'c', $d\\ é""")
    lun = await open_file(Host(programs=[programs]), folder / "-lun", state=folder / "state", capacity=EXTENT)
    assert await Peer(lun).size(await active(lun, "one")) == EXTENT


async def test_no_name_reaches_the_catalog_or_an_option(lun):
    for name in ("", "../gpuplane_catalog", "_catalog", "a b", "a\n", "A", "x" * 65):
        with pytest.raises(ValueError, match="not a volume's name"):
            await lun.group.remove(name, "first")
    await lun.group.create("--help", EXTENT)
    assert await lun.group.volumes() == {"--help": EXTENT}
