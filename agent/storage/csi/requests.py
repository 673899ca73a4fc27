"""Reads the Controller service's requests, and refuses those that the specification does not allow."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from agent.storage.catalog.model import Catalog, Export
from agent.storage.catalog.provisioning import UNIT, Order, SizeRange
from agent.storage.csi import csi_pb2 as csi
from agent.storage.csi.arguments import attachment_of, require
from agent.storage.errors import Invalid, Pending

MAX_NAME_BYTES = 128
_BANNED = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]")
# The sidecars add such parameters by themselves: the claim's name, for one.
_SIDECARS = "csi.storage.k8s.io/"
# mkfs.xfs refuses less.
_SMALLEST_XFS = 300 * UNIT


def name_of(request: csi.CreateVolumeRequest | csi.CreateSnapshotRequest) -> str:
    """A name is only ever compared, and kept in the catalog."""
    require(request, "name")
    if len(request.name.encode()) > MAX_NAME_BYTES:
        raise Invalid(f"a name has at most {MAX_NAME_BYTES} bytes")
    if _BANNED.search(request.name):
        raise Invalid("a name cannot have control characters other than white space")
    return request.name


def check_parameters(parameters: Mapping[str, str], *known: str) -> None:
    for key in sorted(parameters):
        if key not in known and not key.startswith(_SIDECARS):
            raise Invalid(f"unknown parameter {key!r}: this class takes {' and '.join(known) or 'none'}")


def export_of(parameters: Mapping[str, str]) -> Export:
    check_parameters(parameters, "export")
    try:
        return Export(parameters.get("export", Export.AUTO))
    except ValueError:
        raise Invalid(f"export {parameters['export']!r} is none of {', '.join(Export)}") from None


def check_immutable(request: csi.CreateVolumeRequest | csi.ValidateVolumeCapabilitiesRequest) -> None:
    if request.mutable_parameters:
        raise Invalid("this driver has no mutable parameters: leave out the VolumeAttributesClass")


def sizes_of(capacity: csi.CapacityRange) -> SizeRange:
    return SizeRange(capacity.required_bytes, capacity.limit_bytes)


def order_of(request: csi.CreateVolumeRequest) -> Order:
    name = name_of(request)
    require(request, "volume_capabilities")
    check_immutable(request)
    source = request.volume_content_source
    snapshot, volume = source.snapshot.snapshot_id, source.volume.volume_id
    if request.HasField("volume_content_source") and not (snapshot or volume):
        raise Invalid("volume_content_source names neither a snapshot nor a volume")
    uses, sizes = tuple(map(attachment_of, request.volume_capabilities)), sizes_of(request.capacity_range)
    export = export_of(request.parameters)
    if export is not Export.VHOST_USER and any(use.fs_type == "xfs" for use in uses):
        sizes = sizes.at_least(_SMALLEST_XFS, "xfs")
    return Order(name, sizes, export, snapshot, volume, uses)


def page_of(request: Any, catalog: Catalog, kind: str, ids: Iterable[str]) -> tuple[list[str], str]:
    """Oldest first, with the next token. That is an id, which keeps its place even once it is deleted."""
    if request.max_entries < 0:
        raise Invalid("max_entries cannot be negative")
    start = catalog.serial_of(request.starting_token, kind) if request.starting_token else 0
    if start is None:
        raise Pending(
            f"starting_token {request.starting_token!r} is not one of this driver's: list from the start"
        )
    numbered = sorted((catalog.serial_of(each, kind) or 0, each) for each in ids)
    rest = [each for serial, each in numbered if serial >= start]
    count = request.max_entries or len(rest)
    return rest[:count], rest[count] if len(rest) > count else ""
