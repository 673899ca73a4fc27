"""CSI's Identity service, which the controller and the nodes serve alike."""

from importlib.metadata import version

from google.protobuf.wrappers_pb2 import BoolValue

from agent.storage.catalog.keeper import Keeper
from agent.storage.csi import DRIVER
from agent.storage.csi import csi_pb2 as csi
from agent.storage.errors import WrongState
from agent.storage.lun.errors import LunError


class Identity:
    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper

    async def get_plugin_info(self, _: csi.GetPluginInfoRequest) -> csi.GetPluginInfoResponse:
        return csi.GetPluginInfoResponse(name=DRIVER, vendor_version=version("gpuplane"))

    async def get_plugin_capabilities(
        self, _: csi.GetPluginCapabilitiesRequest
    ) -> csi.GetPluginCapabilitiesResponse:
        service, expansion = csi.PluginCapability.Service, csi.PluginCapability.VolumeExpansion
        return csi.GetPluginCapabilitiesResponse(
            capabilities=[
                csi.PluginCapability(service=service(type=service.CONTROLLER_SERVICE)),
                csi.PluginCapability(volume_expansion=expansion(type=expansion.ONLINE)),
            ]
        )

    async def probe(self, _: csi.ProbeRequest) -> csi.ProbeResponse:
        try:
            await self._keeper.read()
        except (LunError, OSError) as error:
            raise WrongState(f"cannot read the catalog: {error}") from error
        return csi.ProbeResponse(ready=BoolValue(value=True))
