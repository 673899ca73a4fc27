"""Sets the guests up as an administrator would a SAN's nodes: sanlock, its watchdog, and a shared group."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from testbed.guests.image import compile_checkout
from testbed.guests.machine import LUN, NAMES
from testbed.guests.pair import Guest, Pair, guest_pair
from testbed.storage import programs
from testbed.waiting import eventually

GROUP = "san"
# Half of sanlock's defaults, and a pairing that its manual suggests. A guest that is starved of CPU for 40 s
# loses its leases; with the next smaller pairing that is 16 s, which a loaded machine can reach.
IO_TIMEOUT = 5
WATCHDOG_TIMEOUT = 30
# After its last renewal, a host's leases are its own for this long.
LEASE_SECONDS = 8 * IO_TIMEOUT + WATCHDOG_TIMEOUT
# Without udev, nothing else would load them.
MODULES = ("i6300esb", "dm_multipath", "dm_round_robin", "vduse", "virtio_vdpa", "nbd", "fuse", "loop")

_CONFIGURE = """
mkdir -p /etc/lvm /etc/sanlock /run/lvm
cat >/etc/lvm/lvm.conf <<END
global {{ use_lvmlockd = 1 }}
local {{ host_id = {host_id} }}
devices {{ obtain_device_list_from_udev = 0 use_devicesfile = 0 global_filter = ["a|^{lun}$|", "r|.*|"] }}
activation {{ udev_sync = 0 udev_rules = 0 monitoring = 0 }}
END
cat >/etc/sanlock/sanlock.conf <<END
our_host_name = {name}
io_timeout = {io_timeout}
watchdog_fire_timeout = {watchdog_timeout}
END
modprobe -a {modules}
wdmd -G root -S 0
sanlock daemon -U root -G root -w 1
"""


@contextmanager
def ready_pair() -> Iterator[Pair]:
    """A new one, unless GPUPLANE_GUESTS names the folder of one that `python -m testbed.guests up` keeps."""
    if folder := os.environ.get("GPUPLANE_GUESTS"):
        compile_checkout()
        yield Pair(Path(folder))
        return
    with guest_pair([programs.root()]) as pair:
        asyncio.run(start(pair))
        yield pair


async def start(pair: Pair) -> None:
    """Boot both, make the group, and have both join it."""
    await asyncio.gather(*map(boot_with_lock_managers, pair))
    await create_group(pair.a)
    await join(pair.b)


async def restart(guest: Guest) -> None:
    await boot_with_lock_managers(guest)
    await join(guest)


async def boot_with_lock_managers(guest: Guest) -> None:
    await guest.boot()
    script = _CONFIGURE.format(
        name=guest.name,
        host_id=NAMES.index(guest.name) + 1,
        lun=LUN,
        io_timeout=IO_TIMEOUT,
        watchdog_timeout=WATCHDOG_TIMEOUT,
        modules=" ".join(MODULES),
    )
    await guest.shell(script)
    await eventually(lambda: _succeeds(guest, "sanlock", "client", "status"))
    await guest.run("lvmlockd", "--gl-type", "sanlock", "--sanlock-timeout", IO_TIMEOUT)
    await eventually(lambda: _succeeds(guest, "lvmlockctl", "--info"))


async def create_group(guest: Guest) -> None:
    await guest.run("vgcreate", "--shared", GROUP, LUN)


async def join(guest: Guest) -> None:
    # The first try may fail while the other host's lease is still being examined.
    await eventually(lambda: _succeeds(guest, "vgchange", "--lock-start", GROUP), within=3 * LEASE_SECONDS)


async def _succeeds(guest: Guest, *command: str) -> bool:
    return (await guest.attempt(*command)).status == 0
