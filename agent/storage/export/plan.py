"""Which export a volume gets, of those that this node's kernel has."""

from pathlib import Path

from agent.storage.catalog.model import Attachment, Export, Record
from agent.storage.errors import WrongState
from agent.storage.export import multipath, vduse
from agent.storage.host import Host

_NEEDS = {
    Export.VDUSE: "the modules vduse, virtio_vdpa and dm_multipath, and the programs vdpa and dmsetup",
    Export.NBD: "the modules nbd and dm_multipath, and the programs nbd-client and dmsetup",
    Export.FUSE: "/dev/fuse and loop devices",
}


class Plan(Record, frozen=True):
    """Fixed for as long as the volume is staged."""

    export: Export
    multipath: bool = False
    # A second daemon holds the export, and waits while the first is replaced at a handover.
    anchored: bool = False
    read_only: bool = False

    @property
    def pauses_when_full(self) -> bool:
        """A loop device may report ENOSPC as such, and multipath passes that error on."""
        return self.export in (Export.VDUSE, Export.NBD)


class Kernel(Record, frozen=True):
    # In the order of preference.
    exports: tuple[Export, ...]
    multipath: bool


async def examine(host: Host) -> Kernel:
    """It loads no module: that is for the node's administrator."""
    paths = _exist(multipath.CONTROL, "/sys/module/dm_multipath") and await host.has("dmsetup")
    works = {
        Export.VDUSE: paths
        and _exist(vduse.CONTROL, "/sys/bus/vdpa/drivers/virtio_vdpa")
        and await host.has("vdpa"),
        Export.NBD: paths and _exist("/sys/module/nbd") and await host.has("nbd-client"),
        Export.FUSE: _exist("/dev/fuse", "/dev/loop-control"),
    }
    return Kernel(tuple(export for export in works if works[export]), paths)


def choose(kernel: Kernel, wanted: Export, attachment: Attachment) -> Plan:
    if wanted is Export.VHOST_USER:
        return Plan(wanted, anchored=attachment.multi_node, read_only=attachment.read_only)
    export = next(iter(kernel.exports), Export.FUSE) if wanted is Export.AUTO else wanted
    if export not in kernel.exports:
        raise WrongState(f"this node cannot export a volume over {export}: that needs {_NEEDS[export]}")
    if export is Export.FUSE and attachment.multi_node:
        # Also where there is multipath: a daemon with a writable FUSE export refuses to serve a second node.
        return Plan(export, anchored=True)
    return Plan(export, kernel.multipath)


def _exist(*paths: Path | str) -> bool:
    return all(Path(path).exists() for path in paths)
