"""Removes a DRA pool's resource from the status of its nodes.

A kubelet goes on showing 0 of a resource whose device plugin has gone. If a DRA pool then takes that
name, Kubernetes 1.34 believes the 0, and starts none of the pool's Pods on that node.
"""

from gpuplane.api import names
from gpuplane.api.core import NODE, Node
from gpuplane.api.device import Device, DeviceState
from gpuplane.api.pod_requests import whole_units
from gpuplane.api.pool import PoolRef
from gpuplane.controllers.context import Context
from gpuplane.controllers.dra.classes import is_dra
from gpuplane.kube.queue import WorkQueue

# This bounds the writes, should a kubelet keep putting the entry back.
GATHER_SECONDS = 1.0


class Leftovers:
    """Keyed by node."""

    def __init__(self, context: Context) -> None:
        self.queue: WorkQueue[str] = WorkQueue("leftovers", self._reconcile)
        self._context = context

    def listen(self) -> None:
        self._context.cache.nodes.on_change(self._on_node)
        self._context.cache.devices.on_change(self._on_device)

    def _on_node(self, _: Node | None, new: Node | None) -> None:
        if new and _emptied(new):
            self.queue.add(new.metadata.name, after=GATHER_SECONDS)

    def _on_device(self, old: Device | None, new: Device | None) -> None:
        if new and _served(new) not in (None, _served(old)):
            self._on_node(None, self._context.cache.nodes.get(new.status.node_name))

    async def _reconcile(self, name: str) -> None:
        cache = self._context.cache
        if not (node := cache.nodes.get(name)):
            return
        served = [
            ref.claim.resource_name
            for device in cache.devices_by_node[name]
            if (ref := _served(device)) and is_dra(cache.pools.get(ref))
        ]
        if gone := dict.fromkeys(resource for resource in _emptied(node) if resource in served):
            # A kubelet works allocatable out from capacity.
            patch = {"status": {"capacity": gone, "allocatable": gone}}
            written = await self._context.client.patch_unchanged(
                NODE, node.metadata, patch, subresource="status"
            )
            cache.nodes.remember(written)


def _served(device: Device | None) -> PoolRef | None:
    """A kubelet renews the entry for five minutes after the plugin has gone. The agent waits those out."""
    return device.status.pool_ref if device and device.status.state is DeviceState.ASSIGNED else None


def _emptied(node: Node) -> list[str]:
    return [
        resource
        for resource, quantity in node.status.allocatable.items()
        if resource.startswith((names.NAMESPACED_PREFIX, names.CLUSTER_PREFIX)) and not whole_units(quantity)
    ]
