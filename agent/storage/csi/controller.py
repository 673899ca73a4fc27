"""CSI's Controller service."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from google.protobuf.wrappers_pb2 import Int64Value

from agent.storage.catalog import attaching, provisioning
from agent.storage.catalog.keeper import Keeper
from agent.storage.catalog.model import Catalog, Snapshot, Volume
from agent.storage.csi import csi_pb2 as csi
from agent.storage.csi import requests
from agent.storage.csi.arguments import Unsupported, attachment_of, require
from agent.storage.csi.provisioner import Provisioner
from agent.storage.errors import Invalid
from agent.storage.host import Host
from agent.storage.janitor.janitor import Janitor
from agent.storage.janitor.jobs import Jobs
from agent.storage.lun.opening import Lun
from agent.storage.qsd.growth import Growth

_RPC = csi.ControllerServiceCapability.RPC
_CAPABILITIES = (
    _RPC.CREATE_DELETE_VOLUME,
    _RPC.PUBLISH_UNPUBLISH_VOLUME,
    _RPC.PUBLISH_READONLY,
    _RPC.LIST_VOLUMES,
    _RPC.LIST_VOLUMES_PUBLISHED_NODES,
    _RPC.GET_CAPACITY,
    _RPC.CREATE_DELETE_SNAPSHOT,
    _RPC.LIST_SNAPSHOTS,
    _RPC.CLONE_VOLUME,
    _RPC.EXPAND_VOLUME,
    _RPC.SINGLE_NODE_MULTI_WRITER,
)


class Controller:
    def __init__(self, keeper: Keeper, provisioner: Provisioner) -> None:
        self._keeper = keeper
        self._provisioner = provisioner

    async def controller_get_capabilities(
        self, _: csi.ControllerGetCapabilitiesRequest
    ) -> csi.ControllerGetCapabilitiesResponse:
        capabilities = [csi.ControllerServiceCapability(rpc=_RPC(type=each)) for each in _CAPABILITIES]
        return csi.ControllerGetCapabilitiesResponse(capabilities=capabilities)

    async def create_volume(self, request: csi.CreateVolumeRequest) -> csi.CreateVolumeResponse:
        order = requests.order_of(request)
        return csi.CreateVolumeResponse(volume=_volume(await self._provisioner.create_volume(order)))

    async def delete_volume(self, request: csi.DeleteVolumeRequest) -> csi.DeleteVolumeResponse:
        require(request, "volume_id")
        await self._provisioner.delete_volume(request.volume_id)
        return csi.DeleteVolumeResponse()

    async def controller_publish_volume(
        self, request: csi.ControllerPublishVolumeRequest
    ) -> csi.ControllerPublishVolumeResponse:
        require(request, "volume_id", "node_id", "volume_capability")
        attachment = attachment_of(request.volume_capability, read_only=request.readonly)
        await self._keeper.change(
            lambda catalog: attaching.attach(catalog, request.volume_id, request.node_id, attachment)
        )
        return csi.ControllerPublishVolumeResponse()

    async def controller_unpublish_volume(
        self, request: csi.ControllerUnpublishVolumeRequest
    ) -> csi.ControllerUnpublishVolumeResponse:
        require(request, "volume_id")
        await self._keeper.change(
            lambda catalog: attaching.detach(catalog, request.volume_id, request.node_id)
        )
        return csi.ControllerUnpublishVolumeResponse()

    async def validate_volume_capabilities(
        self, request: csi.ValidateVolumeCapabilitiesRequest
    ) -> csi.ValidateVolumeCapabilitiesResponse:
        require(request, "volume_id", "volume_capabilities")
        volume = (await self._keeper.read()).volume(request.volume_id)
        try:
            attachments = [attachment_of(each) for each in request.volume_capabilities]
        except Unsupported as reason:
            return csi.ValidateVolumeCapabilitiesResponse(message=str(reason))
        try:
            attaching.check_uses(volume.export, volume.contents.filesystem, attachments)
            requests.check_immutable(request)
            if request.parameters and requests.export_of(request.parameters) != volume.export:
                raise Invalid(f"the volume's export is {volume.export}")
        except Invalid as reason:
            return csi.ValidateVolumeCapabilitiesResponse(message=str(reason))
        confirmed = csi.ValidateVolumeCapabilitiesResponse.Confirmed(
            volume_context=request.volume_context,
            volume_capabilities=request.volume_capabilities,
            parameters=request.parameters,
        )
        return csi.ValidateVolumeCapabilitiesResponse(confirmed=confirmed)

    async def list_volumes(self, request: csi.ListVolumesRequest) -> csi.ListVolumesResponse:
        catalog = await self._keeper.read()
        ids, token = requests.page_of(request, catalog, provisioning.VOLUME, catalog.volumes)
        response = csi.ListVolumesResponse(next_token=token)
        for volume in map(catalog.volume, ids):
            status = response.VolumeStatus(published_node_ids=list(volume.attachments))
            response.entries.add(volume=_volume(volume), status=status)
        return response

    async def get_capacity(self, request: csi.GetCapacityRequest) -> csi.GetCapacityResponse:
        """Volumes are thin, so one may be larger than all that is free."""
        export = requests.export_of(request.parameters)
        try:
            # Some provisioner sidecars send one with no access mode, which says nothing.
            stated = [each for each in request.volume_capabilities if each.access_mode.mode]
            attaching.check_uses(export, "", map(attachment_of, stated))
        except Invalid:
            return csi.GetCapacityResponse(available_capacity=0, maximum_volume_size=Int64Value(value=0))
        free = await self._provisioner.free()
        return csi.GetCapacityResponse(
            available_capacity=free,
            minimum_volume_size=Int64Value(value=provisioning.UNIT),
            maximum_volume_size=Int64Value(value=self._provisioner.largest_volume(free)),
        )

    async def controller_expand_volume(
        self, request: csi.ControllerExpandVolumeRequest
    ) -> csi.ControllerExpandVolumeResponse:
        require(request, "volume_id", "capacity_range")
        sizes = requests.sizes_of(request.capacity_range)
        if not (sizes.required or sizes.limit):
            raise Invalid("capacity_range needs required_bytes or limit_bytes")
        if request.HasField("volume_capability"):
            volume = (await self._keeper.read()).volume(request.volume_id)
            use = attachment_of(request.volume_capability)
            attaching.check_uses(volume.export, volume.contents.filesystem, [use])
        catalog = await self._keeper.change(
            lambda catalog: provisioning.expand(catalog, request.volume_id, sizes)
        )
        # Also in block mode: the node's call is what waits for the device to grow.
        return csi.ControllerExpandVolumeResponse(
            capacity_bytes=catalog.volume(request.volume_id).size, node_expansion_required=True
        )

    async def create_snapshot(self, request: csi.CreateSnapshotRequest) -> csi.CreateSnapshotResponse:
        name = requests.name_of(request)
        require(request, "source_volume_id")
        requests.check_parameters(request.parameters)
        snapshot = await self._provisioner.create_snapshot(name, request.source_volume_id)
        return csi.CreateSnapshotResponse(snapshot=_snapshot(snapshot))

    async def delete_snapshot(self, request: csi.DeleteSnapshotRequest) -> csi.DeleteSnapshotResponse:
        require(request, "snapshot_id")
        await self._keeper.change(lambda catalog: provisioning.delete_snapshot(catalog, request.snapshot_id))
        return csi.DeleteSnapshotResponse()

    async def list_snapshots(self, request: csi.ListSnapshotsRequest) -> csi.ListSnapshotsResponse:
        catalog = await self._keeper.read()
        ids, token = requests.page_of(request, catalog, provisioning.SNAPSHOT, _matching(catalog, request))
        response = csi.ListSnapshotsResponse(next_token=token)
        for snapshot in map(catalog.snapshot, ids):
            response.entries.add(snapshot=_snapshot(snapshot))
        return response


@asynccontextmanager
async def running(host: Host, lun: Lun, *, state: Path, growth: Growth) -> AsyncIterator[Controller]:
    """The service, with its janitor at work. `state` is the host's folder, which the node's driver shares."""
    keeper, jobs = Keeper(lun.store), Jobs(lun.group, state)
    # A catalog that cannot be read stops the start.
    await keeper.read()
    await jobs.end_abandoned()
    janitor = asyncio.create_task(Janitor(host, lun.group, keeper, jobs, growth).run())
    try:
        yield Controller(keeper, Provisioner(host, lun.group, keeper, jobs, growth))
    finally:
        janitor.cancel()
        await asyncio.wait([janitor])


def _matching(catalog: Catalog, request: csi.ListSnapshotsRequest) -> list[str]:
    """CSI forbids listing one that is not cut yet."""
    written = catalog.being_written()
    return [
        snapshot.id
        for snapshot in catalog.snapshots.values()
        if request.snapshot_id in ("", snapshot.id)
        and request.source_volume_id in ("", snapshot.volume)
        and written.isdisjoint(catalog.chain(snapshot.layer))
    ]


def _volume(volume: Volume) -> csi.Volume:
    message = csi.Volume(volume_id=volume.id, capacity_bytes=volume.size)
    if volume.source.startswith(provisioning.SNAPSHOT):
        message.content_source.snapshot.snapshot_id = volume.source
    elif volume.source:
        message.content_source.volume.volume_id = volume.source
    return message


def _snapshot(snapshot: Snapshot) -> csi.Snapshot:
    message = csi.Snapshot(
        snapshot_id=snapshot.id,
        source_volume_id=snapshot.volume,
        size_bytes=snapshot.size,
        ready_to_use=True,
    )
    message.creation_time.FromNanoseconds(snapshot.created_ns)
    return message
