"""Opens a LUN, and sets its catalog up if it is the first to do so."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from agent.storage.host import Host
from agent.storage.lun import slots, watchdog
from agent.storage.lun.backend import CATALOG, VOLUME_PREFIX, Backend
from agent.storage.lun.device_store import DeviceStore
from agent.storage.lun.errors import Unusable
from agent.storage.lun.file import FileBackend
from agent.storage.lun.group import Lease, VolumeGroup
from agent.storage.lun.holders import Holders
from agent.storage.lun.leased import LeasedGroup
from agent.storage.lun.locks import Locks
from agent.storage.lun.lvm import LogicalVolume
from agent.storage.lun.shared import SharedBackend, patiently
from agent.storage.lun.store import Store

# On the catalog's volume until it has a first record. Only this tells a new catalog from a destroyed one.
BLANK = "gpuplane-blank"
# Long enough for the leases of a host that died while setting up to expire.
_SET_UP_PATIENCE = 300


@dataclass(frozen=True)
class Lun:
    group: VolumeGroup
    store: Store


async def open_shared(
    host: Host,
    name: str,
    *,
    state: Path,
    devices: Sequence[Path] | None = None,
    require_watchdog: bool = True,
) -> Lun:
    """`state` is a folder that all of the driver's processes on this host share."""
    if require_watchdog:
        await watchdog.require_watchdog(host)
    locks = _locks(state)
    return await _open(await SharedBackend.open(host, name, devices=devices or (), locks=locks), state, locks)


async def open_file(host: Host, file: Path, *, state: Path, capacity: int) -> Lun:
    """Makes the file if there is none. Each `state` folder counts as a host, with leases of its own."""
    locks = _locks(state)
    backend = await FileBackend.open(host, _real(file), capacity=capacity, identity=str(_real(state)))
    return await _open(backend, state, locks)


async def _open(backend: Backend, state: Path, locks: Locks) -> Lun:
    store = DeviceStore(await patiently(partial(_catalog, backend, locks), _SET_UP_PATIENCE), backend.mutex)
    await store.read()
    return Lun(LeasedGroup(backend, Holders(state / "holders"), locks), store)


async def _catalog(backend: Backend, locks: Locks) -> Path:
    async with locks.holding(CATALOG) as lock:
        if not _is_set_up(await backend.lvm.volumes()):
            async with backend.mutex():
                await _set_up(backend, lock)
        return await backend.take(CATALOG, Lease.SHARED, lock)


async def _set_up(backend: Backend, lock: int) -> None:
    lvm = backend.lvm
    if _is_set_up(volumes := await lvm.volumes()):
        return
    if any(name.startswith(VOLUME_PREFIX) for name in volumes):
        raise Unusable(f"volume group {lvm.group} has volumes but no {CATALOG}: restore it with vgcfgrestore")
    if CATALOG not in volumes:
        await backend.create(CATALOG, slots.SIZE, lock, tags=[BLANK])
    await DeviceStore(await backend.take(CATALOG, Lease.EXCLUSIVE, lock), backend.mutex).initialise()
    await lvm.run("lvchange", f"--deltag={BLANK}", f"{lvm.group}/{CATALOG}", keep=[lock])
    await backend.take(CATALOG, Lease.SHARED, lock)


def _is_set_up(volumes: dict[str, LogicalVolume]) -> bool:
    return CATALOG in volumes and BLANK not in volumes[CATALOG].tags


def _locks(state: Path) -> Locks:
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    return Locks(state / "lun.lock")


def _real(path: Path) -> Path:
    return path.resolve()
