"""Makes cached devices share their equal parts, which are most of a device."""

from collections.abc import Hashable
from functools import lru_cache
from typing import Any

from msgspec.structs import force_setattr

from gpuplane.api.device import Device

# Neighbours arrive together, so a short memory finds most of what can be shared.
_REMEMBERED = 8192


@lru_cache(maxsize=_REMEMBERED)
def _shared(value: Hashable) -> Any:
    return value


@lru_cache(maxsize=_REMEMBERED)
def _shared_mapping(*items: tuple[str, str]) -> dict[str, str]:
    return dict(items)


def share_parts(device: Device) -> None:
    """Each part is replaced by an equal one, so the device stays what it was."""
    metadata, status = device.metadata, device.status
    force_setattr(metadata, "labels", _shared_mapping(*metadata.labels.items()))
    force_setattr(metadata, "annotations", _shared_mapping(*metadata.annotations.items()))
    force_setattr(status, "node_name", _shared(status.node_name))
    force_setattr(status, "conditions", tuple(map(_shared, status.conditions)))
    if hardware := status.hardware:
        force_setattr(hardware, "pci", _shared(hardware.pci))
        force_setattr(hardware, "product", _shared(hardware.product))
    if status.pool_ref:
        force_setattr(status, "pool_ref", _shared(status.pool_ref))
        force_setattr(status, "last_pool_ref", _shared(status.last_pool_ref))
        force_setattr(status, "pool_uid", _shared(status.pool_uid))
