"""Connects a recorder to a simulated cluster, without changing what happens there."""

import asyncio
import random
from collections.abc import Mapping

from fakes.apiserver.admission import User
from fakes.dra.kinds import CLAIMING_POD, ClaimingPod
from gpuplane.api.device import GPU_DEVICE, DeviceState
from gpuplane.api.meta import Object
from gpuplane.clock import Clock
from gpuplane.kube.client import Client, Scope
from gpuplane.kube.informer import Informer
from gpuplane.kube.pools import PoolCache
from simulator.recording.load import OBSERVER_USER, LoadMeter
from simulator.recording.recorder import Recorder
from simulator.recording.series import POINTS
from simulator.report import Report
from simulator.scenario.plan import Plan
from simulator.tally import Tally
from simulator.world import World

# A sample adds up every kubelet's counters, so in a large fleet it covers more than a second.
NODES_PER_SAMPLED_SECOND = 1000


class Observer:
    """With `history`, it also samples the counters for the page: a write starts a sample, a timer ends it."""

    def __init__(self, world: World, plan: Plan, *, history: bool) -> None:
        self.tally = Tally()
        self.recorder = Recorder(plan, origin=0)
        self._world = world
        self._history = history
        self._loop = asyncio.get_running_loop()
        self._load = LoadMeter(world.server.traffic)
        self._sample_seconds = max(1.0, len(plan.nodes) / NODES_PER_SAMPLED_SECOND)
        self._sampling = False

    def start(self) -> None:
        world = self._world
        # Jitter of its own, or its watches would shift everyone else's.
        clock = Clock(now=world.clock.now, rng=random.Random(OBSERVER_USER))
        client = Client(world.server.connect(User(OBSERVER_USER)), clock=clock)
        pools, pods = PoolCache(client), Informer(client, CLAIMING_POD)
        faulted = Informer(
            client, GPU_DEVICE.view(Object), Scope(fields=f"status.state={DeviceState.FAULTED}")
        )
        pools.on_change(self.tally.on_pool)
        pools.on_change(self.recorder.on_pool)
        pods.on_change(self._on_pod)
        faulted.on_change(self._on_faulted)
        for informer in (*pools.informers, pods):
            world.scope.spawn(informer.run())
        if self._history:
            world.scope.spawn(faulted.run())
            world.ledger.on_write = self._on_write

    def complete(self, report: Report, *, first_tries: Mapping[str, float]) -> None:
        self.recorder.add_figures(report, first_tries=first_tries)
        report.api = self._load.totals()
        if self._history:
            self._sample()
            report.history = self.recorder.history(self._world.server.storage, self._load.curves())

    def _on_pod(self, old: ClaimingPod | None, new: ClaimingPod | None) -> None:
        self.tally.on_pod(old, new)
        if new and (node := self._world.nodes.get(new.spec.node_name)):
            self.recorder.add_machine(node.machine)
        self.recorder.on_pod(old, new)

    def _on_faulted(self, old: Object | None, new: Object | None) -> None:
        if device := new or old:
            self.recorder.set_faulted(device.metadata.name, new is not None)

    def _on_write(self, resource: str) -> None:
        if self._sampling:
            return
        now = self._loop.time()
        since = now - self._load.sampled_at
        # Renewals go on for ever. They are sampled only as often as a chart of the run so far could show.
        if resource == "leases" and since < max(self._sample_seconds, now / POINTS * 8):
            return
        if since >= self._sample_seconds:
            self._sample()
        if resource != "leases":
            self._sampling = True
            self._loop.call_later(self._sample_seconds, self._sample)

    def _sample(self) -> None:
        self._sampling = False
        self._load.sample(self._loop.time())
        devices = self._world.server.storage.tables[GPU_DEVICE.plural]
        self.recorder.count_gpus(
            discovered=len(devices.records), assigned=devices.count("status.state", DeviceState.ASSIGNED)
        )
