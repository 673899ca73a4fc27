"""The kernel's NBD client, on the daemon's Unix socket. A device lasts for one connection."""

import re
import secrets
from pathlib import Path

from agent.storage.export.outlet import appears, size_of
from agent.storage.host import Host, HostError
from agent.storage.qsd import exports
from agent.storage.qsd.daemon import Daemon

_EXPORT = "kernel"
# The kernel does not say whose a device is. So each has a note in the folder, which one shell makes or
# removes together with it, whatever becomes of the driver meanwhile.
_NOTE = "device-"
_CURRENT = _NOTE + "current"
_CONNECT = """
cd "$0" || exit
[ -e "$3" ] || { nbd-client -unix "$1" -name "$2" -block-size 512 >connecting && mv connecting "$3"; }
"""
_DISCONNECT = 'rm "$0" && nbd-client -d "$1"'


class Nbd:
    def __init__(self, host: Host, folder: Path) -> None:
        self._host = host
        self._folder = folder

    async def open(self, daemon: Daemon, size: int) -> Path:
        note = self._folder / _CURRENT
        if note.exists() and not await exports.is_served(daemon, _EXPORT):
            note.rename(self._folder / (_NOTE + secrets.token_hex(4)))
        await exports.serve(daemon, _EXPORT)
        if not note.exists():
            arguments = (self._folder, exports.SOCKET, _EXPORT, _CURRENT)
            await self._host.run("flock", self._folder, "sh", "-c", _CONNECT, *arguments, lasting=True)
        device = _device_in(note)
        await appears(lambda: device.exists() and size_of(device) >= size, f"connect {device}")
        return device

    async def close(self, *, keep: Path | None = None) -> None:
        for note in list(self._folder.glob(_NOTE + "*")):
            if (device := _device_in(note)) != keep:
                await self._host.run("sh", "-c", _DISCONNECT, note, device, lasting=True)

    async def clear(self) -> None:
        """A device is all that it has."""


def _device_in(note: Path) -> Path:
    said = note.read_text()
    if found := re.search(r"/dev/nbd[0-9]+", said):
        return Path(found[0])
    raise HostError(f"nbd-client named no device, so it may lack netlink support: {said.strip()}")
