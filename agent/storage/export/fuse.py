"""The last resort: the daemon shows the volume as a file, and a loop device makes that a disk."""

import asyncio
import secrets
from pathlib import Path

from agent.storage import mounts
from agent.storage.export import loop
from agent.storage.export.outlet import size_of
from agent.storage.host import Host
from agent.storage.qsd import exports
from agent.storage.qsd.daemon import PATIENCE_SECONDS, Daemon


class Fuse:
    def __init__(self, host: Host, folder: Path, *, write_through: bool) -> None:
        self._host = host
        self._folder = folder
        self._write_through = write_through

    async def open(self, daemon: Daemon, size: int) -> Path:
        name = next(
            (name for name in await exports.listed(daemon) if name.startswith(exports.FUSE_PREFIX)), None
        )
        if name is None:
            # A dead daemon's file stays mounted for as long as its loop device is in use.
            name = exports.FUSE_PREFIX + secrets.token_hex(4)
            (self._folder / name).touch(mode=0o600)
            options = {"mountpoint": str(self._folder / name), "allow-other": "off"}
            await exports.add(daemon, "fuse", name, {**options, "writethrough": self._write_through})
        # Never with direct I/O: the daemon mixes up the data of FUSE writes that overlap in time.
        device = await loop.attach(self._host, self._folder / name, "--direct-io=off")
        async with asyncio.timeout(PATIENCE_SECONDS):
            while size_of(device) < size:
                # The kernel keeps the file's old size for a second, unless it is made to ask.
                await self._host.run("stat", "--cached=never", "--format=%s", self._folder / name)
                await loop.follow_size(self._host, device)
        return device

    async def close(self, *, keep: Path | None = None) -> None:
        for file in self._files():
            if keep is None:
                await loop.detach(self._host, file)
            elif loop.on(file) != keep:
                await loop.detach(self._host, file)
                await self._remove(file)

    async def clear(self) -> None:
        for file in self._files():
            await self._remove(file)

    async def _remove(self, file: Path) -> None:
        await mounts.unmount(self._host, file)
        file.unlink()  # noqa: ASYNC240

    def _files(self) -> list[Path]:
        return [file for file in self._folder.iterdir() if file.name.startswith(exports.FUSE_PREFIX)]
