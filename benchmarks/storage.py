"""fio on a thin volume, and on one with snapshots, beside a raw logical volume through the same export.

The driver makes the first two. Every trial goes to a storage daemon with no page cache before it, since a
loop device on a FUSE export would have them all measure that cache.
"""

import asyncio
import json
import statistics
import sys
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from agent.storage.export.fuse import Fuse
from agent.storage.export.outlet import in_sysfs
from agent.storage.host import Host
from agent.storage.lun.group import Lease
from agent.storage.lun.opening import open_file
from agent.storage.node.flushing import follow_cache
from agent.storage.qsd import chain, exports
from agent.storage.qsd.daemon import Daemon
from agent.storage.qsd.images import Image
from benchmarks.figure import GIB, MIB, Figure, conclude
from testbed.storage import programs
from testbed.storage.drivers import Drivers, launcher
from testbed.storage.scratch import scratch_folder

SNAPSHOTS = 5
ROUNDS = 24
TRIAL_SECONDS = 0.25
# A volume's first part is written before the first snapshot and then only read. Its second is written.
PART = 256 * MIB
SIZE = 2 * PART
CAPACITY = 8 * GIB
RAW, THIN, DEEP = VOLUMES = "raw", "thin", "deep"


class Load(NamedTuple):
    title: str
    pattern: str
    block: int
    depth: int

    def options(self) -> list[str]:
        offset = 0 if "read" in self.pattern else PART
        return [f"--rw={self.pattern}", f"--bs={self.block}", f"--iodepth={self.depth}", f"--offset={offset}"]


LOADS = (
    Load("sequential read", "read", MIB, 4),
    Load("sequential write", "write", MIB, 4),
    Load("random read", "randread", 4096, 16),
    Load("random write", "randwrite", 4096, 16),
)


async def fio(host: Host, *options: str) -> list[float]:
    """The IOPS of each job."""
    report = await host.run(
        "fio", "--output-format=json", "--thread", "--gtod_reduce=1", "--eta=never", *options
    )
    jobs = json.loads(report[report.index("{") :])["jobs"]
    return [job["read"]["iops"] + job["write"]["iops"] for job in jobs]


def through(export: str, folder: Path) -> list[str]:
    """`folder` is a daemon's."""
    if export == "NBD":
        return ["--ioengine=nbd", f"--uri=nbd+unix:///bench?socket={folder / exports.SOCKET}"]
    [file] = folder.glob(f"{exports.FUSE_PREFIX}*")
    return ["--ioengine=libaio", "--direct=1", f"--filename={file}"]


async def fill(host: Host, device: Path, *options: str) -> None:
    common = "--name=fill", f"--filename={device}", "--end_fsync=1", "--rw=write", "--bs=1M"
    await fio(host, *common, *options)


async def make_volumes(host: Host, file: Path) -> dict[str, Path]:
    """Their daemons' folders. The driver is gone afterwards, which frees the daemons' monitors."""
    with launcher(programs.folder()) as started:
        drivers = Drivers(started, file, ["a"], [f"--file-size={CAPACITY}"], ["--export=fuse"])
        async with drivers.running():
            [caller], claims, devices = drivers.callers, {}, {}
            for name in (THIN, DEEP):
                claims[name] = replace(await caller.create(name, SIZE, block=True), single_node=True)
                devices[name] = await caller.open(claims[name])
                await fill(host, devices[name])
            for number in range(SNAPSHOTS):
                await caller.snapshot(str(number), claims[DEEP])
                # So that a read finds tables to search in each layer, and not an empty one.
                scattered = "--rw=randwrite", "--bs=4k", "--io_size=1M", f"--randseed={number}"
                await fill(host, devices[DEEP], *scattered)
            await fill(host, devices[DEEP], f"--offset={PART}")
    return {name: file.parent / "a/volumes" / claim.id for name, claim in claims.items()}


