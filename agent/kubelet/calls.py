"""The calls that the agent makes to the kubelet. Each raises `OSError` if it fails."""

import asyncio
from pathlib import Path
from typing import Any

import grpc

from agent.engines.plugin import HeldDevices
from agent.kubelet.directory import KubeletDirectory, knock
from agent.kubelet.wire import methods
from agent.kubelet.wire.deviceplugin_pb2 import RegisterRequest
from agent.kubelet.wire.podresources_pb2 import ListPodResourcesRequest, ListPodResourcesResponse
from agent.rpc.methods import CHANNEL_OPTIONS, Method, address

# The kubelet dials back before it answers, and allows itself 10 s for that.
REGISTER_SECONDS = 15.0
LIST_SECONDS = 5.0


async def register(directory: KubeletDirectory, resource_name: str, endpoint: Path) -> None:
    request = RegisterRequest(version=methods.VERSION, endpoint=endpoint.name, resource_name=resource_name)
    await _call(directory.registration, methods.REGISTER, request, REGISTER_SECONDS)


async def list_pods(directory: KubeletDirectory) -> ListPodResourcesResponse:
    answer: ListPodResourcesResponse = await _call(
        directory.pod_resources, methods.LIST_POD_RESOURCES, ListPodResourcesRequest(), LIST_SECONDS
    )
    return answer


def held_in(answer: ListPodResourcesResponse) -> list[HeldDevices]:
    return [
        HeldDevices(pod.namespace, pod.name, devices.resource_name, tuple(devices.device_ids))
        for pod in answer.pod_resources
        for container in pod.containers
        for devices in container.devices
    ]


async def greet(socket: Path) -> None:
    """Complete an HTTP/2 handshake, and call nothing."""
    knock(socket)
    async with grpc.aio.insecure_channel(address(socket), CHANNEL_OPTIONS) as channel:
        try:
            async with asyncio.timeout(LIST_SECONDS):
                await channel.channel_ready()
        except TimeoutError:
            raise TimeoutError(f"{socket}: no gRPC server answered in {LIST_SECONDS:g} s") from None


async def _call(socket: Path, method: Method, request: object, seconds: float) -> Any:
    knock(socket)
    # Calls are rare. A channel for each leaves nothing to go stale when the kubelet restarts.
    async with grpc.aio.insecure_channel(address(socket), CHANNEL_OPTIONS) as channel:
        try:
            return await method.on(channel)(request, timeout=seconds)
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                raise TimeoutError(f"{socket}: no answer in {seconds:g} s") from error
            raise ConnectionError(f"{socket}: {error.code().name}: {error.details()}") from error
