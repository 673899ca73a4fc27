"""A controller and node drivers on one LUN in a file, with the real storage daemon."""

import asyncio
import mmap
import os
from contextlib import AsyncExitStack, asynccontextmanager
from ipaddress import IPv4Address

from agent.storage.catalog.keeper import Keeper
from agent.storage.csi.client import connect
from agent.storage.csi.controller import Controller
from agent.storage.csi.provisioner import Provisioner
from agent.storage.csi.server import serving
from agent.storage.janitor.jobs import Jobs
from agent.storage.node import service
from agent.storage.node.options import NodeOptions
from agent.storage.qsd import daemon
from agent.storage.qsd.growth import Growth
from tests.storage.csi.rig import BLOCK, MIB
from tests.storage.janitor.stepped import SteppedJanitor

GROWTH = Growth(8 * MIB)
SIZE = 16 * MIB
PAGE = 4096
# This process's own, so that no relay of another takes a port that one of ours has just left.
ADDRESS = str(IPv4Address("127.64.0.0") + os.getpid())


class Driver:
    """One node's driver, and its kubelet."""

    def __init__(self, rig, name, lun, options):
        self.rig, self.name, self.lun = rig, name, lun
        self.state, self.pods = rig.folder / name, rig.folder / f"{name} pods"
        self.pods.mkdir()
        defaults = {"address": ADDRESS, "growth": GROWTH, "poll_seconds": 0.05}
        self.options = NodeOptions(name, self.state, **defaults | options)
        self._running = AsyncExitStack()

    async def start(self):
        enter, socket = self._running.enter_async_context, self.state / "csi.sock"
        self.service = await enter(service.running(self.rig.host, self.lun, self.options))
        await enter(serving(socket, self.service))
        self.call = await enter(connect(socket))

    async def stop(self):
        await self._running.aclose()

    async def lose_power(self):
        """Its daemons die. Its leases last until `expire`."""
        await self.stop()
        for pid in sorted((self.state / "volumes").rglob("pid"), reverse=True):
            await daemon.kill(pid.parent)

    async def expire(self):
        for holder in await self.lun.group.holders():
            for layer in await self.lun.group.held(holder):
                await self.lun.group.deactivate(layer, holder)

    def folder(self, volume):
        return self.state / "volumes" / volume

    def state_of(self, volume):
        return next(each for each in self.service.volumes() if each.id == volume)

    def staging(self, volume):
        return self.pods / f"{volume}.staging"

    def target(self, volume, pod="pod"):
        return self.pods / f"{volume}.{pod}"

    async def attach(self, volume, use=BLOCK, **more):
        await self.rig.call(
            "controller_publish_volume", volume_id=volume, node_id=self.name, volume_capability=use, **more
        )

    async def detach(self, volume):
        await self.rig.call("controller_unpublish_volume", volume_id=volume, node_id=self.name)

    def stage(self, volume, use=BLOCK, **more):
        more.setdefault("staging_target_path", str(self.staging(volume)))
        return self.call("node_stage_volume", volume_id=volume, volume_capability=use, **more)

    def unstage(self, volume):
        return self.call(
            "node_unstage_volume", volume_id=volume, staging_target_path=str(self.staging(volume))
        )

    async def publish(self, volume, use=BLOCK, pod="pod", **more):
        more.setdefault("staging_target_path", str(self.staging(volume)))
        target = self.target(volume, pod)
        await self.call(
            "node_publish_volume", volume_id=volume, target_path=str(target), volume_capability=use, **more
        )
        return target

    def unpublish(self, volume, pod="pod"):
        return self.call("node_unpublish_volume", volume_id=volume, target_path=str(self.target(volume, pod)))

    def stats(self, volume):
        return self.call("node_get_volume_stats", volume_id=volume, volume_path=str(self.target(volume)))

    async def open(self, volume, use=BLOCK):
        await self.attach(volume, use)
        await self.stage(volume, use)
        return await self.publish(volume, use)

    async def close(self, volume):
        await self.unpublish(volume)
        await self.unstage(volume)
        await self.detach(volume)

    async def expand(self, volume, size):
        wanted = {"volume_id": volume, "capacity_range": {"required_bytes": size}}
        await self.rig.call("controller_expand_volume", **wanted)
        answer = await self.call("node_expand_volume", volume_path=str(self.target(volume)), **wanted)
        return answer.capacity_bytes


