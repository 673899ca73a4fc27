"""A daemon's exports, and its NBD server and client, by which one daemon serves another."""

import asyncio
from collections.abc import Mapping

from agent.storage.qsd.chain import TOP
from agent.storage.qsd.daemon import PATIENCE_SECONDS, Daemon, DaemonError

SOCKET = "nbd"
# Of the files in a daemon's folder on which it mounts an export. They stay mounted if it dies.
FUSE_PREFIX = "fuse-"
_NBD = "nbd-"
# Requests wait for a server that has gone, and are sent again when it is back. None fails for that.
_FOREVER = 2**31 - 1
_CONNECT_SECONDS = 20


async def listed(daemon: Daemon) -> list[str]:
    return [export["id"] for export in await daemon.call("query-block-exports")]


async def add(daemon: Daemon, kind: str, name: str, options: Mapping[str, object]) -> None:
    await daemon.call(
        "block-export-add", {"type": kind, "id": name, "node-name": TOP, "writable": True, **options}
    )


async def remove(daemon: Daemon, name: str) -> None:
    """Its clients are cut off. On return, none of their requests is left that could still write."""
    asked = False
    async with asyncio.timeout(PATIENCE_SECONDS):
        while found := [each for each in await daemon.call("query-block-exports") if each["id"] == name]:
            if asked or found[0]["shutting-down"]:
                await asyncio.sleep(0.005)
            else:
                await daemon.call("block-export-del", {"id": name, "mode": "hard"})
                asked = True


async def is_served(daemon: Daemon, name: str) -> bool:
    return _NBD + name in await listed(daemon)


async def serve(daemon: Daemon, name: str) -> None:
    """Over NBD, on the socket in the daemon's folder. Write-through, since its clients outlive a daemon."""
    if await is_served(daemon, name):
        return
    try:
        await daemon.call("nbd-server-start", {"addr": {"type": "unix", "data": {"path": SOCKET}}})
    except DaemonError as error:
        # No query says so.
        if "already running" not in str(error):
            raise
    await add(daemon, "nbd", _NBD + name, {"name": name, "writethrough": True})


async def stop_serving(daemon: Daemon, name: str) -> None:
    await remove(daemon, _NBD + name)


async def stop_serving_all(daemon: Daemon) -> None:
    """NBD cannot tell a client of a new size, so the daemon refuses a resize while it serves any."""
    for name in await listed(daemon):
        if name.startswith(_NBD):
            await remove(daemon, name)


async def connect(daemon: Daemon, node: str, name: str, options: Mapping[str, object]) -> None:
    """Add a node that is another daemon's export. `options` say where that is."""
    patience = {"reconnect-delay": _FOREVER, "open-timeout": _CONNECT_SECONDS}
    caching = {"cache": {"direct": True}, "discard": "unmap"}
    await daemon.call(
        "blockdev-add", {"driver": "nbd", "node-name": node, "export": name, **patience, **caching, **options}
    )


async def connect_to_parent(daemon: Daemon, node: str, name: str) -> None:
    """To the daemon of the folder above this one's."""
    await connect(daemon, node, name, {"server": {"type": "unix", "path": f"../{SOCKET}"}})
