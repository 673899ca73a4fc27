"""A live view of all that gpuplane may hold in a cluster."""

from collections.abc import Iterator
from typing import Any

from gpuplane.api import dra, names
from gpuplane.api.core import NODE, POD, Node, Pod
from gpuplane.api.device import GPU_DEVICE, Device
from gpuplane.api.meta import Kind, Object, ObjectMeta
from gpuplane.api.model import Model
from gpuplane.api.node_state import GPU_NODE_STATE, NodeState, Report
from gpuplane.api.pool import CLUSTER_GPU_POOL, GPU_POOL, Backend
from gpuplane.kube.client import Client, Scope
from gpuplane.kube.errors import NotFound
from gpuplane.kube.informer import Informer
from gpuplane.tasks import TaskScope

_AGENT_LABELS = "app.kubernetes.io/name=gpuplane,app.kubernetes.io/component=agent"


class Metadata(ObjectMeta, frozen=True):
    finalizers: tuple[str, ...] = ()


class _PoolSpec(Model, frozen=True):
    backend: Backend = Backend.DEVICE_PLUGIN


class _Pool(Object, frozen=True):
    metadata: Metadata
    spec: _PoolSpec = _PoolSpec()


class _Device(Device, frozen=True):
    metadata: Metadata


class _NodeState(NodeState, frozen=True):
    metadata: Metadata


class _Node(Node, frozen=True):
    metadata: Metadata


def is_our_finalizer(finalizer: str) -> bool:
    return finalizer.startswith((names.NAMESPACED_PREFIX, names.CLUSTER_PREFIX))


def _claims_a_pool(pod: Pod) -> bool:
    """A scheduler makes the same kind of claim for another driver's resource."""
    claimed = pod.status.extended_resource_claim_status
    return claimed is not None and any(
        mapping.resource_name.startswith((names.NAMESPACED_PREFIX, names.CLUSTER_PREFIX))
        for mapping in claimed.request_mappings
    )


class Holdings:
    """Watched, since to list 100,000 devices for each look would take minutes."""

    def __init__(self, client: Client) -> None:
        self._client = client
        # Whether the kind that records each GPU's original MIG mode is there.
        self.has_records = False
        self.nodes = Informer(client, NODE.view(_Node))
        self.devices = Informer(client, GPU_DEVICE.view(_Device))
        self.node_states = Informer(client, GPU_NODE_STATE.view(_NodeState))
        self.pods = Informer(client, POD, Scope(labels=names.POOL_LABEL))
        self.agents = Informer(client, POD, Scope(labels=_AGENT_LABELS))
        self.devices_on = self.devices.index(lambda device: (device.status.node_name,))
        self.pods_on = self.pods.index(lambda pod: () if pod.status.finished else (pod.spec.node_name,))
        self.agents_on = self.agents.index(lambda pod: (pod.spec.node_name,))
        self.classes = Informer(client, dra.DEVICE_CLASS, Scope(labels=names.POOL_LABEL))
        self.slices = Informer(client, dra.RESOURCE_SLICE, Scope(fields=f"spec.driver={dra.DRIVER}"))
        self._pools = [Informer(client, kind.view(_Pool)) for kind in (GPU_POOL, CLUSTER_GPU_POOL)]
        self._finalizable: list[Informer[Any]] = [self.nodes, self.devices, self.node_states, *self._pools]

    async def read(self, scope: TaskScope) -> None:
        """Raises `ApiError` where an informer would go on trying: for no server, or no permission."""
        informers = *self._finalizable, self.pods, self.agents, self.classes, self.slices
        served = [each for each in informers if await self._served(each.kind)]
        self.has_records = self.node_states in served
        for informer in served:
            scope.spawn(informer.run())
        for informer in served:
            await informer.wait_synced()

    def reports(self) -> Iterator[tuple[str, Report]]:
        for state in self.node_states.values():
            # The GPUNodeState of a deleted Node is about to be collected.
            if state.status.report and self.nodes.get(state.metadata.name):
                yield state.metadata.name, state.status.report

    def tainted_nodes(self) -> list[Node]:
        return [node for node in self.nodes.values() if names.OWNED_TAINTS in node.metadata.annotations]

    def dra_pools(self) -> list[tuple[Informer[Any], Metadata]]:
        return [
            (informer, pool.metadata)
            for informer in self._pools
            for pool in informer.values()
            if pool.spec.backend is Backend.DRA
        ]

    def claimants(self) -> list[str]:
        """The Pods on DRA pools. A kubelet cannot finish stopping one while no agent runs."""
        return sorted(
            pod.metadata.key
            for pod in self.pods.values()
            if pod.spec.node_name and _claims_a_pool(pod) and not pod.status.finished
        )

    def finalized(self) -> Iterator[tuple[Informer[Any], Metadata]]:
        for informer in self._finalizable:
            for each in informer.values():
                if any(map(is_our_finalizer, each.metadata.finalizers)):
                    yield informer, each.metadata

    async def _served(self, kind: Kind[Any]) -> bool:
        try:
            await anext(self._client.pages(kind, size=1))
        except NotFound:
            if not kind.api_version.startswith((names.GROUP, dra.DEVICE_CLASS.api_version)):
                raise
            # With the CRDs deleted too soon, or with no DRA, there are still taints to remove.
            return False
        return True
