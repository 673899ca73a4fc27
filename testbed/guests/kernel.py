"""What a guest's kernel says of the driver's work, which tests trust more than the driver's own word."""

from pathlib import Path

from agent.storage.catalog.model import Export
from agent.storage.lun.backend import VOLUME_PREFIX
from testbed.guests import san
from testbed.guests.pair import Guest

_DAEMONS = "grep -ls '^qemu-storage' /proc/[0-9]*/comm | cut -d/ -f3"
_LEFTOVERS = f"""
{_DAEMONS}
ls /dev/mapper | grep -v -e '^control$' -e '^{san.GROUP}-'
ls /dev/vduse | grep -v '^control$'
ls /sys/block/nbd*/pid /sys/block/loop*/loop/backing_file
grep /pods/ /proc/mounts
"""


async def export_of(guest: Guest, target: Path) -> Export:
    """What lies beneath a published device or file system."""
    number = f"$(if [ -b {target} ]; then mountpoint -x {target}; else mountpoint -d {target}; fi)"
    beneath = await guest.shell(f"readlink -e /sys/dev/block/{number}/slaves/*")
    [export] = {export for export in (Export.VDUSE, Export.NBD) if f"/{export}" in beneath}
    return export


async def refusals(guest: Guest) -> int:
    """How often dm-multipath has kept an error from a writer, and failed the path instead."""
    return (await guest.run("dmesg")).count("Failing path")


async def daemons(guest: Guest) -> list[int]:
    return [int(word) for word in (await guest.shell(_DAEMONS)).split()]


async def layers(guest: Guest) -> dict[str, int]:
    """The size of each logical volume that holds a layer, whichever guest has it."""
    report = await guest.run("lvs", "--noheadings", "--units=b", "--nosuffix", "-o", "name,size", san.GROUP)
    rows = (line.split() for line in report.splitlines())
    return {name: int(size) for name, size in rows if name.startswith(VOLUME_PREFIX)}


async def open_layers(guest: Guest) -> list[str]:
    """Those that a process in this guest has open."""
    report = await guest.run("dmsetup", "info", "--columns", "--noheadings", "-o", "lv_name,open")
    rows = (line.rpartition(":") for line in report.splitlines())
    return [name for name, _, count in rows if name.startswith(VOLUME_PREFIX) and int(count)]


async def listening_ports(guest: Guest) -> list[int]:
    lines = (await guest.run("ss", "--no-header", "--listening", "--tcp", "--numeric")).splitlines()
    return [int(line.split()[3].rpartition(":")[2]) for line in lines]


async def leftovers(guest: Guest) -> list[str]:
    """The daemons, maps, exports and mounts of volumes."""
    return (await guest.attempt("sh", "-c", _LEFTOVERS)).stdout.splitlines()
