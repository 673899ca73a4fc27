"""Loop devices, found by what backs them. That is never opened here: its daemon may be dead or paused."""

import asyncio
from contextlib import suppress
from pathlib import Path

from agent.storage.host import Host
from agent.storage.lun.errors import StillOpen

# udev opens a device for a moment after each change to it.
_CLOSE_TRIES, _CLOSE_PAUSE = 200, 0.01


def on(backing: Path) -> Path | None:
    for file in Path("/sys/block").glob("loop*/loop/backing_file"):
        # Any device may be detached while we look.
        with suppress(OSError):
            if file.read_text().removesuffix("\n") == str(backing):
                return Path("/dev", file.parts[3])
    return None


def stays(device: Path) -> bool:
    """One that is marked to go at its last close may do so at any moment, and another take its number."""
    try:
        return Path("/sys/block", device.name, "loop/autoclear").read_text().strip() == "0"
    except OSError:
        return False


async def attach(host: Host, backing: Path, *options: str) -> Path:
    return on(backing) or Path((await host.run("losetup", "--find", "--show", *options, backing)).strip())


async def follow_size(host: Host, device: Path) -> None:
    await host.run("losetup", "--set-capacity", device)


async def detach(host: Host, backing: Path) -> None:
    if (device := on(backing)) is None:
        return
    if stays(device) and on(backing) == device:
        # This only marks one that is open, to go at its last close.
        await host.run("losetup", "--detach", device, ok=(0, 1))
    for _ in range(_CLOSE_TRIES):
        if on(backing) is None:
            return
        await asyncio.sleep(_CLOSE_PAUSE)
    raise StillOpen(f"{device} is still open on this node")
