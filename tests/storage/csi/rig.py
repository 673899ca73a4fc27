"""The controller behind its socket, on real LVM. Bytes go in and out by qemu-io, with no node driver."""

import json
from contextlib import asynccontextmanager

import grpc
import pytest

from agent.storage.catalog import owning
from agent.storage.catalog.keeper import Keeper
from agent.storage.csi.client import connect
from agent.storage.csi.controller import Controller
from agent.storage.csi.identity import Identity
from agent.storage.csi.provisioner import Provisioner
from agent.storage.csi.server import serving
from agent.storage.janitor.jobs import Jobs
from agent.storage.lun.group import Lease
from agent.storage.qsd.growth import Growth
from tests.storage.janitor.stepped import SteppedJanitor
from tests.support.opener import Opener

MIB = 2**20
SIZE = 4 * MIB
GROWTH = Growth(8 * MIB)
NODE = "node-b"

BLOCK = {"block": {}, "access_mode": {"mode": "SINGLE_NODE_MULTI_WRITER"}}
SHARED_BLOCK = {"block": {}, "access_mode": {"mode": "MULTI_NODE_MULTI_WRITER"}}


def mount(fs_type="", mode="SINGLE_NODE_MULTI_WRITER"):
    return {"mount": {"fs_type": fs_type}, "access_mode": {"mode": mode}}


async def refusal(call):
    """The status, as in `NOT_FOUND: there is no ...`."""
    with pytest.raises(grpc.aio.AioRpcError) as caught:
        await call
    return f"{caught.value.code().name}: {caught.value.details()}"


class Rig:
    """Its janitor works only when it is told to. `far` is the volume group as NODE sees it."""

    def __init__(self, host, lun, far, state, growth):
        self.host, self.lun, self.group, self.far, self.state = host, lun, lun.group, far.group, state
        self.keeper, self.jobs = Keeper(lun.store), Jobs(lun.group, state)
        self.provisioner = Provisioner(host, lun.group, self.keeper, self.jobs, growth, patience_seconds=0.05)
        self.janitor = SteppedJanitor(
            host, lun.group, self.keeper, self.jobs, growth, foreign_draft_seconds=0
        )
        self.call = None

    def creating(self, name, size=SIZE, *, snapshot=None, clone=None, uses=(BLOCK,), **more):
        if snapshot:
            more["volume_content_source"] = {"snapshot": {"snapshot_id": snapshot}}
        if clone:
            more["volume_content_source"] = {"volume": {"volume_id": clone}}
        more.setdefault("capacity_range", {"required_bytes": size})
        return self.call("create_volume", name=name, volume_capabilities=uses, **more)

    async def volume(self, name, size=SIZE, **more):
        return (await self.creating(name, size, **more)).volume.volume_id

    async def snapshot(self, name, volume):
        return (await self.call("create_snapshot", name=name, source_volume_id=volume)).snapshot.snapshot_id

    def attaching(self, volume, node=NODE, use=BLOCK, **more):
        return self.call(
            "controller_publish_volume", volume_id=volume, node_id=node, volume_capability=use, **more
        )

    async def depth(self, volume):
        return len((await self.keeper.read()).chain_of(volume))

    async def own(self, volume):
        """NODE takes the leases of the volume's present chain, and says so. Returns the devices."""
        await self.attaching(volume)
        chain = (await self.keeper.read()).chain_of(volume)
        devices = [await self.far.activate(chain[-1], Lease.EXCLUSIVE, volume)]
        devices[:0] = [await self.far.activate(layer, Lease.SHARED, volume) for layer in chain[:-1]]
        await self.keeper.change(lambda catalog: owning.claim(catalog, volume, NODE, chain))
        return devices

    async def lose_leases(self, volume):
        for layer in await self.far.held(volume):
            await self.far.deactivate(layer, volume)

    async def write(self, volume, *commands):
        """qemu-io's commands, by an owner that then leaves."""
        image = _image(await self.own(volume))
        await self.host.run("qemu-io", "-d", "unmap", *(f"--cmd={each}" for each in commands), image)
        await self.lose_leases(volume)
        await self.keeper.change(lambda catalog: owning.release(catalog, volume, NODE))
        await self.call("controller_unpublish_volume", volume_id=volume)

    async def read(self, name):
        """All bytes of a volume or a snapshot. An image may be shorter than either, and the rest is zeros."""
        catalog = await self.keeper.read()
        entry = catalog.volumes.get(name) or catalog.snapshots[name]
        async with self.jobs.start() as job:
            chain = await job.share(catalog.chain(entry.head if name in catalog.volumes else entry.layer))
            image, copy = _image([layer.device for layer in chain]), job.folder / "raw"
            await self.host.run("qemu-img", "convert", "-O", "raw", image, copy)
            return copy.read_bytes().ljust(entry.size, b"\0")

    async def assert_tidy(self):
        catalog = await self.keeper.read()
        assert (catalog.drafts, catalog.retired) == ({}, ())
        assert (await self.group.volumes()).keys() == catalog.layers.keys()
        assert await self.group.holders() == set()
        assert [path.name for path in (self.state / "jobs").iterdir()] == ["host"]


def _image(devices):
    image = None
    for device in devices:
        image = {
            "driver": "qcow2",
            "backing": image,
            "file": {"driver": "host_device", "filename": str(device)},
        }
    return f"json:{json.dumps(image)}"


@pytest.fixture
def open_rig(host, open_lun, lun_file):
    @asynccontextmanager
    async def opened(*, capacity=1024 * MIB, growth=GROWTH):
        lun, far = await open_lun("node-a", capacity=capacity), await open_lun(NODE)
        rig = Rig(host, lun, far, lun_file.parent / "node-a", growth)
        await rig.keeper.change(lambda catalog: owning.register(catalog, NODE))
        socket = lun_file.parent / "csi.sock"
        services = Identity(rig.keeper), Controller(rig.keeper, rig.provisioner)
        async with serving(socket, *services), connect(socket) as rig.call:
            yield rig

    return opened


@pytest.fixture
def rig(open_rig):
    return Opener(open_rig)
