"""The life of a layer's LV: a draft, then part of the tree, then retired, then forgotten."""

from collections.abc import Iterable

from msgspec.structs import replace

from agent.storage.catalog.model import Catalog, Layer, without
from agent.storage.errors import Stale

_KIND = "layer"


def draft(catalog: Catalog, maker: str, count: int) -> Catalog:
    """Name LVs before they are made, so that a kill leaves none that nobody knows of."""
    for _ in range(count - len(drafts_of(catalog, maker))):
        catalog, name = catalog.new_id(_KIND)
        catalog = replace(catalog, drafts={**catalog.drafts, name: maker})
    return catalog


def drafts_of(catalog: Catalog, maker: str) -> list[str]:
    return [name for name, whose in catalog.drafts.items() if whose == maker]


def adopt(catalog: Catalog, name: str, layer: Layer) -> Catalog:
    if name not in catalog.drafts:
        raise Stale(f"another controller has removed the unfinished layer {name}")
    return replace(catalog, drafts=without(catalog.drafts, name)).with_layer(name, layer)


def discard(catalog: Catalog, names: Iterable[str]) -> Catalog:
    """Retire those of the LVs that have not made it into the tree."""
    unwanted = [name for name in names if name not in catalog.layers and name not in catalog.retired]
    return replace(catalog, drafts=without(catalog.drafts, *unwanted), retired=(*catalog.retired, *unwanted))


def strays(catalog: Catalog, names: Iterable[str]) -> list[str]:
    """LVs that were made after their draft had been given up. List the LVs before reading the catalog."""
    known = {*catalog.layers, *catalog.drafts, *catalog.retired}
    return [name for name in names if name not in known and catalog.serial_of(name, _KIND) is not None]


def collect(catalog: Catalog) -> Catalog:
    """Retire the layers that no volume and no snapshot reads."""
    tops = [volume.head for volume in catalog.volumes.values()]
    tops += [snapshot.layer for snapshot in catalog.snapshots.values()]
    needed = {name for top in tops for name in catalog.chain(top)}
    unread = [name for name in catalog.layers if name not in needed]
    return replace(catalog, layers=without(catalog.layers, *unread), retired=(*catalog.retired, *unread))


def removable(catalog: Catalog) -> list[str]:
    """The retired LVs that no owner still has open."""
    in_use = {name for volume in catalog.volumes.values() if volume.owner for name in volume.owner.chain}
    return [name for name in catalog.retired if name not in in_use]


def forget(catalog: Catalog, name: str) -> Catalog:
    """Once the LV is gone."""
    return replace(catalog, retired=tuple(other for other in catalog.retired if other != name))
