"""A volume group that hosts share through lvmlockd and sanlock."""

import asyncio
import logging
import os
import random
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Self, TypeVar

from agent.storage.host import Host, HostError, ProgramFailed, to_the_end
from agent.storage.lun.backend import MUTEX
from agent.storage.lun.disks import trusted_disks
from agent.storage.lun.errors import HeldElsewhere, NoSuchVolume, Unusable
from agent.storage.lun.group import Capacity, Lease
from agent.storage.lun.locks import Locks
from agent.storage.lun.lvm import Lvm

T = TypeVar("T")
log = logging.getLogger(__name__)

_MUTEX_PATIENCE = 60
# A host that did not leave the lockspace waits out its own old lease: 140 s and more, by default.
_START_PATIENCE = 600
_START_TRIES = 5
_MISCONFIGURED = re.compile(
    r"start failed: (lvmlockd is not enabled|invalid sanlock host_id.*)|requires lvmlockd"
)
# Runs its arguments once nobody is left who could write to its input.
_AT_END_OF_INPUT = 'read _; for _ in 1 2 3 4 5; do "$@" && exit; sleep 1; done; exit 1'


class SharedBackend:
    def __init__(self, lvm: Lvm, extent: int, locks: Locks) -> None:
        self.lvm = lvm
        self.extent = extent
        self._locks = locks

    @classmethod
    async def open(cls, host: Host, group: str, *, devices: Sequence[Path], locks: Locks) -> Self:
        """Joins the lockspace. Without `devices`, the group is looked for on the node's own disks."""
        if not re.fullmatch(r"[A-Za-z0-9+_.][A-Za-z0-9+_.-]*", group):
            raise Unusable(f"{group!r} is not the name of a volume group")
        find = None if devices else partial(_devices_of, host, group)
        lvm = Lvm(host, group, await find() if find else devices, find_devices=find)
        [found, *_] = await _describe(lvm, "vg_lock_type,vg_extent_size")
        if found["vg_lock_type"] != "sanlock":
            raise Unusable(
                f"volume group {group} is not shared through sanlock: make it with `vgcreate --shared`"
            )
        await _start_lockspace(lvm)
        backend = cls(lvm, int(found["vg_extent_size"]), locks)
        await backend._prepare_mutex()
        return backend

    async def capacity(self) -> Capacity:
        [group] = await self.lvm.report("vgs", "vg_size,vg_free,vg_missing_pv_count", self.lvm.group)
        if int(group["vg_missing_pv_count"]) and await self.lvm.follow_new_devices():
            return await self.capacity()
        return Capacity(int(group["vg_size"]), int(group["vg_free"]))

    async def create(self, name: str, size: int, lock: int, tags: Sequence[str] = ()) -> None:
        await self.lvm.create(name, size, *(f"--addtag={tag}" for tag in tags), keep=[lock])

    async def extend(self, name: str, size: int, lock: int) -> None:
        await self.lvm.run("lvextend", f"--size={size}b", self._path(name), keep=[lock])

    async def shrink(self, name: str, size: int, lock: int) -> None:
        await self.lvm.reduce(name, size, keep=[lock])

    async def refresh(self, name: str, lock: int) -> None:
        await self.lvm.run("lvchange", "--refresh", self._path(name), keep=[lock])

    async def remove(self, name: str, lock: int) -> None:
        await self.lvm.run("lvremove", "--yes", self._path(name), keep=[lock])

    async def take(self, name: str, lease: Lease, lock: int) -> Path:
        await self._take(name, lease, [lock])
        return self._device(name)

    async def release(self, name: str, lock: int) -> None:
        with suppress(NoSuchVolume):
            await self.lvm.run("lvchange", "--activate=n", self._path(name), keep=[lock])

    def device(self, name: str) -> Path | None:
        return device if (device := self._device(name)).exists() else None

    @asynccontextmanager
    async def mutex(self) -> AsyncIterator[None]:
        """A lease outlives the process that took it, so a process outside the Pod waits to give it up."""
        async with self._locks.holding(MUTEX) as lock:
            watched, alive = os.pipe()
            release = self.lvm.command("lvchange", "--activate=n", self._path(MUTEX))
            guard = self.lvm.host.run(
                "sh",
                "-c",
                _AT_END_OF_INPUT,
                "sh",
                *release,
                stdin=watched,
                timeout=None,
                keep=[lock],
                lasting=True,
            )
            guardian = asyncio.create_task(guard)
            try:
                await patiently(partial(self._take, MUTEX, Lease.EXCLUSIVE, [lock, alive]), _MUTEX_PATIENCE)
                yield
            finally:
                os.close(alive)
                try:
                    await to_the_end(self._see_released(guardian, lock))
                finally:
                    os.close(watched)

    async def _see_released(self, guardian: Awaitable[str], lock: int) -> None:
        try:
            await guardian
        except HostError:
            await self.release(MUTEX, lock)

    async def _prepare_mutex(self) -> None:
        async with self._locks.holding(MUTEX) as lock:
            if MUTEX in await self.lvm.volumes():
                # Nobody here has the mutex, so a lease on it is one whose holder died with its guardian.
                await self.release(MUTEX, lock)
                return
            try:
                await self.create(MUTEX, self.extent, lock)
            except ProgramFailed:
                if MUTEX not in await self.lvm.volumes():
                    raise

    async def _take(self, name: str, lease: Lease, keep: Sequence[int]) -> None:
        mode = "ey" if lease is Lease.EXCLUSIVE else "sy"
        await self.lvm.run(
            "lvchange", f"--activate={mode}", "--ignoreactivationskip", self._path(name), keep=keep
        )

    def _path(self, name: str) -> str:
        return f"{self.lvm.group}/{name}"

    def _device(self, name: str) -> Path:
        return Path("/dev/mapper", "-".join(part.replace("-", "--") for part in (self.lvm.group, name)))


