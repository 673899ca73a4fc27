"""A volume group in a sparse file, for a machine with no SAN. It needs no device-mapper.

LVM keeps the metadata. Each logical volume starts a lane as long as the group's capacity, so it can grow in
place, and a loop device on its extents stands in for activation. Those devices' labels are the leases.
"""

import asyncio
import hashlib
import os
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import NamedTuple, Self

from agent.storage.host import Host, ProgramFailed, to_the_end
from agent.storage.lun import loops
from agent.storage.lun.backend import CATALOG, MUTEX, VOLUME_PREFIX
from agent.storage.lun.errors import HeldElsewhere, NoSpace, NoSuchVolume, Unusable
from agent.storage.lun.group import Capacity, Lease
from agent.storage.lun.locks import Locks
from agent.storage.lun.lvm import LogicalVolume, Lvm

GROUP = "gpuplane-file"
EXTENT = 4 * 2**20
MAX_CAPACITY = 256 * 2**30
_LANES = 256
_SHORTEST_LANE = 64 * 2**20
# Half of the longest file that ext4 allows.
_LONGEST_FILE = 8 * 2**40
_METADATA = 4 * 2**20
_CAPACITY_TAG = "capacity="
_ALLOCATION = "allocation"


class _Label(NamedTuple):
    host: str
    volume: str
    lease: str

    def __str__(self) -> str:
        return " ".join(self)


