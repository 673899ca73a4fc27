"""The first choice: a virtio disk that the daemon serves. It keeps its requests while there is no daemon."""

import errno
import fcntl
from pathlib import Path

from agent.storage.export.outlet import appears, size_of
from agent.storage.host import Host
from agent.storage.qsd import chain, exports
from agent.storage.qsd.daemon import Daemon

CONTROL = Path("/dev/vduse/control")
_EXPORT = "vduse"
_NAME_BYTES = 256
_DESTROY = 0x41008103


class Vduse:
    def __init__(self, host: Host, name: str) -> None:
        self._host = host
        self._name = name
        self._on_bus = Path("/sys/bus/vdpa/devices", name)

    async def open(self, daemon: Daemon, size: int) -> Path:
        if _EXPORT not in await exports.listed(daemon):
            await exports.add(daemon, "vduse-blk", _EXPORT, {"name": self._name, "writethrough": True})
        if not self._on_bus.exists():
            await self._host.run("vdpa", "dev", "add", "name", self._name, "mgmtdev", "vduse", lasting=True)
        device = await appears(self._disk, f"make a disk of {self._name}")
        if size_of(device) < size:
            # A daemon that finds the device there does not tell it its size.
            await exports.stop_serving_all(daemon)
            await chain.resize(daemon, size)
            await appears(lambda: size_of(device) >= size, f"resize {device}")
        return device

    async def close(self, *, keep: Path | None = None) -> None:
        if keep is None and self._on_bus.exists():
            await self._host.run("vdpa", "dev", "del", self._name, lasting=True)

    async def clear(self) -> None:
        """A daemon that is killed leaves its device behind, for a successor."""
        if CONTROL.with_name(self._name).exists():
            self._destroy()

    def _destroy(self) -> None:
        with CONTROL.open("r+b", buffering=0) as control:
            try:
                fcntl.ioctl(control, _DESTROY, self._name.encode().ljust(_NAME_BYTES, b"\0"))
            except OSError as error:
                if error.errno != errno.EINVAL:
                    raise

    def _disk(self) -> Path | None:
        disks = (Path("/dev", found.name) for found in self._on_bus.glob("virtio*/block/*"))
        return next((disk for disk in disks if disk.exists()), None)
