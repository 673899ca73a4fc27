"""The rules by which volumes and snapshots come, grow and go."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from agent.storage.catalog.attaching import check_uses
from agent.storage.catalog.layers import adopt, collect
from agent.storage.catalog.model import (
    MAX_DEPTH,
    Attachment,
    Catalog,
    Contents,
    Export,
    Layer,
    Snapshot,
    Volume,
    without,
)
from agent.storage.errors import AlreadyExists, Invalid, OutOfRange, Pending, Stale, WrongState

VOLUME = "vol"
SNAPSHOT = "snap"

UNIT = 2**20
DEFAULT_SIZE = 2**30
MAX_SIZE = 64 * 2**40


@dataclass(frozen=True)
class SizeRange:
    """Zero stands for no bound."""

    required: int = 0
    limit: int = 0

    def __post_init__(self) -> None:
        if self.required < 0 or self.limit < 0:
            raise Invalid("a capacity cannot be negative")
        if 0 < self.limit < self.required:
            raise Invalid(f"the limit of {self.limit} bytes is below the {self.required} that are required")

    def admits(self, size: int) -> bool:
        return self.required <= size <= (self.limit or size)

    def at_least(self, smallest: int, reason: str) -> "SizeRange":
        if 0 < self.limit < smallest:
            raise OutOfRange(f"{reason} needs {smallest // UNIT} MiB, and the limit is {self.limit} bytes")
        return SizeRange(max(self.required, smallest), self.limit) if self.required else self

    def choose(self, source: int = 0) -> int:
        """The size of a volume that has to hold `source` bytes."""
        wanted = (
            self.required or source or max(UNIT, min(DEFAULT_SIZE, (self.limit or MAX_SIZE) // UNIT * UNIT))
        )
        size = -(-wanted // UNIT) * UNIT
        if size < source or 0 < self.limit < source:
            raise OutOfRange(f"the volume cannot be smaller than its source, which has {source} bytes")
        if size > MAX_SIZE:
            raise OutOfRange(f"a volume has at most {MAX_SIZE // 2**40} TiB")
        if not self.admits(size):
            raise OutOfRange(f"sizes are whole MiB, and none lies between {self.required} and {self.limit}")
        return size


@dataclass(frozen=True)
class Order:
    """A request for a volume. At most one of the sources is set."""

    name: str
    sizes: SizeRange = SizeRange()
    export: Export = Export.AUTO
    from_snapshot: str = ""
    from_volume: str = ""
    # How it may come to be attached.
    uses: tuple[Attachment, ...] = ()


@dataclass(frozen=True)
class Blank:
    """A draft that holds an empty image of that virtual size."""

    name: str
    size: int


def existing_volume(catalog: Catalog, order: Order) -> Volume | None:
    volume = next((volume for volume in catalog.volumes.values() if volume.name == order.name), None)
    if volume is None:
        return None
    if not order.sizes.admits(volume.size):
        raise AlreadyExists(f"volume {order.name!r} exists, with {volume.size} bytes")
    if volume.export != order.export:
        raise AlreadyExists(f"volume {order.name!r} exists, with export {volume.export}")
    if volume.source != (order.from_snapshot or order.from_volume):
        raise AlreadyExists(f"volume {order.name!r} exists, made from {volume.source or 'no source'}")
    try:
        check_uses(volume.export, volume.contents.filesystem, order.uses)
    except Invalid as reason:
        raise AlreadyExists(f"volume {order.name!r} exists, and {reason}") from None
    return volume


def blanks_for_volume(catalog: Catalog, order: Order) -> list[int]:
    """The sizes of the images that `create_volume` needs. Refuses whatever that would refuse."""
    if existing_volume(catalog, order):
        return []
    if order.from_snapshot:
        snapshot = catalog.snapshot(order.from_snapshot)
        check_uses(order.export, snapshot.contents.filesystem, order.uses)
        return [order.sizes.choose(snapshot.size)]
    if order.from_volume:
        source = catalog.volume(order.from_volume)
        check_uses(order.export, source.contents.filesystem, order.uses)
        return [order.sizes.choose(source.size), *_blanks_to_freeze(catalog, source)]
    check_uses(order.export, "", order.uses)
    return [order.sizes.choose()]


def create_volume(catalog: Catalog, order: Order, blanks: Sequence[Blank]) -> Catalog:
    """It is ready once its head's parent is frozen."""
    if existing_volume(catalog, order):
        return catalog
    _expect(blanks, blanks_for_volume(catalog, order))
    parent, contents = None, Contents()
    if order.from_snapshot:
        snapshot = catalog.snapshot(order.from_snapshot)
        parent, contents = snapshot.layer, snapshot.contents
    elif order.from_volume:
        source = catalog.volume(order.from_volume)
        (catalog, parent), contents = _freeze(catalog, source, blanks[1:]), source.contents
    head = blanks[0]
    catalog, volume_id = adopt(catalog, head.name, Layer(parent, untouched=True)).new_id(VOLUME)
    source_id = order.from_snapshot or order.from_volume
    return catalog.with_volume(
        Volume(volume_id, order.name, head.size, head.name, order.export, source_id, contents)
    )


