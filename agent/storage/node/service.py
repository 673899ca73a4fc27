"""CSI's Node service."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from agent.own_thread import on_own_thread
from agent.storage import mounts
from agent.storage.catalog.keeper import Keeper
from agent.storage.catalog.model import Attachment, Export
from agent.storage.catalog.provisioning import VOLUME
from agent.storage.csi import csi_pb2 as csi
from agent.storage.csi.arguments import Unsupported, attachment_of, require
from agent.storage.csi.requests import sizes_of
from agent.storage.errors import AlreadyExists, Invalid, NotFound, OutOfRange, WrongState
from agent.storage.export import plan
from agent.storage.host import Host
from agent.storage.lun.opening import Lun
from agent.storage.node.chores import EXPECTED
from agent.storage.node.options import NodeOptions
from agent.storage.node.site import Site
from agent.storage.node.staged import Staged, remove_target
from agent.storage.node.staging import VERSION, Staging, Target
from agent.storage.node.volumes import Volumes

log = logging.getLogger(__name__)

_RPC = csi.NodeServiceCapability.RPC
_CAPABILITIES = (
    _RPC.STAGE_UNSTAGE_VOLUME,
    _RPC.GET_VOLUME_STATS,
    _RPC.EXPAND_VOLUME,
    _RPC.VOLUME_CONDITION,
    _RPC.SINGLE_NODE_MULTI_WRITER,
)
_Mode = csi.VolumeCapability.AccessMode
_ONE_TARGET = (_Mode.SINGLE_NODE_WRITER, _Mode.SINGLE_NODE_READER_ONLY, _Mode.SINGLE_NODE_SINGLE_WRITER)
_MAX_PATH_BYTES = 4095


@dataclass(frozen=True)
class VolumeState:
    id: str
    export: Export
    owned: bool
    short_of_room: bool
    """It is due to grow, and the volume group is full."""
    paused: bool
    """A write is waiting for room. Where nothing can pause a writer, it has failed."""
    trouble: str
    extensions: int
    daemon_restarts: int


class Node:
    def __init__(self, site: Site, volumes: Volumes) -> None:
        self._site = site
        self._volumes = volumes

    def volumes(self) -> list[VolumeState]:
        """Those that are staged. It does no I/O."""
        return [_state_of(staged) for staged in self._volumes.staged.values()]

    async def node_get_info(self, _: csi.NodeGetInfoRequest) -> csi.NodeGetInfoResponse:
        return csi.NodeGetInfoResponse(node_id=self._site.options.name)

    async def node_get_capabilities(
        self, _: csi.NodeGetCapabilitiesRequest
    ) -> csi.NodeGetCapabilitiesResponse:
        capabilities = [csi.NodeServiceCapability(rpc=_RPC(type=each)) for each in _CAPABILITIES]
        return csi.NodeGetCapabilitiesResponse(capabilities=capabilities)

    async def node_stage_volume(self, request: csi.NodeStageVolumeRequest) -> csi.NodeStageVolumeResponse:
        require(request, "volume_id", "staging_target_path", "volume_capability")
        path = _path(request.staging_target_path, "staging_target_path")
        asked, flags = _asked(request.volume_capability), tuple(request.volume_capability.mount.mount_flags)
        if staged := self._volumes.staged.get(request.volume_id):
            if staged.note.path != str(path):
                raise WrongState(f"volume {request.volume_id} is staged at {staged.note.path}")
            if (staged.note.asked, staged.note.flags) != (asked, flags):
                raise AlreadyExists(f"volume {request.volume_id} is staged there with another capability")
        else:
            staged = self._volumes.add(await self._plan(request.volume_id, path, asked, flags))
        complete = bool(staged.note.device)
        try:
            await staged.stage()
        except Exception:
            # The caller need not unstage what it could not stage, and the lease would keep other nodes out.
            if not complete:
                await self._undo(staged)
            raise
        return csi.NodeStageVolumeResponse()

    async def node_unstage_volume(
        self, request: csi.NodeUnstageVolumeRequest
    ) -> csi.NodeUnstageVolumeResponse:
        require(request, "volume_id", "staging_target_path")
        path = _path(request.staging_target_path, "staging_target_path")
        if (staged := await self._if_staged(request.volume_id)) and staged.note.path == str(path):
            await self._volumes.remove(staged)
        return csi.NodeUnstageVolumeResponse()

    async def node_publish_volume(
        self, request: csi.NodePublishVolumeRequest
    ) -> csi.NodePublishVolumeResponse:
        require(request, "volume_id", "target_path", "volume_capability")
        path, capability = _path(request.target_path, "target_path"), request.volume_capability
        asked, staged = _asked(capability), await self._if_staged(request.volume_id)
        if not request.staging_target_path:
            raise WrongState("staging_target_path is required: this driver stages its volumes")
        if not (
            staged and staged.note.device and Path(staged.note.path) == Path(request.staging_target_path)
        ):
            raise WrongState(f"volume {request.volume_id} is not staged at {request.staging_target_path}")
        mode, flags = capability.access_mode.mode, tuple(capability.mount.mount_flags)
        target = Target(request.readonly or asked.read_only, mode, flags)
        _check_target(staged.note, path, asked, target)
        await staged.publish(path, target)
        return csi.NodePublishVolumeResponse()

    async def node_unpublish_volume(
        self, request: csi.NodeUnpublishVolumeRequest
    ) -> csi.NodeUnpublishVolumeResponse:
        require(request, "volume_id", "target_path")
        path = _path(request.target_path, "target_path")
        if (staged := await self._if_staged(request.volume_id)) and str(path) in staged.note.targets:
            await staged.unpublish(path)
        else:
            # It may be from before the node restarted.
            remove_target(path)
        return csi.NodeUnpublishVolumeResponse()

    async def node_get_volume_stats(
        self, request: csi.NodeGetVolumeStatsRequest
    ) -> csi.NodeGetVolumeStatsResponse:
        require(request, "volume_id", "volume_path")
        staged = self._at(request.volume_id, request.volume_path)
        response, trouble = csi.NodeGetVolumeStatsResponse(), staged.trouble
        if not staged.has_filesystem:
            size = staged.tender.size or (await self._site.keeper.read()).volume(request.volume_id).size
            response.usage.add(unit=csi.VolumeUsage.BYTES, total=size)
        elif not mounts.is_mounted(Path(request.volume_path)):
            trouble = f"it is no longer mounted at {request.volume_path}"
        else:
            try:
                seen = await asyncio.wrap_future(on_own_thread(lambda: os.statvfs(request.volume_path)))
                response.usage.extend(_usage(seen))
            except OSError as error:
                trouble = trouble or f"its file system fails: {error.strerror}"
        response.volume_condition.abnormal = bool(trouble)
        response.volume_condition.message = trouble or "it is served"
        return response

    async def node_expand_volume(self, request: csi.NodeExpandVolumeRequest) -> csi.NodeExpandVolumeResponse:
        require(request, "volume_id", "volume_path")
        staged = self._at(request.volume_id, request.volume_path)
        if request.HasField("volume_capability") and not _fits(
            attachment_of(request.volume_capability), staged.note.attachment
        ):
            raise Invalid(f"volume {request.volume_id} is staged with another capability")
        size = (await self._site.keeper.read()).volume(request.volume_id).size
        if not sizes_of(request.capacity_range).admits(size):
            raise OutOfRange(f"the controller has made volume {request.volume_id} {size} bytes large")
        return csi.NodeExpandVolumeResponse(capacity_bytes=await staged.expand())

    async def _plan(self, volume_id: str, path: Path, asked: Attachment, flags: tuple[str, ...]) -> Staging:
        site = self._site
        volume = (await site.keeper.read()).volume(volume_id)
        if (attached := volume.attachments.get(site.options.name)) is None:
            raise WrongState(f"volume {volume_id} is not attached to node {site.options.name}")
        if not _fits(asked, attached):
            raise WrongState(f"volume {volume_id} is attached to this node with another capability")
        if mounts.is_mounted(path):
            raise WrongState(f"something else is mounted at {path}")
        read_only, fs_type = asked.read_only or attached.read_only, asked.fs_type or attached.fs_type
        attachment = Attachment(asked.block, attached.multi_node, read_only, fs_type)
        wanted = site.options.export if volume.export is Export.AUTO else volume.export
        chosen = plan.choose(await plan.examine(site.host), wanted, attachment)
        return Staging(VERSION, volume_id, str(path), asked, attachment, chosen, flags)

    async def _undo(self, staged: Staged) -> None:
        try:
            await self._volumes.remove(staged)
        except EXPECTED as error:
            log.warning("volume %s stays partly staged: %s", staged.note.volume, error)

    async def _if_staged(self, volume_id: str) -> Staged | None:
        """A volume that has been deleted is merely not staged, so that a node that was away can clear up."""
        staged = self._volumes.staged.get(volume_id)
        if staged is None and (await self._site.keeper.read()).serial_of(volume_id, VOLUME) is None:
            raise NotFound(f"there is no volume {volume_id!r}")
        return staged

    def _at(self, volume_id: str, path: str) -> Staged:
        staged = self._volumes.staged.get(volume_id)
        if not (staged and staged.is_at(Path(path))):
            raise NotFound(f"there is no volume {volume_id!r} at {path!r}")
        return staged


@asynccontextmanager
async def running(host: Host, lun: Lun, options: NodeOptions) -> AsyncIterator[Node]:
    """The service, with the staged volumes tended. Leaving it stops no I/O."""
    site = Site(host, lun.group, Keeper(lun.store), options)
    volumes = Volumes(site)
    try:
        await volumes.start()
        yield Node(site, volumes)
    finally:
        await volumes.stop()


def _path(text: str, field: str) -> Path:
    path = Path(text)
    if not path.is_absolute() or ".." in path.parts or "\0" in text or len(text.encode()) > _MAX_PATH_BYTES:
        raise Invalid(f"{field} must be an absolute path of at most {_MAX_PATH_BYTES} bytes, without `..`")
    return path


def _asked(capability: csi.VolumeCapability) -> Attachment:
    try:
        return attachment_of(capability)
    except Unsupported as reason:
        # What the specification calls "exceeds capabilities".
        raise WrongState(str(reason)) from None


def _fits(asked: Attachment, given: Attachment) -> bool:
    same_filesystem = asked.fs_type == given.fs_type or "" in (asked.fs_type, given.fs_type)
    return asked.block == given.block and same_filesystem and asked.multi_node <= given.multi_node


def _check_target(note: Staging, path: Path, asked: Attachment, target: Target) -> None:
    fits = _fits(asked, note.attachment)
    if str(path) in note.targets:
        if not fits or note.targets[str(path)] != target:
            raise AlreadyExists(f"volume {note.volume} is published there with other arguments")
        return
    if not fits:
        raise WrongState(f"volume {note.volume} is staged with another capability")
    if mounts.is_mounted(path):
        raise WrongState(f"something else is mounted at {path}")
    if note.targets and any(each.mode in _ONE_TARGET for each in (target, *note.targets.values())):
        raise WrongState(f"volume {note.volume} is published at {min(note.targets)}, and its mode allows one")
    if note.plan.export is Export.VHOST_USER and target.read_only and not note.plan.read_only:
        raise WrongState("a vhost-user volume has one socket, which is read-only only if its access mode is")


def _usage(seen: os.statvfs_result) -> list[csi.VolumeUsage]:
    unit, usage = seen.f_frsize, csi.VolumeUsage
    used = (seen.f_blocks - seen.f_bfree) * unit
    return [
        usage(unit=usage.BYTES, total=seen.f_blocks * unit, available=seen.f_bavail * unit, used=used),
        usage(
            unit=usage.INODES, total=seen.f_files, available=seen.f_ffree, used=seen.f_files - seen.f_ffree
        ),
    ]


def _state_of(staged: Staged) -> VolumeState:
    note, tender, room = staged.note, staged.tender, staged.tender.room
    short, paused = tender.owns and room.short, tender.owns and room.overrun
    return VolumeState(
        note.volume,
        note.plan.export,
        tender.owns,
        short,
        paused,
        staged.trouble,
        room.extensions,
        tender.restarts,
    )
