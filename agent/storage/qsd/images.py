"""The QCOW2 image on a logical volume: its shape, and the room that it needs."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from agent.storage.host import Host

MIB = 2**20
# With subclusters this allocates in units of 4 KiB, so a small write after a snapshot copies nothing.
CLUSTER = 128 * 1024
_L2_ENTRY = 16
_REFCOUNT_ENTRY = 2


@dataclass(frozen=True)
class Image:
    name: str
    """The layer's id."""
    device: Path


def full_size(size: int) -> int:
    """The room for an image of that virtual size with every byte written."""
    clusters = -(-size // CLUSTER)
    # The rest is for the header and the top tables, which move when they grow.
    return clusters * (CLUSTER + _L2_ENTRY + _REFCOUNT_ENTRY + 1) + 4 * MIB


async def format_layer(host: Host, device: Path, size: int) -> None:
    """Write an empty image, whatever the device held. It names no backing file, and takes under 4 MiB."""
    shape = f"compat=1.1,cluster_size={CLUSTER},extended_l2=on"
    await host.run("qemu-img", "create", "-q", "-f", "qcow2", "-o", shape, device, size)
    # qemu-img writes through the page cache, and ignores a failure of its last flush.
    await host.run("sync", device)


async def used_bytes(host: Host, device: Path) -> int:
    """Where an image that nobody is writing ends. Reads all of its tables."""
    # 3 is for leaked clusters, which a crash leaves and which do no harm.
    report = await host.run("qemu-img", "check", "--output=json", "-T", "none", alone(device), ok=(0, 3))
    return int(json.loads(report)["image-end-offset"])


async def held_ranges(host: Host, device: Path) -> list[tuple[int, int]]:
    """The offset and length of all that a frozen layer decides by itself, zeros included."""
    report = await host.run("qemu-img", "map", "--output=json", alone(device, direct=True), timeout=3600)
    ranges: list[tuple[int, int]] = []
    for entry in json.loads(report):
        if not entry["present"]:
            continue
        if ranges and sum(ranges[-1]) == entry["start"]:
            ranges[-1] = (ranges[-1][0], ranges[-1][1] + entry["length"])
        else:
            ranges.append((entry["start"], entry["length"]))
    return ranges


def alone(device: Path, *, direct: bool = False) -> str:
    return stacked([device], direct=direct)


def stacked(devices: Iterable[Path], *, direct: bool) -> str:
    """How qemu-img names these layers, from the bottom up, with nothing beneath and nothing left to probe."""
    image: object = None
    for device in devices:
        file: dict[str, object] = {"driver": "host_device", "filename": str(device)}
        if direct:
            file["cache"] = {"direct": True}
        image = {"driver": "qcow2", "backing": image, "file": file}
    return "json:" + json.dumps(image)
