"""The leader's view of the cluster. Reconcilers read it by key, and never list it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from gpuplane.api import names
from gpuplane.api.core import NODE, POD
from gpuplane.api.device import GPU_DEVICE, Device, DeviceState, MigSupport
from gpuplane.api.node_state import GPU_NODE_STATE, Report
from gpuplane.api.pool import Pool, PoolRef
from gpuplane.controllers.sharing import share_parts
from gpuplane.kube.client import Client, Scope
from gpuplane.kube.informer import Informer
from gpuplane.kube.pools import PoolCache

# Members that count alike: the same MIG table, and whether they or their instances are faulted.
MemberClass = tuple[MigSupport, bool]


class Cache:
    def __init__(self, client: Client) -> None:
        self.nodes = Informer(client, NODE)
        # These two may start a moment behind, which at worst flips a taint or a condition until the watch
        # catches up. The rest must be current: an object that seemed to be missing could move a GPU.
        self.node_states = Informer(client, GPU_NODE_STATE, from_server_cache=True)
        self.devices = Informer(client, GPU_DEVICE, from_server_cache=True, compact=share_parts)
        self.pools = PoolCache(client)
        self.pods = Informer(client, POD, Scope(labels=names.POOL_LABEL))
        self.informers: list[Informer[Any]] = [
            self.nodes,
            self.node_states,
            self.devices,
            *self.pools.informers,
            self.pods,
        ]
        self.devices_by_node = self.devices.index(lambda device: (device.status.node_name,))
        self.devices_by_pool_name = self.devices.index(_pool_names)
        self._members: dict[PoolRef, dict[MemberClass, int]] = {}
        # Told of each pool whose `members` have changed.
        self.on_members: Callable[[PoolRef], None] = lambda _: None
        self.devices.on_change(self._count_members)

    def report(self, node: str) -> Report | None:
        state = self.node_states.get(node)
        return state.status.report if state else None

    def members(self, ref: PoolRef) -> Mapping[MemberClass, int]:
        """Kept as counts, so that a pool of any size takes the same time to add up."""
        return self._members.get(ref) or {}

    def winner(self, name: str) -> Pool | None:
        """Of the pools with this name, the one that holds GPUs, else the older, else the lower UID."""
        rivals = self.pools.named(name)
        if len(rivals) < 2:
            return rivals[0] if rivals else None
        return min(rivals, key=lambda pool: (pool.ref not in self._members, pool.seniority))

    def _count_members(self, old: Device | None, new: Device | None) -> None:
        before, after = _membership(old), _membership(new)
        if before == after:
            return
        for seen, step in ((after, 1), (before, -1)):
            if seen:
                ref, member_class = seen
                counts = self._members.setdefault(ref, {})
                counts[member_class] = counts.get(member_class, 0) + step
                if not counts[member_class]:
                    del counts[member_class]
                if not counts:
                    del self._members[ref]
        for seen in (before, after):
            if seen:
                self.on_members(seen[0])


def _membership(device: Device | None) -> tuple[PoolRef, MemberClass] | None:
    if device and (status := device.status).pool_ref and status.hardware:
        return status.pool_ref, (
            status.hardware.mig,
            status.state is DeviceState.FAULTED or bool(status.faults),
        )
    return None


def _pool_names(device: Device) -> Iterable[str]:
    if not (annotations := device.metadata.annotations):
        return ()
    return filter(None, (annotations.get(names.ASSIGNMENT), annotations.get(names.CLUSTER_ASSIGNMENT)))
