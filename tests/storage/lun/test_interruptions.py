"""A driver that stops before or after any program: the next one finishes, and frees nothing but zeroes."""

import itertools
from contextlib import suppress

import pytest

from agent.storage.host import Host, ProgramFailed
from agent.storage.lun.backend import CATALOG
from agent.storage.lun.device_store import DirectDevice
from agent.storage.lun.errors import Damaged, LunError, Unusable
from agent.storage.lun.file import GROUP, FileBackend
from agent.storage.lun.opening import open_file
from agent.storage.lun.slots import SLOT
from agent.storage.lun.store import Record
from tests.storage.lun.contract import BLOCK, EXCLUSIVE, EXTENT, SHARED, active, anywhere_in, secret
from tests.storage.lun.peer import Peer

pytestmark = pytest.mark.storage


class Stopped(BaseException):
    pass


class MortalHost(Host):
    points_left = None
    lacks = None

    async def run(self, program, *arguments, **options):
        if program == self.lacks:
            raise ProgramFailed(program, 1, "", "Operation not supported")
        changes = not {"lvs", "vgs"} & {*arguments[:1]}
        self._pass(changes)
        output = await super().run(program, *arguments, **options)
        self._pass(changes)
        return output

    def _pass(self, counts):
        if counts and self.points_left is not None:
            self.points_left -= 1
            if self.points_left < 0:
                raise Stopped

    async def stops(self, point, work):
        self.points_left = point
        try:
            with suppress(Stopped):
                await work
                return False
            return True
        finally:
            self.points_left = None


@pytest.fixture
def host(programs):
    return MortalHost(programs=[programs])


async def test_a_removal_that_is_cut_short_never_frees_a_tenants_bytes(host, lun, lun_file):
    peer, block = Peer(lun), secret()
    for point in itertools.count():
        await peer.write(await active(peer, "old"), EXTENT - BLOCK, block)
        if not await host.stops(point, lun.group.remove("old", "first")):
            break
        assert "old" in await lun.group.volumes() or not anywhere_in(lun_file, block)
        await lun.group.remove("old", "first")
        assert (await lun.group.volumes(), await lun.group.holders()) == ({}, set())
        assert not anywhere_in(lun_file, block)
    assert point >= 6


async def test_extents_that_were_added_just_before_a_stop_reach_the_device(host, lun):
    peer = Peer(lun)
    device = await active(peer, "one")
    assert await host.stops(1, lun.group.extend("one", 2 * EXTENT))
    assert await peer.size(device) == EXTENT
    assert await lun.group.extend("one", 2 * EXTENT) == await peer.size(device) == 2 * EXTENT


async def test_a_lun_that_cannot_zero_by_itself_is_written_over(host, lun, lun_file):
    peer, block, host.lacks = Peer(lun), secret(), "fallocate"
    await peer.write(await active(peer, "old"), EXTENT - BLOCK, block)
    await lun.group.remove("old", "first")
    assert not anywhere_in(lun_file, block)


async def test_a_volume_that_cannot_be_zeroed_is_not_freed(host, lun):
    await lun.group.create("old", EXTENT)
    host.lacks = "sync"
    with pytest.raises(ProgramFailed):
        await lun.group.remove("old", "first")
    assert await lun.group.volumes() == {"old": EXTENT}


async def test_a_first_start_that_is_cut_short_is_finished_by_the_next(host, lun_file):
    for point in itertools.count():
        file = lun_file.with_name(f"lun-{point}")

        def opening(file=file):
            return open_file(host, file, state=file.with_suffix(".state"), capacity=EXTENT)

        if not await host.stops(point, opening()):
            break
        assert await (await opening()).store.read() == Record(0, b"")
    assert point >= 6


async def backend_of(host, lun_file):
    return await FileBackend.open(host, lun_file, capacity=EXTENT, identity=str(lun_file.with_name("node-a")))


async def test_a_destroyed_catalog_is_never_taken_for_a_new_one(host, lun, lun_file, open_lun):
    await lun.group.create("precious", EXTENT)
    backend = await backend_of(host, lun_file)
    for start in (0, SLOT):
        DirectDevice(backend.device(CATALOG)).write(start, bytes(BLOCK))
    with pytest.raises(Damaged):
        await open_lun()
    await backend.lvm.run("lvremove", "--yes", f"{GROUP}/{CATALOG}")
    with pytest.raises(Unusable, match="has volumes but no gpuplane_catalog"):
        await open_lun()


async def test_a_strangers_volume_is_out_of_sight_and_out_of_reach(host, lun, lun_file):
    lvm = (await backend_of(host, lun_file)).lvm
    await lvm.run("lvcreate", "--name=gpuplane-theirs", "--extents=1", "--activate=n", "--zero=n", GROUP)
    assert await lun.group.volumes() == {}
    for attempt in (
        lun.group.create("theirs", EXTENT),
        lun.group.activate("theirs", EXCLUSIVE, "first"),
        lun.group.activate("theirs", SHARED, "first"),
    ):
        with pytest.raises(LunError, match="ours"):
            await attempt
    await lun.group.remove("theirs", "first")
    assert await lvm.report("lvs", "lv_name", f"{GROUP}/gpuplane-theirs")
