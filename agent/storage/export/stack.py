"""All that lies between a volume's daemon and its user.

Whatever outlives a daemon is write-through. Its user would not learn that writes had died in the daemon's
cache, and would take the next flush to cover them.
"""

from contextlib import suppress
from pathlib import Path

from agent.storage.catalog.model import Export
from agent.storage.export import loop
from agent.storage.export.fuse import Fuse
from agent.storage.export.multipath import Multipath
from agent.storage.export.nbd import Nbd
from agent.storage.export.outlet import Outlet
from agent.storage.export.plan import Plan
from agent.storage.export.vduse import Vduse
from agent.storage.export.vhost_user import VhostUser
from agent.storage.host import Host
from agent.storage.lun.errors import StillOpen
from agent.storage.qsd import chain, exports
from agent.storage.qsd.daemon import Daemon, kill, process_of

_ANCHOR = "anchor"


class Stack:
    def __init__(self, host: Host, folder: Path, name: str, plan: Plan) -> None:
        """`folder` is that of the volume's daemon. `name` is for the kernel, and unique on the node."""
        self._host = host
        self._anchor = folder / _ANCHOR if plan.anchored else None
        self._multipath = Multipath(host, name) if plan.multipath else None
        self._outlet = _outlet(host, self._anchor or folder, name, plan)
        (self._anchor or folder).mkdir(mode=0o700, parents=True, exist_ok=True)

    async def open(self, daemon: Daemon, size: int) -> Path:
        """The device, or for vhost-user the socket's folder. Call it again for a new daemon or size."""
        if self._anchor:
            return await self._open_anchored(self._anchor, daemon, size)
        path = await self._outlet.open(daemon, size)
        if self._multipath is None:
            return path
        device = await self._multipath.point_at(path, size)
        # What is left goes when the volume is unstaged.
        with suppress(StillOpen):
            await self._outlet.close(keep=path)
        return device

    @property
    def is_whole(self) -> bool:
        return self._anchor is None or process_of(self._anchor) is not None

    async def resume(self) -> bool:
        """Let I/O that an error has paused try again, and say whether there was any."""
        return self._multipath is not None and await self._multipath.resume()

    async def fail(self, daemon: Daemon) -> None:
        """End all I/O that is waiting, with the errors that this daemon serves."""
        if self._anchor:
            await exports.serve(daemon, _ANCHOR)
        if self._multipath:
            await self._multipath.stop_holding()
        # The others lose their requests with the daemon that had them.
        if isinstance(self._outlet, Vduse):
            await self._outlet.open(daemon, 0)
        elif isinstance(self._outlet, Nbd):
            await self._outlet.close()

    async def close(self) -> None:
        """While the daemon still serves. Raises StillOpen."""
        if self._multipath:
            await self._multipath.remove()
        await self._outlet.close()

    async def clear(self) -> None:
        """Once the daemon is gone."""
        if self._anchor:
            await kill(self._anchor)
        await self._outlet.clear()

    async def _open_anchored(self, folder: Path, daemon: Daemon, size: int) -> Path:
        await exports.serve(daemon, _ANCHOR)
        anchor = await Daemon.start(self._host, folder)
        try:
            # A connection keeps the size that it began with.
            node, present = f"{_ANCHOR}-{size}", await chain.nodes(anchor)
            if node not in present:
                await exports.connect_to_parent(anchor, node, _ANCHOR)
            older = [name for name in present if name.startswith(_ANCHOR) and name != node]
            if older or chain.TOP not in present:
                await chain.serve_from(anchor, node)
                await chain.resize(anchor, size)
            for name in older:
                await anchor.call("blockdev-del", {"node-name": name})
            return await self._outlet.open(anchor, size)
        finally:
            await anchor.disconnect()


async def read_only_view(host: Host, device: Path) -> Path:
    """Mounting a device's node read-only would not keep anybody from writing to the device."""
    return await loop.attach(host, device, "--read-only", "--direct-io=on")


def _outlet(host: Host, folder: Path, name: str, plan: Plan) -> Outlet:
    match plan.export:
        case Export.VDUSE:
            return Vduse(host, name)
        case Export.NBD:
            return Nbd(host, folder)
        case Export.VHOST_USER:
            return VhostUser(folder, writable=not plan.read_only)
        case _:
            return Fuse(host, folder, write_through=plan.multipath)
