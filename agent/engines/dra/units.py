"""What a pool's units are called under DRA. Claims keep these names for a Pod's life: never change them."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from agent.engines.interface import Serving, pool_tag
from agent.hardware.interface import Partition
from gpuplane.api import names

# What the longest pool's name and its tag leave of the 253 characters.
_LONGEST_NODE = 180
_DEVICE = re.compile(r"gpu-(?P<uuid>.+?)(-m(?P<start>[0-9]{1,3}))?(-s[0-9]{1,3})?")


class UnitKey(NamedTuple):
    """As an allocation names it."""

    # `<node>/<pool>/<pool tag>`, a pool of ResourceSlices.
    pool: str
    # `gpu-<the rest of the GPU's UUID>[-m<placement>][-s<slice>]`.
    device: str

    @property
    def place(self) -> "Place":
        """Raises `ValueError` unless these are names of ours."""
        if place := place_of(*self):
            return place
        raise ValueError(f"{self.pool}/{self.device} is no device of ours")


class Unit(NamedTuple):
    serving: Serving
    partition: Partition

    @property
    def offered(self) -> bool:
        return self.serving.healthy and self.partition.start not in self.serving.failed_starts

    @property
    def sound(self) -> bool:
        """Nothing but a cordon speaks against it."""
        serving = self.serving
        return (serving.healthy or serving.cordoned) and self.partition.start not in serving.failed_starts


class Place(NamedTuple):
    """All that a unit's name tells, also once its GPU has left the pool."""

    gpu_uuid: str
    start: int | None
    pool_name: str
    pool_tag: str


def pool_prefix(node: str) -> str:
    return f"{names.shorten(node, _LONGEST_NODE)}/"


def place_of(pool: str, device: str) -> Place | None:
    """None unless these are names of ours."""
    parts, found = pool.split("/"), _DEVICE.fullmatch(device)
    if len(parts) != 3 or not found:
        return None
    return Place(f"GPU-{found['uuid']}", int(found["start"]) if found["start"] else None, *parts[1:])


def units_of(node: str, servings: Sequence[Serving]) -> dict[UnitKey, Unit]:
    """Healthy or not, and within a pool in the order in which the scheduler had best take them."""
    pools: dict[str, list[Serving]] = {}
    for serving in servings:
        pool = f"{pool_prefix(node)}{serving.pool_name}/{pool_tag(serving.pool_uid)}"
        pools.setdefault(pool, []).append(serving)
    return {UnitKey(pool, name): unit for pool, members in pools.items() for name, unit in _in_order(members)}


def _in_order(members: list[Serving]) -> Iterator[tuple[str, Unit]]:
    """The scheduler takes the first that are free. So BinPack goes card by card, and Spread round them."""
    ranked = []
    for card, serving in enumerate(sorted(members, key=_position)):
        for instance, partition in enumerate(serving.partitions):
            unit, name = Unit(serving, partition), f"gpu-{serving.gpu_uuid.removeprefix('GPU-').lower()}"
            if partition.start is not None:
                name += f"-m{partition.start}"
            for share in range(serving.slices):
                rank = (card, instance, share) if serving.pack else (share, instance, card)
                ranked.append((rank, name if serving.slices == 1 else f"{name}-s{share}", unit))
    return ((name, unit) for _, name, unit in sorted(ranked, key=lambda entry: entry[0]))


def _position(serving: Serving) -> tuple[int, str]:
    """Cards that are next to each other in the list are likely to be so in the machine."""
    return serving.locality.numa_node or 0, serving.pci_address