async def patiently(attempt: Callable[[], Awaitable[T]], seconds: float) -> T:
    """sanlock keeps no queue for a lease. Pauses are random, so that rivals fall out of step."""
    clock = asyncio.get_running_loop().time
    deadline = clock() + seconds
    while True:
        try:
            return await attempt()
        except HeldElsewhere:
            if clock() > deadline:
                raise
        await asyncio.sleep(random.uniform(0.02, 0.3))


async def _describe(lvm: Lvm, columns: str) -> list[dict[str, str]]:
    try:
        # Read without a lock, which cannot be had before the lockspace is started.
        return await lvm.report("vgs", columns, "--shared", "--nolocking", lvm.group)
    except ProgramFailed as failure:
        raise Unusable(
            f"cannot read volume group {lvm.group} on this node: {failure.stderr.strip()}"
        ) from failure


async def _devices_of(host: Host, group: str) -> list[Path]:
    if not (disks := trusted_disks()):
        raise Unusable(f"this node has no disk on which to look for volume group {group}")
    names = sorted(row["pv_name"] for row in await _describe(Lvm(host, group, disks), "pv_name"))
    return [Path(name) for name in names if name.startswith("/")]


async def _start_lockspace(lvm: Lvm) -> None:
    for tries_left in reversed(range(_START_TRIES)):
        try:
            await lvm.run("vgchange", "--lockstart", lvm.group, timeout=_START_PATIENCE)
            return
        except ProgramFailed as failure:
            if _MISCONFIGURED.search(failure.stderr) or not tries_left:
                raise Unusable(
                    f"cannot join the lockspace of {lvm.group}: {failure.stderr.strip()}. Each node needs "
                    "lvmlockd and sanlock running, use_lvmlockd=1, and a host_id of its own"
                ) from failure
            log.warning("could not join the lockspace of %s yet: %s", lvm.group, failure)
        await asyncio.sleep(2)
