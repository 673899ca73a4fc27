"""Plays a scenario's faults against a world, times each recovery, and checks the cluster at quiet moments."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Iterable

from fakes.kubelet.devices import GRACE_SECONDS
from gpuplane.api.pool import Pool
from gpuplane.kube.pools import PoolCache
from simulator.actors import Actors
from simulator.faults import control_plane, gpus, nodes, pools
from simulator.faults.network import Network, strikes
from simulator.faults.replicas import Replicas
from simulator.faults.schedule import NOTHING, PlannedFault, schedule
from simulator.faults.stage import Condition, Incident, Stage
from simulator.recording.load import OBSERVER_USER
from simulator.report import FaultResult
from simulator.scenario.fault_format import Component, FaultKind
from simulator.scenario.plan import Plan
from simulator.world import Wire, World, direct

# In a larger fleet, a quiet moment's check covers only the nodes that faults have touched, and the pools.
WHOLE_CHECK_GPUS = 500

_API = (FaultKind.API_LATENCY, FaultKind.API_ERRORS, FaultKind.API_THROTTLING, FaultKind.WATCH_DROP)
_HINDERING = (*_API, FaultKind.LEADER_CRASH, FaultKind.LEADER_PARTITION)
_STRIKES: dict[FaultKind, Callable[[Stage, Incident], Awaitable[Iterable[Condition]]]] = {
    FaultKind.XID: gpus.xid,
    FaultKind.GPU_LOST: gpus.gpu_lost,
    FaultKind.NODE_LOSS: nodes.node_loss,
    FaultKind.NODE_REBOOT: nodes.node_reboot,
    FaultKind.AGENT_CRASH: nodes.agent_crash,
    FaultKind.KUBELET_RESTART: nodes.kubelet_restart,
    FaultKind.LEADER_CRASH: control_plane.leader_crash,
    FaultKind.LEADER_PARTITION: control_plane.leader_partition,
    **dict.fromkeys(_API, control_plane.api_fault),
    FaultKind.WEBHOOK_OUTAGE: control_plane.webhook_outage,
    FaultKind.REASSIGN: pools.reassign,
    FaultKind.POOL_CHURN: pools.pool_churn,
}


class Director:
    """With no faults in the plan, it puts nothing in place."""

    _stage: Stage

    def __init__(self, plan: Plan) -> None:
        """Raises `ScenarioError`."""
        self.results: list[FaultResult] = []
        self._plan = plan
        self._faults = schedule(plan)
        kinds = {fault.entry.kind for fault in self._faults}
        self._network = Network(random.Random(f"network/{plan.seed}"))
        self.wire: Wire = direct if kinds.isdisjoint(_API) else self._network.wire
        # If so, `prepare` starts the controllers, and the world must not.
        self.has_replicas = not kinds.isdisjoint(_HINDERING)
        self._replicas: Replicas | None = None

    def prepare(self, world: World) -> None:
        if self.has_replicas:
            self._replicas = Replicas(world, self._network)

    async def play(self, world: World, actors: Actors) -> None:
        """From the settled cluster, until it has got over the last fault or failed to."""
        if not self._faults:
            return
        loop = asyncio.get_running_loop()
        origin = loop.time()
        stage = self._stage = Stage(world, self._plan, actors, self._network, self._replicas)
        self._watch_totals()
        checking = world.scope.spawn(self._check_at_quiet_moments())
        incidents = []
        for fault in self._faults:
            await asyncio.sleep(origin + fault.at - loop.time())
            incidents.append(world.scope.spawn(self._strike(fault)))
        for incident in incidents:
            await incident
        checking.cancel()
        # A kubelet's last write on a plugin that never came back is not the cluster's failure to settle.
        managers = (node.kubelet.devices for name, node in world.nodes.items() if not stage.is_lost(name))
        if any(units and r not in m.serving() for m in managers for r, units in m.devices.items()):
            await asyncio.sleep(GRACE_SECONDS)

    async def _strike(self, fault: PlannedFault) -> None:
        stage, loop, entry = self._stage, asyncio.get_running_loop(), fault.entry
        result = FaultResult(entry.kind.value, NOTHING, round(loop.time(), 3), None, None)
        self.results.append(result)
        incident = Incident(entry, random.Random(fault.seed), result)
        # Only these two have a part in withdrawing a GPU.
        hinders = entry.kind in _HINDERING and (
            strikes(entry, Component.CONTROLLER) or strikes(entry, Component.AGENT)
        )
        stage.shake(+1)
        stage.harm.hindrances += hinders
        stage.in_force += 1
        conditions = await _STRIKES[entry.kind](stage, incident)
        stage.in_force -= 1
        stage.lifted_at = loop.time()
        if problem := await stage.until(conditions):
            stage.never_recovered(incident, problem)
        else:
            result.recovery_seconds = round(
                max(0, loop.time() - (result.ended_seconds or result.at_seconds)), 1
            )
        if hinders:
            stage.harm.hindrances -= 1
            stage.harm.unhindered_since = loop.time()
        stage.shake(-1)

    def _watch_totals(self) -> None:
        world = self._stage.world
        conduct = world.checker.allow_for(self._stage.harm)

        def on_pool(old: Pool | None, new: Pool | None) -> None:
            if old and new:
                totals = old.status.capacity.total, new.status.capacity.total
                for violation in conduct.total_changed(new.metadata.name, *totals):
                    world.checker.note(violation)

        cache = PoolCache(world.client(f"{OBSERVER_USER}-of-totals"))
        cache.on_change(on_pool)
        for informer in cache.informers:
            world.scope.spawn(informer.run())

    async def _check_at_quiet_moments(self) -> None:
        stage, loop = self._stage, asyncio.get_running_loop()
        ledger = stage.world.ledger
        while True:
            await stage.steady.wait()
            stage.steady.clear()
            steady_at = loop.time()
            while not (stage.unsteady or stage.steady.is_set()):
                if (rest := max(steady_at, ledger.last_at) + stage.world.quiet_seconds - loop.time()) > 0.001:
                    await asyncio.sleep(rest)
                    continue
                at, writes, found = loop.time(), ledger.total, self._wrong_now()
                # A Pod may have ended in this very moment, with its kubelet's write on the way.
                await asyncio.sleep(1)
                if ledger.total == writes and not (stage.unsteady or stage.steady.is_set()):
                    for violation in found:
                        stage.world.checker.note(f"at {at:.0f} s, with all quiet: {violation}")
                    stage.harm.nodes.clear()
                    stage.harm.pools.clear()
                    break

    def _wrong_now(self) -> list[str]:
        stage = self._stage
        if len(stage.world.server.storage.tables["gpudevices"].records) <= WHOLE_CHECK_GPUS:
            return stage.world.checker.wrong_now()
        stage.world.checker.excuse_failures()
        conditions = [*stage.nodes_right(stage.harm.nodes), stage.pools_right(stage.administrator.pools)]
        return [problem for condition in conditions if (problem := condition())]
