"""The emulated hardware of a guest, as QEMU's arguments."""

import sys
from dataclasses import dataclass
from pathlib import Path

from testbed.guests.image import CHECKOUT, Image

NAMES = ("a", "b")
# The one disk that both guests have, as they see it.
LUN = "/dev/vda"


def address_of(name: str) -> str:
    """On the link between the two, which leads nowhere else."""
    return f"10.77.0.{NAMES.index(name) + 1}"


@dataclass(frozen=True)
class Machine:
    image: Image
    folder: Path
    layers: list[Path]
    memory_mib: int

    def command(self, name: str, *, serial_line: int, events: int) -> list[str]:
        own = self.folder / name
        [peer] = (self.folder / other for other in NAMES if other != name)
        kernel_options = (
            "console=ttyS0 loglevel=5 panic=-1 mitigations=off cryptomgr.notests no_timer_check tsc=reliable "
            f"init_on_alloc=0 name={name} address={address_of(name)}"
        )
        link = f"local.type=unix,local.path={own}/link,remote.type=unix,remote.path={peer}/link"
        options = [
            ("-accel", "tcg,tb-size=256"),
            # Vector instructions newer than these are slower emulated than done without.
            ("-cpu", "Westmere"),
            ("-m", str(self.memory_mib)),
            ("-display", "none"),
            # A reset ends the guest, so that a test sees it.
            ("-action", "reboot=shutdown"),
            ("-kernel", str(self.image.kernel)),
            ("-initrd", str(self.folder / "initramfs")),
            ("-append", kernel_options),
            ("-chardev", f"file,id=console,path={own}/console.log,append=on"),
            ("-serial", "chardev:console"),
            ("-chardev", f"socket,id=events,fd={events}"),
            ("-mon", "events,mode=control"),
            ("-qmp", f"unix:{own}/monitor.sock,server=on,wait=off"),
            ("-chardev", f"socket,id=line,fd={serial_line}"),
            ("-device", "virtio-serial-pci"),
            ("-device", "virtserialport,chardev=line"),
            ("-device", "virtio-rng-pci"),
            ("-device", "i6300esb"),
            # The two share the machine's page cache, which is as coherent as a SAN and outlives them both.
            ("-blockdev", f"file,node-name=lun,filename={self.folder}/lun,locking=off,cache.no-flush=on"),
            # Like an array whose cache has a battery. The host's tests have a LUN that needs flushes.
            ("-device", "virtio-blk-pci,id=disk,drive=lun,share-rw=on,write-cache=off"),
            ("-netdev", f"dgram,id=link,{link}"),
            ("-device", f"virtio-net-pci,netdev=link,romfile=,mac=52:54:00:00:00:0{NAMES.index(name) + 1}"),
            *(("-virtfs", share) for share in self._shares()),
        ]
        return [*self.image.emulator(), "-nodefaults", *(word for option in options for word in option)]

    def _shares(self) -> list[str]:
        read_only = {
            "machine": "/",
            "modules": self.image.modules,
            "checkout": CHECKOUT,
            "python": sys.prefix,
            **{layer_tag(position): layer for position, layer in enumerate(self.layers)},
        }
        common = "local,security_model=none,multidevs=remap"
        return [
            *(f"{common},mount_tag={tag},path={path},readonly=on" for tag, path in read_only.items()),
            f"{common},mount_tag=exchange,path={self.folder}/exchange",
        ]


def layer_tag(position: int) -> str:
    return f"layer{position}"
