"""Waiting on a condition, on any event loop."""

import asyncio
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from gpuplane.api import crds
from gpuplane.api.meta import Kind
from gpuplane.kube.client import Client
from gpuplane.kube.errors import NotFound
from simulator.install import create_all


async def eventually(condition: Callable[[], Any], *, within: float = 60, every: float = 0.05) -> Any:
    """The first true result of `condition`, which may be a coroutine function."""
    async with asyncio.timeout(within):
        while True:
            result = condition()
            if inspect.isawaitable(result):
                result = await result
            if result:
                return result
            await asyncio.sleep(every)


async def install_crds(client: Client) -> None:
    """Create them, and wait until the server serves each."""

    async def served(kind: Kind[Any]) -> bool:
        try:
            await client.list(kind)
        except NotFound:
            return False
        return True

    await create_all(client, crds.definitions())
    for kind in crds.KINDS:
        await eventually(partial(served, kind))
