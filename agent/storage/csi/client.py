"""Calls a driver as a sidecar or the kubelet would."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import grpc

from agent.rpc.methods import CHANNEL_OPTIONS, address
from agent.storage.csi import csi_pb2
from agent.storage.csi.methods import METHODS


class Client:
    def __init__(self, channel: grpc.aio.Channel, seconds: float) -> None:
        self._channel = channel
        self._seconds = seconds

    async def __call__(self, method: str, /, **fields: Any) -> Any:
        """As in `await call("delete_volume", volume_id=...)`. Raises `grpc.aio.AioRpcError`."""
        request = getattr(csi_pb2, f"{METHODS[method].name}Request")(**fields)
        return await METHODS[method].on(self._channel)(request, timeout=self._seconds)


@asynccontextmanager
async def connect(socket: Path, seconds: float = 120) -> AsyncIterator[Client]:
    async with grpc.aio.insecure_channel(address(socket), CHANNEL_OPTIONS) as channel:
        yield Client(channel, seconds)
