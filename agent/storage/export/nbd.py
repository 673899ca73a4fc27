"""The kernel's NBD client, on the daemon's Unix socket. A device lasts for one connection."""

import re
from pathlib import Path

from agent.storage.export.outlet import appears, size_of
from agent.storage.host import Host, HostError
from agent.storage.qsd import exports
from agent.storage.qsd.daemon import Daemon

_EXPORT = "kernel"
# The kernel does not say whose a device is. So it has a note in the folder, which one shell makes or removes
# together with it, whatever becomes of the driver meanwhile.
_NOTE = "device"
# nbd-client takes a bare name that begins with "nbd" for an entry of /etc/nbdtab.
_CONNECT = f"""[ -e {_NOTE} ] && exit
nbd-client -unix ./{exports.SOCKET} -name {_EXPORT} -block-size 512 >connecting && mv connecting {_NOTE}"""
_DISCONNECT = f"""[ -e {_NOTE} ] || exit 0
device=$(grep -o '/dev/nbd[0-9]*' {_NOTE}); rm {_NOTE} && [ -z "$device" ] || nbd-client -d "$device"
"""


class Nbd:
    def __init__(self, host: Host, folder: Path) -> None:
        self._host = host
        self._folder = folder

    async def open(self, daemon: Daemon, size: int) -> Path:
        if not await exports.is_served(daemon, _EXPORT):
            # The kernel keeps what was in flight on a dead connection until it is told to disconnect, and
            # multipath changes paths only once that is back. The old number is not reused while it is open.
            await self.close()
            await exports.serve(daemon, _EXPORT)
        await self._shell(_CONNECT)
        said = (self._folder / _NOTE).read_text()
        if not (found := re.search(r"/dev/nbd[0-9]+", said)):
            raise HostError(f"nbd-client named no device, so it may lack netlink support: {said.strip()}")
        device = Path(found[0])
        await appears(lambda: device.exists() and size_of(device) >= size, f"connect {device}")
        return device

    async def close(self, *, keep: Path | None = None) -> None:
        """Requests that are in flight fail."""
        if keep is None:
            await self._shell(_DISCONNECT)

    async def clear(self) -> None:
        """A device is all that it has."""

    async def _shell(self, script: str) -> None:
        await self._host.run("env", "-C", self._folder, "flock", ".", "sh", "-c", script, lasting=True)
