"""What a node's ResourceSlices offer, and what they must say of it."""

import hashlib
from collections.abc import Iterator
from functools import lru_cache

from fakes.apiserver.storage import Storage
from fakes.dra.inventory import usable
from fakes.dra.kinds import RESOURCE_SLICE, Device
from fakes.kubelet.kubelet import Kubelet
from simulator.checker.ids import DRIVER, parse_id

_decode = lru_cache(maxsize=256)(RESOURCE_SLICE.decode)


def published(storage: Storage, node: str) -> dict[str, Device]:
    """By id: all that a scheduler may allocate there, taken or not."""
    table = storage.tables["resourceslices"]
    if not table.records:
        return {}
    return {
        f"{piece.spec.pool.name}/{device.name}": device
        for piece in usable([_decode(record.raw) for record in table.where(f"spec.nodeName={node}")])
        if piece.spec.driver == DRIVER
        for device in piece.spec.devices
    }


def allocatable(storage: Storage, node: str) -> Iterator[str]:
    """Those of the published ids that their pool's class selects. Once a pool is gone, its own are idle."""
    classes = storage.tables["deviceclasses"].records
    for text, device in published(storage, node).items():
        found = classes.get(f"{parse_id(text).pool}.{DRIVER}")
        if found and device.attributes.get("poolUID", {}).get("string", "").encode() in found.raw:
            yield text


def attribute_violations(storage: Storage, kubelet: Kubelet) -> Iterator[str]:
    """A class selects by the attributes, so these must agree with the name, and with the GPU."""
    node, gpus = kubelet.machine.name, {gpu.uuid: gpu for gpu in kubelet.machine.gpus}
    for text, device in published(storage, node).items():
        unit = parse_id(text)
        if (gpu := gpus.get(unit.gpu)) is None:
            yield f"{node} publishes {device.name}, and has no such GPU"
            continue
        shown = {name: value for name, typed in device.attributes.items() for value in typed.values()}
        truth = {"pool": unit.pool, "uuid": gpu.uuid, "product": gpu.model.product}
        if instance := next((i for i in gpu.instances if i.start == unit.placement), None):
            truth["profile"] = instance.profile.name
        wrong = [name for name, value in truth.items() if shown.get(name) != value]
        if not hashlib.sha256(shown.get("poolUID", "").encode()).hexdigest().startswith(unit.tag):
            wrong.append("poolUID")
        if not 0 < shown.get("memoryMiB", 0) <= gpu.model.memory_mib:
            wrong.append("memoryMiB")
        if wrong:
            yield f"{node} publishes {device.name} with an untrue {' and '.join(wrong)}"
