"""The layers that a daemon has open. Exports sit on one fixed node, beneath which everything can change.

Each function states what is wanted and may be repeated, so nothing about a daemon needs remembering.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agent.storage.qsd.daemon import Daemon
from agent.storage.qsd.images import CLUSTER, MIB, Image

TOP = "top"
ERRORS = "errors"
_IMAGE = "i-"
_DEVICE = "d-"
# A ceiling, which covers 2 TiB. An image takes 128 KiB for each GiB that is in use.
_L2_CACHE = 256 * MIB
# Other hosts write to the LUN, so this host's page cache is never trusted: not only while two are attached.
_DIRECT = {"direct": True}
_KEEPS_DISCARDED_SINCE = (8, 1)


@dataclass(frozen=True)
class Filling:
    """How far a head's logical volume has been written since it was opened, failed writes included."""

    highest: int
    threshold: int
    """0 if none is set, or once it has been crossed."""


def image_node(layer: str) -> str:
    return _IMAGE + layer


async def nodes(daemon: Daemon, *, flat: bool = True) -> dict[str, Any]:
    return {node["node-name"]: node for node in await daemon.call("query-named-block-nodes", {"flat": flat})}


async def beneath_top(daemon: Daemon) -> str | None:
    """The node that serves the exports, if any."""
    top = (await _statistics(daemon)).get(TOP)
    return top["parent"]["node-name"] if top else None


async def has_chain(daemon: Daemon) -> bool:
    """Whether it serves from layers, and so may write to the LUN."""
    # A stream puts a filter of its own between the top and the head.
    present = await nodes(daemon)
    return TOP in present and any(name.startswith(_IMAGE) for name in present)


async def writable_layers(daemon: Daemon) -> list[Image]:
    """The head, and its successor if a switch was cut short."""
    present = await nodes(daemon)
    names = [
        name[len(_IMAGE) :] for name, node in present.items() if name.startswith(_IMAGE) and not node["ro"]
    ]
    return [Image(name, Path(present[_DEVICE + name]["file"])) for name in names]


async def open_chain(daemon: Daemon, chain: Sequence[Image]) -> None:
    """Serve this chain, given from the bottom up, and close all other layers.

    One step, with I/O drained and flushed, changes what backs what and which layer is written. So this is
    also how a live snapshot is taken, and how a merged layer takes over.
    """
    present = await nodes(daemon)
    wanted = []
    below: str | None = None
    for image in chain:
        options = _image_options(image.name, below, writable=image is chain[-1]) | _discarding(daemon)
        if _DEVICE + image.name not in present:
            await daemon.call("blockdev-add", device_options(image))
        if image_node(image.name) not in present:
            await daemon.call("blockdev-add", options)
        wanted.append(options)
        below = image_node(image.name)
    head = image_node(chain[-1].name)
    if TOP in present:
        await daemon.call("blockdev-reopen", {"options": [_top_options(head), *reversed(wanted)]})
    else:
        await daemon.call("blockdev-reopen", {"options": wanted[::-1]})
        await daemon.call("blockdev-add", _top_options(head))
    await _close_layers(daemon, keep=[image.name for image in chain])


async def serve_from(daemon: Daemon, node: str) -> None:
    """Put a node that is no layer beneath the exports."""
    if TOP in await nodes(daemon):
        await daemon.call("blockdev-reopen", {"options": [_top_options(node)]})
    else:
        await daemon.call("blockdev-add", _top_options(node))


async def serve_errors(daemon: Daemon) -> None:
    """In a new daemon: fail every request to the exports."""
    rules = [
        {"event": "none", "iotype": kind} for kind in ("read", "write", "write-zeroes", "discard", "flush")
    ]
    # Larger than any volume, since a client may make up zeros for what lies beyond the end.
    nothing = {"driver": "null-co", "size": 2**50}
    await daemon.call(
        "blockdev-add", {"driver": "blkdebug", "node-name": ERRORS, "image": nothing, "inject-error": rules}
    )
    await serve_from(daemon, ERRORS)


async def _close_layers(daemon: Daemon, *, keep: Sequence[str]) -> None:
    # From the top down. In a flat answer every depth is 0.
    present = await nodes(daemon, flat=False)
    images = [name for name in present if name.startswith(_IMAGE) and name[len(_IMAGE) :] not in keep]
    for name in sorted(images, key=lambda name: -present[name]["backing_file_depth"]):
        await daemon.call("blockdev-del", {"node-name": name})
    for name in present:
        if name.startswith(_DEVICE) and name[len(_DEVICE) :] not in keep:
            await daemon.call("blockdev-del", {"node-name": name})


async def flush(daemon: Daemon) -> None:
    """QMP has no command for it, but a reopen flushes, and unlike a close it reports a failure.

    It reaches the head only while a writable export exists.
    """
    if node := await beneath_top(daemon):
        await serve_from(daemon, node)


async def passes_flushes(daemon: Daemon, layer: str) -> bool:
    return not (await nodes(daemon))[_DEVICE + layer]["cache"]["no-flush"]


async def pass_flushes(daemon: Daemon, image: Image, *, wanted: bool) -> None:
    """To the kernel. Either way, a flush writes QCOW2's tables to the device."""
    options = device_options(image) | {"cache": _DIRECT | {"no-flush": not wanted}}
    await daemon.call("blockdev-reopen", {"options": [options]})


async def size_of(daemon: Daemon, node: str = TOP) -> int:
    return int((await nodes(daemon))[node]["image"]["virtual-size"])


async def resize(daemon: Daemon, size: int) -> None:
    """Grow the head if it is smaller, and tell the exports."""
    await daemon.call("block_resize", {"node-name": TOP, "size": size})


async def filling(daemon: Daemon, layer: str) -> Filling:
    threshold = (await nodes(daemon))[_DEVICE + layer]["write_threshold"]
    return Filling((await _statistics(daemon))[_DEVICE + layer]["stats"]["wr_highest_offset"], threshold)


async def set_threshold(daemon: Daemon, layer: str, offset: int) -> None:
    await daemon.call("block-set-write-threshold", {"node-name": _DEVICE + layer, "write-threshold": offset})


async def _statistics(daemon: Daemon) -> dict[str, Any]:
    return {node["node-name"]: node for node in await daemon.call("query-blockstats", {"query-nodes": True})}


def _top_options(node: str) -> dict[str, object]:
    return {"driver": "raw", "node-name": TOP, "file": node, "discard": "unmap", "cache": _DIRECT}


def device_options(image: Image) -> dict[str, object]:
    return {
        "driver": "host_device",
        "node-name": _DEVICE + image.name,
        "filename": str(image.device),
        "aio": "native",
        "cache": _DIRECT,
        # The descriptor is writable only while the image above is.
        "auto-read-only": True,
    }


def _image_options(layer: str, backing: str | None, *, writable: bool) -> dict[str, object]:
    return {
        "driver": "qcow2",
        "node-name": image_node(layer),
        "file": _DEVICE + layer,
        "backing": backing,
        "read-only": not writable,
        "cache": _DIRECT,
        "l2-cache-size": _L2_CACHE,
        # Never less, which is QEMU's choice for a large image. When a new table finds no room, QEMU forgets
        # only its first entry in the cache, and later writes the rest over whatever has got that cluster.
        "l2-cache-entry-size": CLUSTER,
    }


def _discarding(daemon: Daemon) -> dict[str, object]:
    """A discarded cluster keeps its place. Freed ones fragment an image until it outgrows `full_size`."""
    if daemon.version < _KEEPS_DISCARDED_SINCE:
        return {"discard": "ignore"}
    return {"discard": "unmap", "discard-no-unref": True}