async def make_raw(host: Host, file: Path) -> Path:
    folder = file.parent / RAW
    group = (await open_file(host, file, state=file.parent / "a", capacity=CAPACITY)).group
    await group.create(RAW, SIZE)
    daemon = await Daemon.start(host, folder)
    device = chain.device_options(Image(RAW, await group.activate(RAW, Lease.EXCLUSIVE, RAW)))
    await daemon.call("blockdev-add", device)
    await chain.serve_from(daemon, str(device["node-name"]))
    await fill(host, await Fuse(host, folder, write_through=False).open(daemon, SIZE))
    await daemon.disconnect()
    return folder


async def change_to_nbd(host: Host, folder: Path) -> None:
    daemon = await Daemon.attach(folder)
    assert daemon is not None
    await Fuse(host, folder, write_through=False).close()
    for name in await exports.listed(daemon):
        await exports.remove(daemon, name)
    await exports.serve(daemon, "bench")
    await daemon.disconnect()


@asynccontextmanager
async def without_volatile_cache(host: Host, folders: Iterable[Path]) -> AsyncIterator[None]:
    """Our loop devices claim one, though they are in memory. The setting would outlast them."""
    async with AsyncExitStack() as stack:
        for folder in folders:
            daemon = await Daemon.attach(folder)
            assert daemon is not None
            [head] = await chain.writable_layers(daemon) or [await raw_image(daemon)]
            setting = in_sysfs(head.device) / "queue/write_cache"
            stack.callback(setting.write_text, setting.read_text())
            setting.write_text("write through")
            await follow_cache(host, daemon, head)
            await daemon.disconnect()
        yield


async def raw_image(daemon: Daemon) -> Image:
    return Image(RAW, Path((await chain.nodes(daemon))[await chain.beneath_top(daemon) or ""]["file"]))


async def trials(host: Host, folders: dict[str, Path], export: str, load: Load) -> dict[str, list[float]]:
    """The IOPS of each volume in each round. They take turns to go first."""
    order = [VOLUMES[(turn + place) % 3] for turn in range(ROUNDS) for place in range(3)]
    timed = "--stonewall", "--time_based", f"--runtime={TRIAL_SECONDS * 1000:.0f}ms", f"--size={PART}"
    jobs = [word for name in order for word in (f"--name={name}", *through(export, folders[name]))]
    found = defaultdict(list)
    for name, iops in zip(order, await fio(host, *timed, *load.options(), *jobs), strict=True):
        found[name].append(iops)
    return found


def percent(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return 100 * statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


async def compare(
    host: Host, folders: dict[str, Path], export: str, loads: Sequence[Load] = LOADS, lun: str = ""
) -> list[Figure]:
    figures = []
    for load in loads:
        title, unit = f"{export}{lun}, {load.title}", "MiB/s" if load.block == MIB else "IOPS"
        print(title, file=sys.stderr)
        iops = await trials(host, folders, export, load)
        figures += [
            Figure(f"{title}: raw, {unit}", round(statistics.median(iops[RAW]))),
            Figure("  thin, % of raw", percent(iops[THIN], iops[RAW]), at_least=85),
            Figure(f"  {SNAPSHOTS} snapshots, % of thin", percent(iops[DEEP], iops[THIN]), at_least=90),
        ]
    return figures


async def measure(folder: Path) -> list[Figure]:
    host, file = Host(programs=[programs.folder()]), folder / "memory/lun"
    # No disk's latency hides what the layers cost, and none adds its noise.
    await host.run("mount", "--mkdir", "--types=tmpfs", "tmpfs", file.parent)
    folders = await make_volumes(host, file) | {RAW: await make_raw(host, file)}
    over_fuse = await compare(host, folders, "FUSE")
    for each in folders.values():
        await change_to_nbd(host, each)
    writes = [load for load in LOADS if "write" in load.pattern]
    with_cache = await compare(host, folders, "NBD", writes, ", volatile cache")
    async with without_volatile_cache(host, folders.values()):
        return [*await compare(host, folders, "NBD"), *with_cache, *over_fuse]


def main() -> None:
    with scratch_folder() as folder:
        figures = asyncio.run(measure(folder))
    conclude(figures)


if __name__ == "__main__":
    main()
