"""The ResourceSlices that stand for a node's units."""

from collections.abc import Iterable, Mapping

import msgspec

from agent.engines.dra.units import Unit, UnitKey, place_of
from agent.engines.interface import Serving
from agent.hardware.interface import Partition
from gpuplane.api.dra import DRIVER, MOST_DEVICES_PER_SLICE, POOL_UID_ATTRIBUTE, RESOURCE_SLICE
from gpuplane.api.meta import Object
from gpuplane.api.model import Model

# An annotation: the boot in which a slice was last written.
BOOT_ID = f"{DRIVER}/boot-id"
_LONGEST_ATTRIBUTE_BYTES = 64


class Attribute(Model, frozen=True):
    text: str | None = msgspec.field(default=None, name="string")
    number: int | None = msgspec.field(default=None, name="int")


class Device(Model, frozen=True):
    name: str
    attributes: dict[str, Attribute] = msgspec.field(default_factory=dict)


class SlicePool(Model, frozen=True):
    name: str
    generation: int
    resource_slice_count: int


class SliceSpec(Model, frozen=True):
    driver: str
    pool: SlicePool
    node_name: str = ""
    # The API server gives null for none.
    devices: tuple[Device, ...] | None = None


class Slice(Object, frozen=True):
    spec: SliceSpec


SLICE = RESOURCE_SLICE.view(Slice)
# The devices of each of one pool's slices.
Chunks = list[tuple[Device, ...]]


def chunks_of(units: Mapping[UnitKey, Unit]) -> dict[str, Chunks]:
    """By pool. A unit that is not offered leaves a gap, so that it moves no other to another slice."""
    pools: dict[str, list[Device | None]] = {}
    described: dict[tuple[str, int | None], dict[str, Attribute]] = {}
    for key, unit in units.items():
        if (place := (unit.serving.gpu_uuid, unit.partition.start)) not in described:
            described[place] = _attributes(unit)
        pools.setdefault(key.pool, []).append(Device(key.device, described[place]) if unit.offered else None)
    return {
        pool: [
            tuple(device for device in devices[first : first + MOST_DEVICES_PER_SLICE] if device)
            for first in range(0, len(devices), MOST_DEVICES_PER_SLICE)
        ]
        for pool, devices in pools.items()
    }


def units_in(slices: Iterable[Slice], boot_id: str) -> dict[UnitKey, Unit]:
    """The way back, as far as it takes to answer a claim. A reboot has taken instances and specs away."""
    units = {}
    for one in slices:
        rebooted = one.metadata.annotations.get(BOOT_ID) != boot_id
        for device in one.spec.devices or ():
            if place := place_of(one.spec.pool.name, device.name):
                texts = {name: value.text for name, value in device.attributes.items() if value.text}
                partition = Partition(place.gpu_uuid, place.start, profile=texts.get("profile", ""))
                serving = Serving(
                    place.gpu_uuid,
                    texts.get(POOL_UID_ATTRIBUTE, ""),
                    resource_name="",
                    partitions=(partition,),
                    slices=1,
                    pool_name=place.pool_name,
                    pool_namespace=texts.get("poolNamespace", ""),
                    shaken=rebooted,
                )
                units[UnitKey(one.spec.pool.name, device.name)] = Unit(serving, partition)
    return units


def slice_name(pool: str, index: int) -> str:
    """Padded, for a scheduler that goes through a pool's slices by name."""
    node, _, tag = pool.split("/")
    return f"{node}-gpuplane-{tag}-{index:03d}"


def _attributes(unit: Unit) -> dict[str, Attribute]:
    serving, profile = unit.serving, unit.partition.profile
    texts = {
        "pool": serving.pool_name,
        "poolNamespace": serving.pool_namespace,
        POOL_UID_ATTRIBUTE: serving.pool_uid,
        "uuid": serving.gpu_uuid,
        "product": serving.product.encode()[:_LONGEST_ATTRIBUTE_BYTES].decode(errors="ignore"),
        "pciAddress": serving.pci_address,
        "profile": profile,
    }
    numbers = {
        "memoryMiB": (unit.partition.memory_mib if profile else serving.memory_mib) or None,
        "numaNode": serving.locality.numa_node,
    }
    return {
        **{name: Attribute(text=text) for name, text in texts.items() if text},
        **{name: Attribute(number=number) for name, number in numbers.items() if number is not None},
    }
