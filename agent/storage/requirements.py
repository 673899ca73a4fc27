"""The programs that the driver needs on a node, and the Debian packages that have them."""

import asyncio
from collections.abc import Iterable

from agent.storage.host import Host

PACKAGES = {
    "lvm": ("lvm2",),
    "qemu-img": ("qemu-utils",),
    # Debian 12 has it in the second, and Debian 13 in the first.
    "qemu-storage-daemon": ("qemu-utils", "qemu-system-common"),
    "flock": ("util-linux",),
    "losetup": ("mount",),
    "mount": ("mount",),
    "mkfs.ext4": ("e2fsprogs",),
}
CONTROLLER = ("lvm", "qemu-img", "qemu-storage-daemon", "flock")
NODE = tuple(PACKAGES)


async def missing_programs(host: Host, programs: Iterable[str]) -> str | None:
    """A sentence with the remedy, or None if all are there."""
    wanted = list(programs)
    found = await asyncio.gather(*map(host.has, wanted))
    missing = [program for program, there in zip(wanted, found, strict=True) if not there]
    if not missing:
        return None
    packages = dict.fromkeys(package for program in missing for package in PACKAGES[program])
    return f"this machine lacks {', '.join(missing)}. On Debian: apt-get install {' '.join(packages)}"
