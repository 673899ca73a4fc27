"""Checks of what the Controller and the Node service are both sent."""

from typing import Any

from agent.storage.catalog.model import Attachment
from agent.storage.csi.csi_pb2 import VolumeCapability
from agent.storage.errors import Invalid

# The first is the default.
FILESYSTEMS = ("ext4", "xfs")

_Mode = VolumeCapability.AccessMode
_MULTI_NODE = (_Mode.MULTI_NODE_READER_ONLY, _Mode.MULTI_NODE_SINGLE_WRITER, _Mode.MULTI_NODE_MULTI_WRITER)
_READ_ONLY = (_Mode.SINGLE_NODE_READER_ONLY, _Mode.MULTI_NODE_READER_ONLY)


class Unsupported(Invalid):
    """A capability that is well formed, but not one of this driver's."""


def require(request: Any, *fields: str) -> None:
    for field in fields:
        value = getattr(request, field)
        if not (len(value) if hasattr(value, "__len__") else request.HasField(field)):
            raise Invalid(f"{field} is required")


def attachment_of(capability: VolumeCapability, *, read_only: bool = False) -> Attachment:
    """`fs_type` stays empty if the caller leaves the choice to the driver."""
    mode, access = capability.access_mode.mode, capability.WhichOneof("access_type")
    if access is None or mode == _Mode.UNKNOWN:
        raise Invalid("a volume capability needs an access mode, and either block or mount")
    if mode not in _Mode.Mode.values():
        raise Unsupported(f"access mode {mode} is not supported")
    fs_type = capability.mount.fs_type
    if fs_type and fs_type not in FILESYSTEMS:
        raise Unsupported(f"file system {fs_type!r} is not supported: use {' or '.join(FILESYSTEMS)}")
    return Attachment(access == "block", mode in _MULTI_NODE, read_only or mode in _READ_ONLY, fs_type)
