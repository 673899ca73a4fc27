"""Each piece of the controller's work holds leases under a name of its own.

Leases outlast a process. A job keeps its folder locked, so anybody on its host can tell that it was killed.
"""

import fcntl
import logging
import os
import secrets
import shutil
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from agent.storage.host import HostError
from agent.storage.lun.errors import LunError
from agent.storage.lun.group import Lease, VolumeGroup
from agent.storage.qsd import daemon
from agent.storage.qsd.images import Image

log = logging.getLogger(__name__)

_PREFIX = "controller-"


@dataclass(frozen=True)
class Job:
    name: str
    # Where its storage daemon runs, if it needs one.
    folder: Path
    group: VolumeGroup

    async def take(self, layer: str, lease: Lease) -> Image:
        return Image(layer, await self.group.activate(layer, lease, self.name))

    async def share(self, layers: Sequence[str]) -> list[Image]:
        return [await self.take(layer, Lease.SHARED) for layer in layers]


class Jobs:
    def __init__(self, group: VolumeGroup, state: Path) -> None:
        self._group = group
        self._folder = state / "jobs"
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A link is made with its content in one step, so racing processes agree.
        with suppress(FileExistsError):
            (self._folder / "host").symlink_to(secrets.token_hex(4))
        self._of_this_host = f"{_PREFIX}{(self._folder / 'host').readlink()}-"

    @asynccontextmanager
    async def start(self) -> AsyncIterator[Job]:
        """Its leases are given up at the end."""
        name = self._of_this_host + secrets.token_hex(4)
        unlocked = self._folder / f"new-{name}"
        unlocked.mkdir()
        lock = os.open(unlocked, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX)
            folder = unlocked.rename(self._folder / name)
            try:
                yield Job(name, folder, self._group)
            finally:
                await self._end(name)
        finally:
            os.close(lock)

    def is_local(self, name: str) -> bool:
        return name.startswith(self._of_this_host)

    def is_running(self, name: str) -> bool:
        """On this host."""
        try:
            lock = os.open(self._folder / name, os.O_RDONLY)
        except FileNotFoundError:
            return False
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        finally:
            os.close(lock)
        return False

    async def end_abandoned(self) -> None:
        """The node's driver calls this too: a killed controller may come back on another host."""
        names = {path.name for path in self._folder.iterdir()} | await self._group.holders()
        for name in sorted(names):
            if name.startswith(_PREFIX) and not self.is_running(name):
                await self._end(name)

    async def _end(self, name: str) -> None:
        try:
            await daemon.kill(self._folder / name)
            for layer in await self._group.held(name):
                await self._group.deactivate(layer, name)
        except (LunError, HostError) as error:
            log.warning("cannot give up the leases of %s yet: %s", name, error)
        else:
            shutil.rmtree(self._folder / name, ignore_errors=True)
