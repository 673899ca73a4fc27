"""How long a writer on the second node waits while a volume's ownership moves to it, in two QEMU guests.

The guests are emulated, so the seconds are many times a real node's. Most of a handover is LVM's commands,
and so the pause is also given in units of one, timed in the same guests.
"""

import asyncio
import statistics
import time

from agent.storage.catalog.model import Export
from benchmarks.figure import Figure, conclude
from testbed.guests import san
from testbed.guests.cluster import MIB, Cluster
from testbed.guests.pair import Guest, Pair
from testbed.guests.writer import Writer

HANDOVERS = 4
ACTIVATIONS = 5


async def pauses(cluster: Cluster, export: Export) -> list[float]:
    """The longest time between two flushed writes, in each handover. Every write is verified."""
    source, target = cluster.nodes
    claim = await cluster.create(64 * MIB, block=True, export=export)
    await source.open(claim)
    writer, found = Writer(source.guest.exchange), []
    for _ in range(HANDOVERS):
        device = await target.open(claim)
        async with writer.writing(target.guest, device):
            before = writer.flushed()
            await source.close(claim)
            await writer.advance()
        found.append(max(writer.gaps(before)))
        await writer.check(target.guest, device)
        source, target = target, source
    await source.close(claim)
    await cluster.control.delete(claim)
    return found


async def lvm_command_seconds(guest: Guest) -> float:
    """The mean of taking a lease and giving it up."""
    await guest.run("lvcreate", "--name=yardstick", "--extents=1", "--activate=n", "--zero=n", san.GROUP)
    volume, began = f"{san.GROUP}/yardstick", time.perf_counter()
    await guest.shell(f"lvchange --activate=ey {volume}; lvchange --activate=n {volume}\n" * ACTIVATIONS)
    seconds = time.perf_counter() - began
    await guest.run("lvremove", "--yes", volume)
    return seconds / (2 * ACTIVATIONS)


async def measure(pair: Pair) -> list[Figure]:
    cluster, figures = Cluster(pair), []
    try:
        await cluster.start()
        command = await lvm_command_seconds(pair.a)
        figures.append(Figure("One LVM command, s", command))
        for export in (Export.VDUSE, Export.NBD):
            found = await pauses(cluster, export)
            figures += [
                Figure(
                    f"Pause at handover over {export}, median of {HANDOVERS}, s", statistics.median(found)
                ),
                Figure("  the longest, s", max(found)),
                Figure("  the median, in LVM commands", statistics.median(found) / command),
            ]
    finally:
        await cluster.stop()
    return figures


if __name__ == "__main__":
    with san.ready_pair() as guests:
        measured = asyncio.run(measure(guests))
    conclude(measured)
