"""The settings of `gpuplane csi node`."""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from agent.storage.catalog.model import Export
from agent.storage.qsd.growth import Growth


class Allocation(StrEnum):
    AUTO = "auto"
    """Thin where a writer that outruns its room can be paused, and in full elsewhere."""
    THIN = "thin"
    """Always thin. Where nothing can pause it, a writer that outruns its room gets I/O errors."""
    FULL = "full"


@dataclass(frozen=True)
class NodeOptions:
    name: str
    state: Path
    """The host's state folder, at the same path for the driver and for the node's programs."""
    address: str = ""
    """Where a second node reaches this one. Without it, this node shares no volume."""
    ports: range = range(10900, 11000)
    """One is open for each volume that this node is serving to a second one."""
    export: Export = Export.AUTO
    """For volumes whose StorageClass leaves the choice open."""
    allocation: Allocation = Allocation.AUTO
    growth: Growth = field(default_factory=Growth)
    poll_seconds: float = 0.25
    """How often the catalog's header is read."""
    patience_seconds: float = 30.0
    """How long a call waits for a lease, or for the owner to serve this node. A retry takes up the wait."""
