"""Faults of whole nodes, and of the programs on them."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress

from fakes.apiserver.admission import User
from gpuplane.api.core import NODE, POD, Pod
from gpuplane.kube.client import Client, Scope
from gpuplane.kube.errors import NotFound
from gpuplane.kube.informer import Informer
from gpuplane.tasks import run_together
from simulator.faults.hosts import Host
from simulator.faults.replicas import RESTART_SECONDS
from simulator.faults.stage import Condition, Incident, Stage, listed
from simulator.scenario.plan import PlannedNode

REBOOT_SECONDS = 120.0


async def agent_crash(stage: Stage, incident: Incident) -> list[Condition]:
    async def strike(host: Host) -> None:
        async with host.without_agent():
            await asyncio.sleep(incident.entry.lasts or RESTART_SECONDS)

    return await _strike_each(stage, incident, strike)


async def kubelet_restart(stage: Stage, incident: Incident) -> list[Condition]:
    async def strike(host: Host) -> None:
        async with host.without_kubelet():
            await asyncio.sleep(incident.entry.lasts or 0)

    return await _strike_each(stage, incident, strike)


async def node_reboot(stage: Stage, incident: Incident) -> list[Condition]:
    return await _strike_each(
        stage, incident, lambda host: host.reboot(incident.entry.lasts or REBOOT_SECONDS)
    )


async def node_loss(stage: Stage, incident: Incident) -> list[Condition]:
    world, hosts = stage.world, _choose(stage, incident)
    names = [host.name for host in hosts]

    async def lose(host: Host) -> None:
        await host.lose()
        stage.administrator.remember_node(host.name)
        await world.admin.delete(NODE, host.name)

    async def replace(planned: PlannedNode) -> None:
        stage.harm.nodes[planned.name] = None
        await world.add_node(planned.machine(), planned.labels)

    if not hosts:
        return []
    # Pools that take GPUs by themselves may take the replacement's.
    stage.harm.pools.update(stage.administrator.pools)
    await run_together(*map(lose, hosts))
    collectors = [world.scope.spawn(_fail_orphans(stage, name)) for name in names]
    if incident.entry.lasts is None:
        return [stage.pools_right(stage.administrator.pools)]
    await stage.endure(incident, [stage.pools_right(stage.administrator.pools)], "pools shrunk")
    for collector in collectors:
        collector.cancel()
    stage.harm.pools.update(stage.administrator.pools)
    lost = set(names)
    await run_together(*(replace(node) for node in stage.plan.nodes if node.name in lost))
    incident.end()
    annotating = world.scope.spawn(
        run_together(*(stage.administrator.catch_up(name, wait=True) for name in names))
    )
    return [
        lambda: "" if annotating.done() else "a GPU of the replacement has yet to be annotated",
        *stage.nodes_right(names),
        stage.pools_right(stage.administrator.pools),
    ]


def _choose(stage: Stage, incident: Incident) -> list[Host]:
    entry = incident.entry
    named = [entry.node] if entry.node else stage.world.nodes
    among = dict.fromkeys(node for node, _ in stage.slots_of(entry.pool)) if entry.pool else named
    there = [name for name in among if not stage.is_lost(name) and _is_registered(stage, name)]
    names = sorted(incident.rng.sample(there, min(entry.nodes, len(there))))
    if names:
        incident.result.target = listed(names)
    if len(names) < entry.nodes:
        incident.add_detail(f"{len(names):,} of {entry.nodes:,} such nodes were there to strike")
    stage.harm.nodes |= dict.fromkeys(names)
    return [stage.host(name) for name in names]


def _is_registered(stage: Stage, name: str) -> bool:
    """A replacement is not, until its kubelet has got through to the API server."""
    return stage.world.nodes[name].agent is not None or stage.host(name).away


async def _strike_each(
    stage: Stage, incident: Incident, strike: Callable[[Host], Coroutine[None, None, None]]
) -> list[Condition]:
    hosts = _choose(stage, incident)
    await run_together(*map(strike, hosts))
    if hosts:
        incident.end()
    return stage.nodes_right(host.name for host in hosts)


async def _fail_orphans(stage: Stage, node: str) -> None:
    """As Kubernetes' Pod garbage collector does, which then also deletes them. The report counts them."""
    world = stage.world
    client = Client(world.server.connect(User("pod-garbage-collector")), clock=world.clock)

    async def fail(pod: Pod) -> None:
        patch = {"status": {"phase": "Failed", "reason": "NodeLost", "message": "its node no longer exists"}}
        with suppress(NotFound):
            await client.patch(
                POD, pod.metadata.name, patch, namespace=pod.metadata.namespace, subresource="status"
            )

    def on_pod(old: Pod | None, new: Pod | None) -> None:
        if new and not old and not new.status.finished:
            stage.harm.killed.add(new.metadata.key)
            world.scope.spawn(fail(new))

    pods = Informer(client, POD, Scope(fields=f"spec.nodeName={node}"))
    pods.on_change(on_pod)
    await pods.run()
