"""A socket for a virtual machine's vhost-user-blk device. The node's kernel sees no disk."""

import asyncio
import socket
import struct
from contextlib import suppress
from pathlib import Path

from agent.storage.qsd import exports
from agent.storage.qsd.daemon import PATIENCE_SECONDS, Daemon, dial

SOCKET = "vhost-user.sock"
_EXPORT = "vhost-user"
_GET_FEATURES = struct.pack("=III", 1, 1, 0)


class VhostUser:
    def __init__(self, folder: Path, *, writable: bool) -> None:
        # The Pod gets a folder, in which a new daemon's socket can take the old one's place.
        self._shown = folder / _EXPORT
        self._writable = writable

    async def open(self, daemon: Daemon, size: int) -> Path:
        if _EXPORT not in await exports.listed(daemon):
            self._shown.mkdir(exist_ok=True)
            address = {"type": "unix", "path": f"{_EXPORT}/{SOCKET}"}
            options = {"addr": address, "writable": self._writable, "writethrough": True}
            await exports.add(daemon, "vhost-user-blk", _EXPORT, options)
            await self._visit()
        # For whichever user the Pod runs as. On the node, the folders above keep all but root out.
        self._shown.chmod(0o755)
        (self._shown / SOCKET).chmod(0o666)
        return self._shown

    async def _visit(self) -> None:
        """QEMU 10.0 crashes when it resizes a volume whose socket has never had a client."""
        loop = asyncio.get_running_loop()
        # It hangs up if a machine has been quicker, which does as well.
        with dial(self._shown, SOCKET) as connection, suppress(ConnectionError):
            async with asyncio.timeout(PATIENCE_SECONDS):
                await loop.sock_sendall(connection, _GET_FEATURES)
                # It takes one client at a time, so wait until it has seen this one off.
                connection.shutdown(socket.SHUT_WR)
                while await loop.sock_recv(connection, 64):
                    pass

    async def close(self, *, keep: Path | None = None) -> None:
        """It has no device."""

    async def clear(self) -> None:
        (self._shown / SOCKET).unlink(missing_ok=True)
