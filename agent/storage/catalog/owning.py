"""The changes that nodes make. Each returns an equal catalog if it was made before.

The record of an owner is no lock: the leases are. It tells the controller what has been applied.
"""

from msgspec.structs import replace

from agent.storage.catalog.layers import collect
from agent.storage.catalog.model import Catalog, Link, Owner, Volume
from agent.storage.errors import Pending, Stale, WrongState

# Twice as many as sanlock lets onto a LUN at once. Each change of the catalog writes every name.
REMEMBERED_NODES = 4000


def register(catalog: Catalog, node: str) -> Catalog:
    """Volumes are attached only to nodes that have shown, by this, that they reach the LUN.

    Nothing says that a node is gone for good. So the oldest name gives way, and a living node comes again.
    """
    if node in catalog.nodes:
        return catalog
    return replace(catalog, nodes=(*catalog.nodes, node)[-REMEMBERED_NODES:])


def claim(catalog: Catalog, volume_id: str, node: str, chain: tuple[str, ...]) -> Catalog:
    """For a node that holds the leases of `chain`, before it writes. They prove that any other owner is gone.

    The size counts as not applied until `applied` says so.
    """
    volume = catalog.volume(volume_id)
    if node not in volume.attachments:
        raise WrongState(f"volume {volume_id} is not attached to node {node}")
    if chain != catalog.chain(volume.head):
        raise Stale(f"the layers of volume {volume_id} have changed")
    if volume.owner and volume.owner.node == node:
        owner = replace(volume.owner, chain=chain)
    else:
        owner = Owner(node, chain, size=0)
    catalog = catalog.with_volume(replace(volume, owner=owner))
    if not catalog.being_written().isdisjoint(chain[:-1]):
        raise Pending(f"the source of volume {volume_id} has not been frozen yet")
    return catalog.with_layer(volume.head, replace(catalog.layers[volume.head], untouched=False))


def applied(catalog: Catalog, volume_id: str, node: str, chain: tuple[str, ...], size: int) -> Catalog:
    """What the owner now has open, with all beneath the top flushed and read-only.

    It may lag behind the catalog. An owner switches to a new head before it grows the image.
    """
    volume, owner = _owned(catalog, volume_id, node)
    return catalog.with_volume(replace(volume, owner=replace(owner, chain=chain, size=size)))


def set_link(catalog: Catalog, volume_id: str, node: str, link: Link | None) -> Catalog:
    volume, owner = _owned(catalog, volume_id, node)
    if link and link.peer not in volume.attachments:
        raise Stale(f"volume {volume_id} is no longer attached to node {link.peer}")
    return catalog.with_volume(replace(volume, owner=replace(owner, link=link)))


def release(catalog: Catalog, volume_id: str, node: str) -> Catalog:
    """Once the node has closed the images, or once somebody else has been given its leases."""
    volume = catalog.volumes.get(volume_id)
    if volume is None or volume.owner is None or volume.owner.node != node:
        return catalog
    return catalog.with_volume(replace(volume, owner=None))


def filesystem_made(catalog: Catalog, volume_id: str, fs_type: str) -> Catalog:
    """After mkfs has ended and flushed, and before the first mount."""
    volume = catalog.volume(volume_id)
    return catalog.with_volume(replace(volume, contents=replace(volume.contents, filesystem=fs_type)))


def streamed(catalog: Catalog, volume_id: str, head: str, absorbed: tuple[str, ...]) -> Catalog:
    """All that `absorbed` hold has been copied into `head` and flushed, so the chain can skip them.

    The owner then records its shorter chain with `applied`, and gives up the leases.
    """
    volume = catalog.volume(volume_id)
    chain = catalog.chain(volume.head)
    if chain[-len(absorbed) - 1 :] != (*absorbed, head):
        # Made before, or overtaken by a snapshot or a merge. The copies in the head do no harm.
        return catalog
    base = catalog.layers[absorbed[0]].parent
    catalog = catalog.with_layer(head, replace(catalog.layers[head], parent=base, untouched=False))
    return collect(catalog.with_volume(volume.without_order()))


def _owned(catalog: Catalog, volume_id: str, node: str) -> tuple[Volume, Owner]:
    volume = catalog.volume(volume_id)
    if volume.owner is None or volume.owner.node != node:
        raise Stale(f"node {node} does not own volume {volume_id}")
    return volume, volume.owner
