"""The catalog's record. Values are never changed in place: a rule returns a new catalog."""

import secrets
from collections.abc import Mapping
from enum import StrEnum
from typing import Self, TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

from agent.storage.errors import NotFound

# Layers in a volume's chain, its head included. Each costs its owner a lease, an open LV and a cache.
MAX_DEPTH = 16

_T = TypeVar("_T")


# A driver that skipped a field that it does not know would drop it with its next write.
class Record(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class Export(StrEnum):
    """The StorageClass's `export`."""

    AUTO = "auto"
    VDUSE = "vduse"
    NBD = "nbd"
    FUSE = "fuse"
    VHOST_USER = "vhost-user"


class Layer(Record, frozen=True):
    """A QCOW2 image on the LV that has the layer's id as its name."""

    parent: str | None = None
    # A head that nobody has opened for writing, so that its parent has all of its volume's bytes.
    untouched: bool = False


class Contents(Record, frozen=True):
    """What the driver knows of the bytes without reading them. Snapshots and clones inherit it."""

    # The type of file system that a node has finished making.
    filesystem: str = ""
    # It was attached as a writable block device, so it may hold anything.
    raw: bool = False


class Attachment(Record, frozen=True):
    block: bool
    # The access mode lets a second node attach.
    multi_node: bool = False
    read_only: bool = False
    fs_type: str = ""


class Link(Record, frozen=True):
    """Where the owner serves the second node, and the TLS key that only those two are meant to read."""

    peer: str
    host: str
    port: int
    key: str


class Owner(Record, frozen=True):
    """The one node that has the images open, and what it has applied."""

    node: str
    # From the bottom up. The last is the one that it writes to.
    chain: tuple[str, ...]
    size: int
    link: Link | None = None


class Volume(Record, frozen=True):
    id: str
    name: str
    # What is wanted. The head's image may be smaller until an owner has grown it.
    size: int
    head: str
    export: Export = Export.AUTO
    # The id of the snapshot or volume that it was made from, which may be gone.
    source: str = ""
    contents: Contents = Contents()
    attachments: Mapping[str, Attachment] = {}
    owner: Owner | None = None
    # The janitor's order: stream these layers, which lie right beneath the head, into it. From the bottom up.
    absorb: tuple[str, ...] = ()
    # The size at which the head's LV has room for them. No restart may take what it got for what it had.
    absorb_room: int = 0

    def without_order(self) -> Self:
        return replace(self, absorb=(), absorb_room=0)


class Snapshot(Record, frozen=True):
    id: str
    name: str
    volume: str
    layer: str
    size: int
    created_ns: int
    contents: Contents = Contents()


class Catalog(Record, frozen=True):
    # In every id, so that neither ids nor LVs of another catalog are ever taken for this one's.
    mark: str = field(default_factory=lambda: secrets.token_hex(4))
    # How many ids were given out. None is used twice.
    serial: int = 0
    nodes: tuple[str, ...] = ()
    volumes: Mapping[str, Volume] = {}
    snapshots: Mapping[str, Snapshot] = {}
    layers: Mapping[str, Layer] = {}
    # LVs that are being made and are not yet in the tree, each with the job that makes it.
    drafts: Mapping[str, str] = {}
    # LVs that have left the tree, to be wiped and removed.
    retired: tuple[str, ...] = ()

    def volume(self, volume_id: str) -> Volume:
        if volume_id not in self.volumes:
            raise NotFound(f"there is no volume {volume_id!r}")
        return self.volumes[volume_id]

    def snapshot(self, snapshot_id: str) -> Snapshot:
        if snapshot_id not in self.snapshots:
            raise NotFound(f"there is no snapshot {snapshot_id!r}")
        return self.snapshots[snapshot_id]

    def chain(self, top: str | None) -> tuple[str, ...]:
        """A layer and all beneath it, from the bottom up."""
        found = []
        while top is not None:
            found.append(top)
            top = self.layers[top].parent
        return tuple(reversed(found))

    def chain_of(self, volume_id: str) -> tuple[str, ...]:
        """What the volume's owner should have open."""
        return self.chain(self.volume(volume_id).head)

    def being_written(self) -> set[str]:
        """A layer under a new head is not frozen until its owner has switched."""
        return {volume.owner.chain[-1] for volume in self.volumes.values() if volume.owner}

    def with_volume(self, volume: Volume) -> Self:
        return replace(self, volumes={**self.volumes, volume.id: volume})

    def with_layer(self, layer_id: str, layer: Layer) -> Self:
        return replace(self, layers={**self.layers, layer_id: layer})

    def new_id(self, kind: str) -> tuple[Self, str]:
        return replace(self, serial=self.serial + 1), f"{kind}-{self.mark}-{self.serial + 1}"

    def serial_of(self, name: str, kind: str) -> int | None:
        """None unless this catalog may have given out that id."""
        number = name.removeprefix(f"{kind}-{self.mark}-")
        ours = number != name and number.isascii() and number.isdigit() and len(number) < 20
        return int(number) if ours and int(number) <= self.serial else None


def without(entries: Mapping[str, _T], *keys: str) -> dict[str, _T]:
    return {key: value for key, value in entries.items() if key not in keys}
