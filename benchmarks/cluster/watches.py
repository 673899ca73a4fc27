"""The three watches of an agent that has nothing to do, with no agent behind them."""

import asyncio
import json
from collections.abc import Sequence
from contextlib import aclosing, suppress
from typing import Any

from benchmarks.cluster.fleet import Fleet, device_names
from gpuplane.api import names
from gpuplane.api.device import GPU_DEVICE
from gpuplane.api.meta import Kind
from gpuplane.api.node_state import GPU_NODE_STATE
from gpuplane.api.pool import GPU_POOL
from gpuplane.kube.client import Client, Scope
from gpuplane.kube.errors import ApiError
from gpuplane.tasks import TaskScope
from simulator.scenario.plan import PlannedNode

# Each watch is a TLS handshake.
AGENTS_A_SECOND = 60


async def open_watches(client: Client, fleet: Fleet, nodes: Sequence[PlannedNode], scope: TaskScope) -> None:
    """They resume from the present, as after a restart of the API server, and so cost it no list."""
    devices, states, pools = [await _version(client, kind) for kind in (GPU_DEVICE, GPU_NODE_STATE, GPU_POOL)]
    for node in nodes:
        pool = fleet.pool_of[device_names(node)[0]].ref
        scope.spawn(_watch(client, GPU_DEVICE, Scope(labels=f"{names.NODE_LABEL}={node.name}"), devices))
        scope.spawn(_watch(client, GPU_NODE_STATE, Scope(fields=f"metadata.name={node.name}"), states))
        scope.spawn(
            _watch(client, GPU_POOL, Scope(pool.namespace, fields=f"metadata.name={pool.name}"), pools)
        )
        await asyncio.sleep(1 / AGENTS_A_SECOND)


async def _version(client: Client, kind: Kind[Any]) -> str:
    pages = client.cached_pages(kind, Scope(fields="metadata.name=none"), not_older_than="0")
    return [page async for page in pages][-1].metadata.resource_version


async def _watch(client: Client, kind: Kind[Any], scope: Scope, version: str) -> None:
    while True:
        with suppress(ApiError):
            async with aclosing(client.watch(kind, scope, after=version, seconds=3600)) as stream:
                async for events in stream:
                    version = json.loads(bytes(events[-1][1]))["metadata"]["resourceVersion"]
        await asyncio.sleep(client.clock.jitter(5))
