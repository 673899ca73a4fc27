"""Watches a real cluster for a run: its progress, its writes, and when it last stirred."""

import asyncio
from collections import Counter
from collections.abc import Container
from typing import Any

from fakes.dra.kinds import CLAIMING_POD, ClaimingPod
from gpuplane.api import names
from gpuplane.api.core import NODE, Pod
from gpuplane.api.device import GPU_DEVICE, DeviceState
from gpuplane.api.meta import Object
from gpuplane.api.model import Model
from gpuplane.api.node_state import GPU_NODE_STATE
from gpuplane.api.pool import Pool
from gpuplane.kube.client import Client, Scope
from gpuplane.kube.informer import Informer
from gpuplane.kube.pools import PoolCache
from simulator.recording.recorder import Recorder
from simulator.scenario.plan import Plan
from simulator.tally import Tally


class _State(Model, frozen=True):
    state: str = ""


class _Device(Object, frozen=True):
    status: _State = _State()


class Activity:
    """`selector` finds the run's nodes and Pods."""

    def __init__(
        self, client: Client, plan: Plan, selector: str, own_pools: Container[str], recorder: Recorder
    ) -> None:
        self.tally = Tally()
        self.discovered = self.assigned = self.pods_started = 0
        # What the controllers and agents stored. A refused write cannot be seen from here.
        self.writes: Counter[str] = Counter()
        self.device_writes: Counter[str] = Counter()
        # When the run's own objects last changed, and when any device did: others may be ahead in the queue.
        self.changed_at = self.stirred_at = asyncio.get_running_loop().time()
        self._nodes = {node.name for node in plan.nodes}
        self._pools = {pool.ref.name for pool in plan.pools}
        self._own_pools = own_pools
        self._recorder = recorder
        pools = PoolCache(client)
        pods = Informer(client, CLAIMING_POD, Scope(labels=selector), from_server_cache=True)
        nodes = Informer(client, NODE.view(Object), Scope(labels=selector), from_server_cache=True)
        states = Informer(client, GPU_NODE_STATE.view(Object), from_server_cache=True)
        devices = Informer(client, GPU_DEVICE.view(_Device), from_server_cache=True)
        self.informers: list[Informer[Any]] = [*pools.informers, pods, nodes, states, devices]
        pools.on_change(self._on_pool)
        pods.on_change(self._on_pod)
        nodes.on_change(self._on_node)
        states.on_change(self._on_state)
        devices.on_change(self._on_device)

    def touch(self) -> None:
        self.changed_at = self.stirred_at = asyncio.get_running_loop().time()

    def _on_pool(self, old: Pool | None, new: Pool | None) -> None:
        if new and new.metadata.name in self._pools:
            self.tally.on_pool(old, new)
            self._recorder.on_pool(old, new)
            if old and old.status != new.status:
                self.writes[new.ref.kind.plural] += 1
            if new.metadata.name in self._own_pools:
                self.touch()

    def _on_pod(self, old: ClaimingPod | None, new: ClaimingPod | None) -> None:
        self.tally.on_pod(old, new)
        self._recorder.on_pod(old, new)
        self.pods_started += _has_started(new) - _has_started(old)
        self.touch()

    def _on_node(self, old: Object | None, new: Object | None) -> None:
        if old and new and _owned_taints(old) != _owned_taints(new):
            self.writes[NODE.plural] += 1

    def _on_state(self, _: Object | None, new: Object | None) -> None:
        if new and new.metadata.name in self._nodes:
            self.writes[GPU_NODE_STATE.plural] += 1
            self.touch()

    def _on_device(self, old: _Device | None, new: _Device | None) -> None:
        self.stirred_at = asyncio.get_running_loop().time()
        device = new or old
        if device is None or device.metadata.labels.get(names.NODE_LABEL) not in self._nodes:
            return
        self.touch()
        self.discovered += _is_described(new) - _is_described(old)
        self.assigned += _is_assigned(new) - _is_assigned(old)
        self._recorder.count_gpus(discovered=self.discovered, assigned=self.assigned)
        if new and (old is None or old.metadata.annotations == new.metadata.annotations):
            self.writes[GPU_DEVICE.plural] += 1
            self.device_writes[new.metadata.name] += 1


def _has_started(pod: Pod | None) -> bool:
    return pod is not None and pod.status.phase != "Pending"


def _is_described(device: _Device | None) -> bool:
    return device is not None and bool(device.status.state)


def _is_assigned(device: _Device | None) -> bool:
    return device is not None and device.status.state == DeviceState.ASSIGNED


def _owned_taints(node: Object) -> str | None:
    return node.metadata.annotations.get(names.OWNED_TAINTS)
