"""Drivers that are killed during each operation of a story, and what must hold after each."""

import asyncio
import os
import random
import threading
from contextlib import AsyncExitStack, asynccontextmanager

from agent.storage.catalog import merging
from agent.storage.catalog.keeper import Keeper
from agent.storage.lun import loops
from agent.storage.lun.opening import open_file
from agent.storage.qsd.images import MIB
from testbed.storage.drivers import Drivers
from testbed.storage.scratch import leftovers, scratch_folder
from testbed.waiting import eventually

CAPACITY = 1024 * MIB
GROWTH = 16 * MIB
BLOCK = 4096


class Disk:
    """The bytes that a device or a file must have."""

    # Past the range that is compared, so a snapshot's bytes do not depend on when it is cut.
    _BUSY_OFFSET = 8 * MIB

    def __init__(self, path, contents=bytes(_BUSY_OFFSET)):
        self.path, self.contents = path, contents
        self._writes = 0
        self._busy = {}

    def write(self, length=64 * BLOCK):
        """Half over the last write, so that every layer both hides bytes and is the only one with some."""
        self._writes += 1
        offset, data = self._writes * 32 * BLOCK, os.urandom(length)
        self._flush(offset, data)
        self.contents = self.contents[:offset] + data + self.contents[offset + length :]

    def verify(self):
        with self.path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            for offset, data in {0: self.contents, **self._busy}.items():
                # Not `==`, whose report of a failure would take minutes.
                intact = os.pread(file.fileno(), len(data), offset) == data
                assert intact, f"{self.path} has other bytes than were flushed, from {offset} on"

    @asynccontextmanager
    async def busy(self):
        """A writer that must see no error."""
        stop, rng = threading.Event(), random.Random(1)

        def write():
            while not stop.wait(0.1):
                offset, data = self._BUSY_OFFSET + rng.randrange(32) * BLOCK, os.urandom(BLOCK)
                self._flush(offset, data)
                self._busy[offset] = data

        writer = asyncio.create_task(asyncio.to_thread(write))
        try:
            yield
        finally:
            stop.set()
        await writer

    def _flush(self, offset, data):
        with self.path.open("r+b") as file:
            os.pwrite(file.fileno(), data, offset)
            os.fsync(file.fileno())


class World:
    def __init__(self, drivers, file, choose):
        self.a, self.b = drivers.callers[0], drivers.callers[-1]
        # By operation and driver: the points that it reached, and the one that it died at.
        self.points, self.kills = {}, {}
        self.lun = None
        self._drivers, self._file, self._choose = drivers, file, choose

    @asynccontextmanager
    async def operation(self, name):
        """It lasts until the work that it sets off in the background is over too."""
        fatal = {driver: self._choose((name, driver.name)) for driver in self._drivers.all}
        for driver, number in fatal.items():
            driver.fuse.arm(number)
        print(name, {driver.name: number for driver, number in fatal.items()})
        yield
        await self.settled()
        for driver, number in fatal.items():
            points = self.points[name, driver.name] = driver.fuse.disarm()
            if 0 < number <= len(points):
                self.kills[name, driver.name] = points[number - 1]

    async def do(self, name, work):
        async with self.operation(name):
            return await work

    async def catalog(self):
        return await Keeper(self.lun.store).read()

    async def settled(self):
        async def unsettled():
            catalog = await self.catalog()
            behind = [
                volume
                for volume in catalog.volumes.values()
                if volume.owner and volume.owner.chain != catalog.chain(volume.head)
            ]
            pending = catalog.drafts or catalog.retired or merging.folds(catalog) or behind
            return pending or set(await self.lun.group.volumes()) ^ set(catalog.layers)

        await _until_none(unsettled)

    async def check_nothing_is_left(self):
        catalog = await self.catalog()
        assert not (catalog.volumes or catalog.snapshots or catalog.layers)
        assert (await self.lun.group.capacity()).free == CAPACITY

        async def left():
            # The file's own loop device stays, and one on the catalog for each host.
            staying = [loop for loop in loops.on(self._file) if loop.offset <= 4 * MIB]
            return set(leftovers(self._file.parent)) - {str(loop.device) for loop in staying}

        await _until_none(left)


async def _until_none(look):
    found = None

    async def none():
        nonlocal found
        return not (found := await look())

    try:
        await eventually(none)
    except TimeoutError:
        raise AssertionError(f"still there: {found}") from None


async def play(story, choose, launcher, host):
    """`choose` gives, for an operation and a driver's name, the number of the point to die at."""
    with scratch_folder() as folder:
        file = folder / "lun"
        both = f"--file-size={CAPACITY}", f"--growth={GROWTH}"
        node = f"--allocation={story.allocation}", "--peer-address=127.0.0.1"
        drivers = Drivers(launcher, file, story.nodes, both, node)
        world = World(drivers, file, choose)
        try:
            async with AsyncExitStack() as stack:
                async with world.operation("start"):
                    await stack.enter_async_context(drivers.running())
                    world.lun = await open_file(host, file, state=folder / "observer", capacity=CAPACITY)
                await story.tell(world)
                await world.settled()
            await world.check_nothing_is_left()
        except BaseException:
            for driver in drivers.all:
                print(f"--- {driver.name}", driver.log.read_text()[-5000:], sep="\n")
            raise
        return world