class FileBackend:
    extent = EXTENT

    def __init__(self, lvm: Lvm, file: Path, whole: Path, capacity: int, locks: Locks, host: str) -> None:
        self.lvm = lvm
        self._file = file
        self._whole = whole
        self._capacity = capacity
        self._lane = _lane(capacity) // EXTENT
        self._locks = locks
        self._host = _short(host)

    @classmethod
    async def open(cls, host: Host, file: Path, *, capacity: int, identity: str) -> Self:
        """`capacity` applies if the file has to be made. Backends with one `identity` are one host."""
        if not EXTENT <= capacity <= MAX_CAPACITY:
            raise Unusable(f"a volume group in a file holds from 4 MiB to 256 GiB, not {capacity} bytes")
        _make_private(file)
        locks = Locks(_private(file) / "locks")
        async with locks.holding(_ALLOCATION) as lock:
            if not await asyncio.to_thread(file.exists):
                await _make(host, file, capacity // EXTENT * EXTENT, lock)
            attached = loops.on(file, offset=0)
            whole = attached[0].device if attached else loops.attach(file, offset=0, size=0, label=GROUP)
            lvm = _lvm(host, file, whole)
            try:
                [group] = await lvm.report("vgs", "vg_tags", GROUP)
            except ProgramFailed as failure:
                if not attached:
                    await detach(file)
                raise Unusable(
                    f"{file} exists and holds no volume group of ours: name a new file"
                ) from failure
        return cls(lvm, file, whole, int(group["vg_tags"].removeprefix(_CAPACITY_TAG)), locks, identity)

    async def capacity(self) -> Capacity:
        return Capacity(self._capacity, self._free(await self.lvm.volumes()))

    async def create(self, name: str, size: int, lock: int, tags: Sequence[str] = ()) -> None:
        async with self._locks.holding(_ALLOCATION) as allocation:
            volumes = await self.lvm.volumes()
            if name != CATALOG:
                self._require(size, volumes)
            taken = {volume.first_extent for volume in volumes.values()}
            starts = range(0, _lanes(self._capacity) * self._lane, self._lane)
            if (start := next((start for start in starts if start not in taken), None)) is None:
                raise NoSpace(f"{self._file} has room for {len(starts) - 1} logical volumes")
            options = (*(f"--addtag={tag}" for tag in tags), "--alloc=contiguous", self._range(start))
            await self.lvm.create(name, size, *options, keep=[lock, allocation])

    async def extend(self, name: str, size: int, lock: int) -> None:
        async with self._locks.holding(_ALLOCATION) as allocation:
            volumes = await self.lvm.volumes()
            start, current = _place(name, volumes)
            self._refuse_other_hosts(name, Lease.EXCLUSIVE)
            self._require(size - current, volumes)
            arguments = (f"--size={size}b", f"{GROUP}/{name}", self._range(start))
            await self.lvm.run("lvextend", *arguments, keep=[lock, allocation])
            self._resize(name, size)

    async def shrink(self, name: str, size: int, lock: int) -> None:
        await self.lvm.reduce(name, size, keep=[lock])
        self._resize(name, size)

    async def refresh(self, name: str, lock: int) -> None:
        self._resize(name, _place(name, await self.lvm.volumes())[1])

    async def remove(self, name: str, lock: int) -> None:
        async with self._locks.holding(_ALLOCATION) as allocation:
            await self.release(name, lock)
            await self.lvm.run("lvremove", "--yes", f"{GROUP}/{name}", keep=[lock, allocation])

    async def take(self, name: str, lease: Lease, lock: int) -> Path:
        label = str(_Label(self._host, _short(name), lease))
        async with self._locks.holding(_ALLOCATION):
            self._refuse_other_hosts(name, lease)
            if loop := self._loop(name):
                loops.change(loop, size=loop.size, label=label)
                return loop.device
            start, size = _place(name, await self.lvm.volumes())
            return loops.attach(self._file, offset=_METADATA + start * EXTENT, size=size, label=label)

    async def release(self, name: str, lock: int) -> None:
        if loop := self._loop(name):
            await to_the_end(asyncio.to_thread(loops.detach, loop))

    def device(self, name: str) -> Path | None:
        return loop.device if (loop := self._loop(name)) else None

    def mutex(self) -> AbstractAsyncContextManager[object]:
        return self._locks.holding(MUTEX)

    def _leases(self, name: str) -> list[tuple[_Label, loops.Loop]]:
        labelled = ((loop.label.split(), loop) for loop in loops.on(self._file))
        return [(_Label(*words), loop) for words, loop in labelled if words[1:-1] == [_short(name)]]

    def _loop(self, name: str) -> loops.Loop | None:
        return next((loop for label, loop in self._leases(name) if label.host == self._host), None)

    def _refuse_other_hosts(self, name: str, lease: Lease) -> None:
        for label, _ in self._leases(name):
            if label.host != self._host and Lease.EXCLUSIVE in (label.lease, lease):
                raise HeldElsewhere(f"{name} is held by another host")

    def _resize(self, name: str, size: int) -> None:
        if loop := self._loop(name):
            loops.change(loop, size=size, label=loop.label)

    def _range(self, start: int) -> str:
        return f"{self._whole}:{start}-{start + self._lane - 1}"

    def _free(self, volumes: dict[str, LogicalVolume]) -> int:
        return self._capacity - sum(v.size for name, v in volumes.items() if name.startswith(VOLUME_PREFIX))

    def _require(self, size: int, volumes: dict[str, LogicalVolume]) -> None:
        if size > (free := self._free(volumes)):
            raise NoSpace(f"{size} bytes are needed, and {self._file} has {free} free")


async def detach(file: Path) -> None:
    """Drop every loop device on the file, and so every lease. Raises StillOpen if one is in use."""
    for loop in loops.on(file):
        await asyncio.to_thread(loops.detach, loop)


async def _make(host: Host, file: Path, capacity: int, lock: int) -> None:
    """Under another name, so that a file that exists is never one to be formatted."""
    draft = _private(file) / "draft"
    await detach(draft)
    draft.unlink(missing_ok=True)
    draft.touch(mode=0o600)
    try:
        os.truncate(draft, _METADATA + _lanes(capacity) * _lane(capacity))
    except OSError as error:
        raise Unusable(f"the file system of {file} cannot hold a large sparse file: {error}") from error
    try:
        whole = loops.attach(draft, offset=0, size=0, label=GROUP)
        await _lvm(host, file, whole).run(
            "vgcreate",
            *(f"--physicalextentsize={EXTENT}b", f"--dataalignment={_METADATA}b", "--setautoactivation=n"),
            *(f"--addtag={_CAPACITY_TAG}{capacity}", GROUP, whole),
            keep=[lock],
        )
    finally:
        await detach(draft)
    draft.rename(file)


def _lvm(host: Host, file: Path, whole: Path) -> Lvm:
    """It neither reads nor writes the machine's own LVM settings, locks, hints and backups."""
    private = _private(file)
    quoted = str(private).replace("\\", "\\\\").replace('"', '\\"')
    settings = (
        f'global/locking_dir="{quoted}"',
        *("global/activation=0", "global/notify_dbus=0", "backup/backup=0", 'devices/hints="none"'),
        *("devices/obtain_device_list_from_udev=0", "devices/multipath_component_detection=0"),
    )
    return Lvm(host, GROUP, [whole], settings=settings, environment={"LVM_SYSTEM_DIR": str(private)})


def _make_private(file: Path) -> None:
    if file.exists() and not file.is_file():
        raise Unusable(f"{file} is not a regular file: name a new file")
    try:
        _private(file).mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise Unusable(f"cannot make {_private(file)}: {error.strerror}") from error


def _private(file: Path) -> Path:
    return file.with_name(f"{file.name}.lvm")


def _lane(capacity: int) -> int:
    return max(capacity, _SHORTEST_LANE)


def _lanes(capacity: int) -> int:
    return min(_LANES, _LONGEST_FILE // _lane(capacity))


def _place(name: str, volumes: dict[str, LogicalVolume]) -> tuple[int, int]:
    if (volume := volumes.get(name)) is None or volume.first_extent is None:
        raise NoSuchVolume(f"volume group {GROUP} has no {name}")
    return volume.first_extent, volume.size


def _short(name: str) -> str:
    """A label has room for 63 bytes."""
    return hashlib.sha256(name.encode()).hexdigest()[:24]
