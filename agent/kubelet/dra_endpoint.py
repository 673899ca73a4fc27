"""The DRA plugin's gRPC server, for the length of one kubelet's life."""

import asyncio
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

import grpc

from agent.engines.dra.link import ClaimRef, ClaimRefused, DraPlugin
from agent.kubelet.wire import dra_methods
from agent.kubelet.wire import dra_pb2 as messages
from agent.kubelet.wire import pluginregistration_pb2 as registration
from agent.rpc.methods import Method
from agent.rpc.server import serving
from gpuplane.api.dra import DRIVER
from gpuplane.tasks import run_together

_Context = grpc.aio.ServicerContext[Any, Any]


class DraEndpoint:
    """One socket has both services. So the agent need not know where the node keeps it."""

    def __init__(self, plugin: DraPlugin) -> None:
        self.accepted = asyncio.Event()
        # Why the kubelet last turned it down.
        self.refusal = ""
        self._plugin = plugin

    def serving(self, socket: Path) -> AbstractAsyncContextManager[None]:
        """Raises `OSError` if the socket cannot be bound."""
        behaviours: dict[Method, Any] = {
            dra_methods.GET_INFO: self._info,
            dra_methods.NOTIFY: self._notified,
            dra_methods.PREPARE: self._prepare,
            dra_methods.UNPREPARE: self._unprepare,
        }
        return serving(socket, behaviours)

    async def _info(self, request: registration.InfoRequest, context: _Context) -> registration.PluginInfo:
        return registration.PluginInfo(
            type=dra_methods.PLUGIN_TYPE, name=DRIVER, supported_versions=[dra_methods.SERVICE]
        )

    async def _notified(
        self, request: registration.RegistrationStatus, context: _Context
    ) -> registration.RegistrationStatusResponse:
        self.refusal = request.error[:500]
        if request.plugin_registered:
            self.accepted.set()
        return registration.RegistrationStatusResponse()

    async def _prepare(
        self, request: messages.NodePrepareResourcesRequest, context: _Context
    ) -> messages.NodePrepareResourcesResponse:
        answer = messages.NodePrepareResourcesResponse()

        async def prepare(claim: ClaimRef) -> None:
            result = answer.claims[claim.uid]
            try:
                for name, pool, device, cdi_devices in await self._plugin.prepare(claim):
                    result.devices.add(
                        request_names=[name], pool_name=pool, device_name=device, cdi_device_ids=cdi_devices
                    )
            except ClaimRefused as refusal:
                result.error = str(refusal)

        # Together, since each may wait for most of the call's time.
        await run_together(*map(prepare, _claims(request)))
        return answer

    async def _unprepare(
        self, request: messages.NodeUnprepareResourcesRequest, context: _Context
    ) -> messages.NodeUnprepareResourcesResponse:
        answer = messages.NodeUnprepareResourcesResponse()
        for claim in _claims(request):
            result = answer.claims[claim.uid]
            try:
                await self._plugin.unprepare(claim)
            except ClaimRefused as refusal:
                result.error = str(refusal)
        return answer


def _claims(
    request: messages.NodePrepareResourcesRequest | messages.NodeUnprepareResourcesRequest,
) -> list[ClaimRef]:
    return list(
        {claim.uid: ClaimRef(claim.namespace, claim.name, claim.uid) for claim in request.claims}.values()
    )