class Rig:
    """Its janitor works only when it is told to."""

    def __init__(self, host, lun, open_lun, folder, stack, **settings):
        self.host, self.group, self.folder = host, lun.group, folder
        self.keeper, jobs = Keeper(lun.store), Jobs(lun.group, folder / "controller")
        self.controller = Controller(
            self.keeper, Provisioner(host, lun.group, self.keeper, jobs, GROWTH, **settings)
        )
        self.janitor = SteppedJanitor(host, lun.group, self.keeper, jobs, GROWTH)
        self._open_lun, self._stack = open_lun, stack

    async def driver(self, name="node-a", **options):
        driver = Driver(self, name, await self._open_lun(name), options)
        self._stack.push_async_callback(driver.stop)
        await driver.start()
        return driver

    async def volume(self, name="data", size=SIZE, *, use=BLOCK, snapshot=None, **more):
        if snapshot:
            more["volume_content_source"] = {"snapshot": {"snapshot_id": snapshot}}
        sizes = {"required_bytes": size}
        made = await self.call(
            "create_volume", name=name, capacity_range=sizes, volume_capabilities=[use], **more
        )
        return made.volume.volume_id

    async def snapshot(self, name, volume):
        return (await self.call("create_snapshot", name=name, source_volume_id=volume)).snapshot.snapshot_id

    async def entry(self, volume):
        return (await self.keeper.read()).volume(volume)

    async def room(self, volume):
        return (await self.group.volumes())[(await self.entry(volume)).head]


@asynccontextmanager
async def running(host, open_lun, folder, *, capacity=1024 * MIB, **settings):
    async with AsyncExitStack() as stack:
        rig = Rig(host, await open_lun("controller", capacity=capacity), open_lun, folder, stack, **settings)
        await stack.enter_async_context(serving(folder / "csi.sock", rig.controller))
        rig.call = await stack.enter_async_context(connect(folder / "csi.sock"))
        yield rig


def write_now(path, offset, data):
    """Flushed. Direct I/O needs aligned memory, which a mapping is."""
    with (
        os.fdopen(os.open(path, os.O_WRONLY | os.O_DIRECT), "wb", 0) as device,
        mmap.mmap(-1, len(data)) as buffer,
    ):
        buffer[:] = data
        assert os.pwrite(device.fileno(), buffer, offset) == len(data)
        os.fsync(device.fileno())


def read_now(path, offset, length):
    with (
        os.fdopen(os.open(path, os.O_RDONLY | os.O_DIRECT), "rb", 0) as device,
        mmap.mmap(-1, length) as buffer,
    ):
        return buffer[: os.preadv(device.fileno(), [buffer], offset)]


async def write(path, offset, data):
    await asyncio.to_thread(write_now, path, offset, data)


async def read(path, offset, length):
    return await asyncio.to_thread(read_now, path, offset, length)


class Writer:
    """Writes numbered pages all over a device, and knows what each should hold. An error fails the test."""

    def __init__(self, path, span=4 * MIB):
        self.path, self.expected, self.count = path, bytearray(span), 0

    async def __aenter__(self):
        self._ending, self._task = False, asyncio.create_task(self._write())
        await self.goes_on()
        return self

    async def __aexit__(self, kind, *_):
        self._ending = True
        if kind:
            self._task.cancel()
        else:
            await self._task

    async def goes_on(self):
        goal = self.count + 3
        while self.count < goal and not self._task.done():
            await asyncio.wait([self._task], timeout=0.01)
        if self._task.done():
            self._task.result()

    async def verify(self, path):
        assert await read(path, 0, len(self.expected)) == self.expected

    async def _write(self):
        while not self._ending:
            offset = self.count * 37 * PAGE % len(self.expected)
            page = (self.count + 1).to_bytes(8) * (PAGE // 8)
            await write(self.path, offset, page)
            self.expected[offset : offset + PAGE] = page
            self.count += 1
            await asyncio.sleep(0.01)
