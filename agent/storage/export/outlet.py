"""What the kinds of export have in common."""

import asyncio
import os
from collections.abc import Callable
from pathlib import Path
from typing import Protocol, TypeVar

from agent.storage.host import HostError
from agent.storage.qsd.daemon import Daemon

T = TypeVar("T")

SECTOR = 512
_KERNEL_SECONDS = 30.0


class Outlet(Protocol):
    """One export of one volume. It remembers nothing, so every call can follow a kill of the driver."""

    async def open(self, daemon: Daemon, size: int) -> Path:
        """The device on which this daemon serves that many bytes. A new daemon may mean a new device."""

    async def close(self, *, keep: Path | None = None) -> None:
        """Remove its devices, but for `keep`. Raises StillOpen."""

    async def clear(self) -> None:
        """Remove what is left, once the devices and the daemon are gone."""


def in_sysfs(device: Path) -> Path:
    number = device.stat().st_rdev
    return Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}")


def size_of(device: Path) -> int:
    """Without opening it, which could wait for a paused volume."""
    return int((in_sysfs(device) / "size").read_text()) * SECTOR


async def appears(look: Callable[[], T | None], what: str) -> T:
    """The kernel makes and resizes devices in its own time."""
    clock = asyncio.get_running_loop().time
    deadline = clock() + _KERNEL_SECONDS
    while not (found := look()):
        if clock() > deadline:
            raise HostError(f"the kernel did not {what} in {_KERNEL_SECONDS:g} s")
        await asyncio.sleep(0.01)
    return found