def expand(catalog: Catalog, volume_id: str, sizes: SizeRange) -> Catalog:
    volume = catalog.volume(volume_id)
    if 0 < sizes.limit < volume.size:
        raise OutOfRange(f"volume {volume_id} has {volume.size} bytes, and cannot shrink")
    if sizes.required <= volume.size:
        return catalog
    return catalog.with_volume(replace(volume, size=sizes.choose()))


def delete_volume(catalog: Catalog, volume_id: str) -> Catalog:
    """Its snapshots and clones keep the layers that they read."""
    volume = catalog.volumes.get(volume_id)
    if volume is None:
        return catalog
    if volume.attachments:
        raise WrongState(f"volume {volume_id} is attached to {' and '.join(volume.attachments)}")
    if volume.owner:
        raise WrongState(
            f"node {volume.owner.node} has volume {volume_id} open, and its lease has not expired"
        )
    return collect(replace(catalog, volumes=without(catalog.volumes, volume_id)))


def existing_snapshot(catalog: Catalog, name: str, volume_id: str) -> Snapshot | None:
    snapshot = next((snapshot for snapshot in catalog.snapshots.values() if snapshot.name == name), None)
    if snapshot and snapshot.volume != volume_id:
        raise AlreadyExists(f"snapshot {name!r} exists, of volume {snapshot.volume}")
    return snapshot


def blanks_for_snapshot(catalog: Catalog, name: str, volume_id: str) -> list[int]:
    """The sizes of the images that `create_snapshot` needs. Refuses whatever that would refuse."""
    if existing_snapshot(catalog, name, volume_id):
        return []
    return _blanks_to_freeze(catalog, catalog.volume(volume_id))


def create_snapshot(
    catalog: Catalog, name: str, volume_id: str, now_ns: int, blanks: Sequence[Blank]
) -> Catalog:
    """It is cut once its layer is frozen."""
    if existing_snapshot(catalog, name, volume_id):
        return catalog
    _expect(blanks, blanks_for_snapshot(catalog, name, volume_id))
    volume = catalog.volume(volume_id)
    catalog, layer = _freeze(catalog, volume, blanks)
    catalog, snapshot_id = catalog.new_id(SNAPSHOT)
    snapshot = Snapshot(snapshot_id, name, volume_id, layer, volume.size, now_ns, volume.contents)
    return replace(catalog, snapshots={**catalog.snapshots, snapshot_id: snapshot})


def delete_snapshot(catalog: Catalog, snapshot_id: str) -> Catalog:
    """If something still reads its layer, that stays, hidden, until it is merged."""
    return collect(replace(catalog, snapshots=without(catalog.snapshots, snapshot_id)))


def needs_freezing(catalog: Catalog, volume: Volume) -> bool:
    """An image that is cloned a hundred times, and never written, gets no deeper."""
    head = catalog.layers[volume.head]
    return not (head.untouched and head.parent)


def _expect(blanks: Sequence[Blank], sizes: list[int]) -> None:
    if [blank.size for blank in blanks] != sizes:
        raise Stale("the source volume was opened or expanded meanwhile")


def _blanks_to_freeze(catalog: Catalog, volume: Volume) -> list[int]:
    if not needs_freezing(catalog, volume):
        return []
    if volume.owner and volume.owner.chain[-1] != volume.head:
        raise Pending(f"node {volume.owner.node} has not finished the last snapshot or clone of {volume.id}")
    chain = catalog.chain(volume.head)
    if len(chain) >= MAX_DEPTH:
        named = len({snapshot.layer for snapshot in catalog.snapshots.values()}.intersection(chain))
        hidden = len(chain) - 1 - named
        merging = f", or wait: the other {hidden} are merged once the volume group has room" if hidden else ""
        # To the snapshotter RESOURCE_EXHAUSTED is not final: the refused snapshot could not be deleted.
        raise WrongState(
            f"volume {volume.id} has reached the limit of {MAX_DEPTH} layers. Snapshots of it, or of what it "
            f"was made from, hold {named}: delete one{merging}"
        )
    return [volume.size]


def _freeze(catalog: Catalog, volume: Volume, blanks: Sequence[Blank]) -> tuple[Catalog, str]:
    """Also returns the layer that has the volume's bytes as they are now."""
    if not blanks:
        return catalog, catalog.chain(volume.head)[-2]
    [blank] = blanks
    # An owner writes to the new head before it says so.
    catalog = adopt(catalog, blank.name, Layer(volume.head, untouched=volume.owner is None))
    return catalog.with_volume(replace(volume.without_order(), head=blank.name)), volume.head
