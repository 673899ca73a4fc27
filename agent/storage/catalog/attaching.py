"""Which nodes may use a volume."""

from collections.abc import Iterable

from msgspec.structs import replace

from agent.storage.catalog.model import Attachment, Catalog, Export, without
from agent.storage.errors import AlreadyExists, Invalid, NotFound, WrongState

# The owner, and the one that a virtual machine is moving to or from.
MAX_NODES = 2


def check_uses(export: Export, filesystem: str, uses: Iterable[Attachment]) -> None:
    """Refuses what could never be staged."""
    for use in uses:
        if export is Export.VHOST_USER:
            # The kubelet would attach a loop device to a block target, which fails on a socket.
            if use.block:
                raise Invalid(
                    "a vhost-user volume is a folder with a socket in it: use volumeMode Filesystem"
                )
        elif use.multi_node and not use.block:
            raise Invalid("a file system can be mounted on one node only: use volumeMode Block for two")
        elif filesystem and use.fs_type not in ("", filesystem):
            raise Invalid(f"the volume holds {filesystem}, so it cannot be mounted as {use.fs_type}")


def attach(catalog: Catalog, volume_id: str, node: str, attachment: Attachment) -> Catalog:
    volume = catalog.volume(volume_id)
    if node in volume.attachments:
        if volume.attachments[node] != attachment:
            raise AlreadyExists(f"volume {volume_id} is attached to {node} with another capability or mode")
        return catalog
    if node not in catalog.nodes:
        raise NotFound(f"no driver has started on node {node!r} with this LUN")
    check_uses(volume.export, volume.contents.filesystem, [attachment])
    if others := " and ".join(volume.attachments):
        if not all(each.multi_node for each in (attachment, *volume.attachments.values())):
            raise WrongState(
                f"volume {volume_id} is attached to {others}; two nodes need block mode and ReadWriteMany"
            )
        if len(volume.attachments) >= MAX_NODES:
            raise WrongState(
                f"volume {volume_id} is attached to {others}, and {MAX_NODES} nodes are the limit"
            )
    whole_disk = attachment.block or volume.export is Export.VHOST_USER
    contents = (
        replace(volume.contents, raw=True) if whole_disk and not attachment.read_only else volume.contents
    )
    return catalog.with_volume(
        replace(volume, attachments={**volume.attachments, node: attachment}, contents=contents)
    )


def detach(catalog: Catalog, volume_id: str, node: str) -> Catalog:
    """From every node, if none is named.

    It waits for nobody, as the node may be dead. If that is the owner, its lease keeps the next one out.
    """
    volume = catalog.volumes.get(volume_id)
    if volume is None:
        return catalog
    return catalog.with_volume(replace(volume, attachments=without(volume.attachments, node) if node else {}))
