"""The volume group: the rules that both kinds share, above a backend."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from agent.storage.host import ProgramFailed
from agent.storage.lun.backend import VOLUME_PREFIX, Backend
from agent.storage.lun.errors import HeldElsewhere, NoSuchVolume, StillOpen, Unusable
from agent.storage.lun.group import Capacity, Lease
from agent.storage.lun.holders import Holders, Holding
from agent.storage.lun.locks import Locks
from agent.storage.lun.zeroing import zero

_NAME = re.compile(r"[a-z0-9-]{1,64}")


class LeasedGroup:
    """Each volume has a lock of its own, so a slow wipe delays nothing but calls on that volume."""

    def __init__(self, backend: Backend, holders: Holders, locks: Locks) -> None:
        self._backend = backend
        self._holders = holders
        self._locks = locks
        # As last listed. It spares an activation the command that checks whose the volume is.
        self._known: dict[str, int] = {}

    @property
    def extent(self) -> int:
        return self._backend.extent

    async def volumes(self) -> dict[str, int]:
        found = await self._backend.lvm.volumes()
        self._known = {
            name.removeprefix(VOLUME_PREFIX): volume.size
            for name, volume in found.items()
            if name.startswith(VOLUME_PREFIX)
        }
        return dict(self._known)

    async def capacity(self) -> Capacity:
        return await self._backend.capacity()

    async def create(self, name: str, size: int) -> int:
        volume, size = _lvm_name(name), self._rounded(size)
        async with self._locks.holding(volume) as lock:
            if existing := (await self.volumes()).get(name):
                return existing
            try:
                await self._backend.create(volume, size, lock)
            except ProgramFailed as failure:
                if "already exists" not in failure.stderr:
                    raise
                if existing := (await self.volumes()).get(name):
                    return existing
                raise Unusable(f"logical volume {volume} exists and is not ours: rename it") from failure
            self._known[name] = size
            return size

    async def extend(self, name: str, size: int) -> int:
        volume, size = _lvm_name(name), self._rounded(size)
        async with self._locks.holding(volume) as lock:
            if (current := await self._size(name)) < size:
                if Lease.SHARED in self._holders.of(name).holders.values():
                    raise HeldElsewhere(f"{volume} cannot grow while its lease is shared")
                await self._backend.extend(volume, size, lock)
                current = size
            await self._match_device(name, current, lock)
            return current

    async def shrink(self, name: str, size: int, holder: str) -> int:
        volume, size = _lvm_name(name), self._rounded(size)
        self._refuse_rival(name, Lease.EXCLUSIVE, holder)
        async with self._locks.holding(volume) as lock:
            current = await self._size(name)
            device = await self._whole_device(name, current, holder, lock)
            if size < current:
                await zero(self._backend.lvm.host, device, size, current, lock)
                await self._backend.shrink(volume, size, lock)
            return min(size, current)

    async def activate(self, name: str, lease: Lease, holder: str) -> Path:
        self._refuse_rival(name, lease, holder)
        async with self._locks.holding(_lvm_name(name)) as lock:
            return await self._activate(name, lease, holder, lock)

    async def deactivate(self, name: str, holder: str) -> None:
        volume = _lvm_name(name)
        if holder not in self._holders.of(name).holders:
            return
        async with self._locks.holding(volume) as lock:
            before = self._holders.of(name)
            if holder not in before.holders:
                return
            others = {other: lease for other, lease in before.holders.items() if other != holder}
            if not others:
                self._holders.put(name, replace(before, settled=False))
                try:
                    await self._backend.release(volume, lock)
                except StillOpen:
                    self._holders.put(name, before)
                    raise
            self._holders.put(name, replace(before, holders=others))

    async def held(self, holder: str) -> dict[str, Lease]:
        everything = self._holders.all().items()
        return {name: holding.holders[holder] for name, holding in everything if holder in holding.holders}

    async def holders(self) -> set[str]:
        return {holder for holding in self._holders.all().values() for holder in holding.holders}

    async def remove(self, name: str, holder: str) -> None:
        self._refuse_rival(name, Lease.EXCLUSIVE, holder)
        async with self._locks.holding(_lvm_name(name)) as lock:
            with suppress(NoSuchVolume):
                await self._wipe(name, holder, lock)
                await self._backend.remove(_lvm_name(name), lock)
            self._holders.put(name, Holding())
            self._known.pop(name, None)

    async def _activate(self, name: str, lease: Lease, holder: str, lock: int) -> Path:
        self._refuse_rival(name, lease, holder)
        volume, before = _lvm_name(name), self._holders.of(name)
        holders = {**before.holders, holder: lease}
        device = self._backend.device(volume)
        if not (device and before.settled and lease in before.holders.values()):
            if name not in self._known:
                await self._size(name)
            self._holders.put(name, Holding(holders, settled=False))
            try:
                device = await self._backend.take(volume, lease, lock)
            except (HeldElsewhere, NoSuchVolume):
                self._holders.put(name, before)
                raise
        self._holders.put(name, Holding(holders, settled=True))
        return device

    async def _wipe(self, name: str, holder: str, lock: int) -> None:
        size = await self._size(name)
        await zero(self._backend.lvm.host, await self._whole_device(name, size, holder, lock), 0, size, lock)

    async def _whole_device(self, name: str, size: int, holder: str, lock: int) -> Path:
        device = await self._activate(name, Lease.EXCLUSIVE, holder, lock)
        await self._match_device(name, size, lock)
        return device

    async def _match_device(self, name: str, size: int, lock: int) -> None:
        """They differ if a resize was cut short."""
        if (device := self._backend.device(_lvm_name(name))) and _device_size(device) != size:
            await self._backend.refresh(_lvm_name(name), lock)

    def _refuse_rival(self, name: str, lease: Lease, holder: str) -> None:
        volume = _lvm_name(name)
        if (rival := self._holders.of(name).rival(holder, lease)) is not None:
            raise HeldElsewhere(f"{volume} is held by {rival} on this host")

    async def _size(self, name: str) -> int:
        if size := (await self.volumes()).get(name):
            return size
        raise NoSuchVolume(f"volume group {self._backend.lvm.group} has no {_lvm_name(name)} of ours")

    def _rounded(self, size: int) -> int:
        if size <= 0:
            raise ValueError(f"a volume's size must be positive, not {size}")
        return -(-size // self.extent) * self.extent


def _lvm_name(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise ValueError(f"{name!r} is not a volume's name: use up to 64 of a-z, 0-9 and -")
    return VOLUME_PREFIX + name


def _device_size(device: Path) -> int:
    # From sysfs: opening the device would keep it from being deactivated meanwhile.
    number = device.stat().st_rdev
    return int(Path(f"/sys/dev/block/{os.major(number)}:{os.minor(number)}/size").read_text()) * 512
