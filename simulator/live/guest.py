"""A run's objects in someone's cluster: labelled, kept to fake nodes, and removed afterwards.

Nothing that was there before is changed. Shards share a pool or a namespace by each putting a label
of its own on it, and the one that finds no other deletes it.
"""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress
from datetime import datetime
from typing import Any

from fakes.kubelet.heartbeat import LEASE_NAMESPACE, LEASE_SECONDS
from fakes.nvml.machine import slot_address
from gpuplane.api import names
from gpuplane.api.core import LEASE, NAMESPACE, NODE, POD
from gpuplane.api.device import GPU_DEVICE
from gpuplane.api.meta import Kind, Object, ObjectMeta
from gpuplane.api.node_state import GPU_NODE_STATE
from gpuplane.api.pool import CLUSTER_GPU_POOL, GPU_POOL
from gpuplane.kube.client import Client, Scope
from gpuplane.kube.errors import AlreadyExists, ApiError, Conflict, NotFound
from simulator.actors import Actors, for_each
from simulator.live.share import PREFIX, RUN_LABEL, Share, confine_pod
from simulator.scenario.plan import PlannedPod

# How long a namespace may take to go. It is the cluster's own controller that empties it.
TERMINATION_SECONDS = 60

_USER = f"{PREFIX}used-by-"
_POOL_KINDS = [GPU_POOL.view(Object), CLUSTER_GPU_POOL.view(Object)]
_NODE, _POD = NODE.view(Object), POD.view(Object)


class Unwelcome(Exception):
    """The cluster cannot take the run, and nothing has been created."""


class Guest(Actors):
    def __init__(self, client: Client, share: Share) -> None:
        super().__init__(client, share.plan)
        self._share = share
        self._claim = f"{_USER}{share.shard.number}"

    async def look_around(self) -> None:
        """Raises `ScenarioError` where the scenario clashes with the cluster, and otherwise `Unwelcome`."""
        try:
            pools = [pool.metadata for kind in _POOL_KINDS for pool in await self._client.list(kind)]
        except NotFound:
            raise Unwelcome("the cluster has no gpuplane CRDs; install the chart first") from None
        taken = {pool.name for pool in pools if not self._is_ours(pool)}
        for pool in self._plan.pools:
            if pool.ref.name in taken:
                raise self._plan.pool_error(
                    pool,
                    "",
                    f"the cluster already has a pool named {pool.ref.name}; rename it in a copy",
                )
        if left := await self._client.list(_NODE, Scope(labels=self._share.selector)):
            await self._require_abandoned(left[0].metadata.name)
            await self.leave()

    async def leave(self) -> list[str]:
        """Works from the labels, so it also removes what a killed run of the same shard left.

        Returns the namespaces that are deleted, but have not gone.
        """
        client, mine = self._client, Scope(labels=self._share.selector)
        await for_each(
            await client.list(_POD, mine),
            lambda pod: _unless_gone(client.delete(POD, pod.metadata.name, pod.metadata.namespace, now=True)),
        )
        gpus = {node.name: node.gpus for node in self._plan.nodes}
        await for_each(
            await client.list(_NODE, mine),
            lambda node: self._remove_node(node.metadata.name, gpus.get(node.metadata.name, 0)),
        )
        used = Scope(labels=f"{RUN_LABEL}={self._share.run},{self._claim}")
        for kind in (*_POOL_KINDS, NAMESPACE):
            await for_each([(kind, obj.metadata) for obj in await client.list(kind, used)], self._release)
        # For as long as they keep going: the cluster takes a few seconds over each.
        left = await client.list(NAMESPACE, used)
        with suppress(TimeoutError):
            async with asyncio.timeout(TERMINATION_SECONDS) as deadline:
                while left:
                    await asyncio.sleep(0.5)
                    before, left = left, await client.list(NAMESPACE, used)
                    if len(left) < len(before):
                        deadline.reschedule(asyncio.get_running_loop().time() + TERMINATION_SECONDS)
        return [namespace.metadata.name for namespace in left]

    def _is_ours(self, metadata: ObjectMeta) -> bool:
        return metadata.labels.get(RUN_LABEL) == self._share.run

    async def _require_abandoned(self, node: str) -> None:
        lease = await self._client.find(LEASE.view(dict), node, LEASE_NAMESPACE)
        renewed = datetime.fromisoformat(lease["spec"]["renewTime"]).timestamp() if lease else 0
        if self._client.clock.now() - renewed < LEASE_SECONDS:
            raise Unwelcome(
                f"another process runs these nodes, such as {node}; if it was killed, try again in "
                f"{LEASE_SECONDS} s, and what it left will be removed"
            )

    async def _remove_node(self, name: str, gpus: int) -> None:
        # The Node first, or the controller would put its devices back. The garbage collector would see
        # to the rest, but at some twenty objects a second.
        client = self._client
        await _unless_gone(client.delete(NODE, name))
        await _unless_gone(client.delete(GPU_NODE_STATE, name))
        await _unless_gone(client.delete(LEASE, name, LEASE_NAMESPACE))
        for slot in range(gpus):
            await _unless_gone(client.delete(GPU_DEVICE, names.device_name(name, slot_address(slot))))

    async def _release(self, used: tuple[Kind[Object], ObjectMeta]) -> None:
        kind, metadata = used
        while found := await self._client.find(kind, metadata.name, metadata.namespace):
            seen = found.metadata
            if seen.deletion_timestamp or not self._is_ours(seen):
                return
            with suppress(Conflict, NotFound):
                if any(key.startswith(_USER) and key != self._claim for key in seen.labels):
                    await self._client.patch_unchanged(
                        kind, seen, {"metadata": {"labels": {self._claim: None}}}
                    )
                else:
                    await self._client.delete_unchanged(kind, seen)
                return

    def _namespaces(self) -> list[str]:
        return self._plan.namespaces

    async def _create_namespace(self, name: str) -> None:
        await self._create(NAMESPACE, self._namespace_manifest(name))

    async def _create(self, kind: Kind[Any], manifest: dict[str, Any]) -> None:
        metadata, claim = manifest["metadata"], {self._claim: "true"}
        metadata["labels"] = {**metadata.get("labels", {}), RUN_LABEL: self._share.run, **claim}
        for _ in range(TERMINATION_SECONDS * 2):
            found = await self._client.find(kind, metadata["name"], metadata.get("namespace", ""))
            with suppress(AlreadyExists, Conflict, NotFound):
                if found is None:
                    await self._client.create(kind, manifest)
                    return
                if not self._is_ours(found.metadata):
                    break
                if not found.metadata.deletion_timestamp:
                    await self._client.patch_unchanged(kind, found.metadata, {"metadata": {"labels": claim}})
                    return
            await asyncio.sleep(0.5)
        raise ApiError(
            409, "AlreadyExists", f"{kind.name} {metadata['name']} is someone else's, or does not go"
        )

    def _pod_manifest(self, pod: PlannedPod) -> dict[str, Any]:
        manifest = super()._pod_manifest(pod)
        manifest["metadata"]["labels"] = self._share.labels
        confine_pod(manifest["spec"], self._share)
        return manifest


async def _unless_gone(deletion: Awaitable[None]) -> None:
    with suppress(NotFound):
        await deletion
