"""A device-mapper device with one path, which holds back I/O while that path fails.

It gives the volume a device that lasts, and turns a full layer or a change of daemon into a pause.
"""

import asyncio
import errno
import fcntl
import os
import re
import struct
from dataclasses import dataclass
from pathlib import Path

from agent.storage.export.outlet import SECTOR, in_sysfs
from agent.storage.host import Host
from agent.storage.lun.errors import StillOpen

CONTROL = Path("/dev/mapper/control")
# struct dm_ioctl: version, size, start of data, targets, openers, flags, device, name.
_HEADER = struct.Struct("=3IIIIiI8xQ128s136x")
# struct dm_target_spec: its length in sectors. Its status follows as text.
_TARGET = struct.Struct("=8xQ24x")
_TABLE_STATUS = 0xC138FD0C
_SUSPENDED = 1 << 1
# udev opens a device for a moment after each change to it.
_CLOSE_TRIES, _CLOSE_PAUSE = 200, 0.01
# udev is not to look for signatures in a tenant's bytes, nor to activate what it finds there.
_NO_UDEV = ("--noudevrules", "--noudevsync")


@dataclass(frozen=True)
class _Status:
    device: Path
    openers: int
    suspended: bool
    size: int = 0
    path: str = ""
    failed: bool = False


class Multipath:
    def __init__(self, host: Host, name: str) -> None:
        self._host = host
        self._name = name

    async def point_at(self, device: Path, size: int) -> Path:
        """Returns its own device. What was held back goes to the new path."""
        path = (in_sysfs(device) / "dev").read_text().strip()
        table = (
            f"0 {size // SECTOR} multipath 3 queue_if_no_path queue_mode bio 0 1 1 round-robin 0 1 1 {path} 1"
        )
        status = self._status()
        if status is None:
            await self._dmsetup("create", self._name, "--table", table)
        elif (status.path, status.size, status.suspended) != (path, size, False):
            await self._dmsetup("load", self._name, "--table", table)
            # A flush would fail what is held back, and freezing the file system would wait for it.
            await self._dmsetup("resume", "--noflush", "--nolockfs", self._name)
        else:
            await self._dmsetup("message", self._name, "0", "queue_if_no_path")
        status = self._status()
        assert status is not None
        return status.device

    async def resume(self) -> bool:
        """Try the path again if it has failed, and say whether it had."""
        status = self._status()
        if status is None or not status.failed:
            return False
        await self._dmsetup("message", self._name, "0", "reinstate_path", status.path)
        return True

    async def stop_holding(self) -> None:
        """Pass errors on, also for what is held back, until `point_at` is called again."""
        if self._status():
            await self._dmsetup("message", self._name, "0", "fail_if_no_path")

    async def remove(self) -> None:
        for _ in range(_CLOSE_TRIES):
            if (status := self._status()) is None:
                return
            if not status.openers:
                await self._dmsetup("remove", "--retry", self._name)
                return
            await asyncio.sleep(_CLOSE_PAUSE)
        raise StillOpen(f"/dev/mapper/{self._name} is still open on this node")

    async def _dmsetup(self, *arguments: str) -> None:
        await self._host.run("dmsetup", *_NO_UDEV, *arguments, lasting=True)

    def _status(self) -> _Status | None:
        """Asked of the kernel itself: it is polled for every volume, and `dmsetup` is a process."""
        buffer = bytearray(4096)
        _HEADER.pack_into(buffer, 0, 4, 0, 0, len(buffer), _HEADER.size, 0, 0, 0, 0, self._name.encode())
        with CONTROL.open("r+b", buffering=0) as control:
            try:
                fcntl.ioctl(control, _TABLE_STATUS, buffer)
            except OSError as error:
                if error.errno == errno.ENXIO:
                    return None
                raise
        *_, start, targets, openers, flags, number, _ = _HEADER.unpack_from(buffer)
        device, suspended = Path(f"/dev/dm-{os.minor(number)}"), bool(flags & _SUSPENDED)
        text = buffer[start + _TARGET.size :].partition(b"\0")[0].decode()
        if not targets or not (path := re.search(r"([0-9]+:[0-9]+) ([AF]) ", text)):
            return _Status(device, openers, suspended)
        [sectors] = _TARGET.unpack_from(buffer, start)
        return _Status(device, openers, suspended, sectors * SECTOR, path[1], failed=path[2] == "F")
