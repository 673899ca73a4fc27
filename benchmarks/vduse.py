"""fio on a thin volume, and on one with snapshots, beside a raw logical volume, all through VDUSE in a guest.

The guest has one emulated processor for fio, the kernel and the daemon. So the ratios compare the work that a
request takes, and the rates say nothing of a real node.
"""

import asyncio
import json
import statistics
from collections import defaultdict
from pathlib import Path

from agent.storage.catalog.model import Export
from benchmarks import raw_export
from benchmarks.figure import MIB, Figure, conclude
from benchmarks.storage import DEEP, LOADS, RAW, SNAPSHOTS, THIN, VOLUMES, Load, percent
from testbed.guests import san
from testbed.guests.cluster import Cluster
from testbed.guests.pair import Guest, Pair

ROUNDS = 6
TRIAL_SECONDS = 1
# A volume's first part is written before the first snapshot and then only read. Its second is written.
PART = 64 * MIB
SIZE = 2 * PART


async def fill(guest: Guest, device: Path, *options: str) -> None:
    await guest.run(
        "fio", "--name=fill", f"--filename={device}", "--direct=1", "--rw=write", "--bs=1M", *options
    )


async def make_volumes(cluster: Cluster) -> dict[str, Path]:
    node, claims, devices = cluster.a, {}, {}
    for name in (THIN, DEEP):
        claims[name] = await cluster.create(SIZE, block=True, export=Export.VDUSE)
        devices[name] = await node.open(claims[name])
        await fill(node.guest, devices[name])
    for number in range(SNAPSHOTS):
        await cluster.control.snapshot(f"bench-{number}", claims[DEEP])
        # So that a read finds tables to search in each layer, and not an empty one.
        await fill(
            node.guest, devices[DEEP], "--rw=randwrite", "--bs=4k", "--io_size=256k", f"--randseed={number}"
        )
    await fill(node.guest, devices[DEEP], f"--offset={PART}")
    return devices


async def trials(guest: Guest, devices: dict[str, Path]) -> dict[tuple[Load, str], list[float]]:
    """The IOPS of each load on each volume, in each round. The volumes take turns to go first."""
    turns = [VOLUMES[(turn + place) % 3] for turn in range(ROUNDS) for place in range(3)]
    order = [(load, name) for load in LOADS for name in turns]
    command = ["fio", "--output-format=json", "--ioengine=libaio", "--direct=1", f"--size={PART}"]
    command += ["--stonewall", "--time_based", f"--runtime={TRIAL_SECONDS}"]
    # Otherwise fio would make a file in memory where a device is missing, and measure that.
    command += ["--allow_file_create=0"]
    for load, name in order:
        offset = 0 if "read" in load.pattern else PART
        command += [f"--name={name}", f"--filename={devices[name]}", *load.options(), f"--offset={offset}"]
    await guest.run("lvcreate", f"--name={RAW}", f"--size={SIZE}b", "--zero=n", san.GROUP)
    try:
        raw = Path("/dev", san.GROUP, RAW)
        await fill(guest, raw)
        report = await guest.run("python", "-m", raw_export.__name__, raw, *command)
    finally:
        await guest.run("lvremove", "--yes", f"{san.GROUP}/{RAW}")
    found = defaultdict(list)
    for trial, job in zip(order, json.loads(report[report.index("{") :])["jobs"], strict=True):
        found[trial].append(job["read"]["iops"] + job["write"]["iops"])
    return found


async def measure(pair: Pair) -> list[Figure]:
    cluster, figures = Cluster(pair), []
    await cluster.start()
    try:
        iops = await trials(pair.a, await make_volumes(cluster) | {RAW: raw_export.EXPORTED})
    finally:
        await cluster.delete_everything()
        await cluster.stop()
    for load in LOADS:
        raw, thin, deep = (iops[load, name] for name in VOLUMES)
        unit = "MiB/s" if load.block == MIB else "IOPS"
        figures += [
            Figure(f"VDUSE, {load.title}: raw, {unit}", round(statistics.median(raw))),
            Figure("  thin, % of raw", percent(thin, raw), at_least=85),
            Figure(f"  {SNAPSHOTS} snapshots, % of thin", percent(deep, thin), at_least=90),
        ]
    return figures


if __name__ == "__main__":
    with san.ready_pair() as guests:
        measured = asyncio.run(measure(guests))
    conclude(measured)
