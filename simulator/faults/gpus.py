"""Faults of one GPU."""

import asyncio

from agent.health.xids import APPLICATION_XIDS
from fakes.nvml.machine import FakeGpu, GpuInstance, slot_address
from simulator.checker.harm import Damage
from simulator.faults.hosts import Host
from simulator.faults.nodes import REBOOT_SECONDS
from simulator.faults.stage import Condition, Incident, Stage
from simulator.scenario.fault_format import FaultEntry, Repair


async def xid(stage: Stage, incident: Incident) -> list[Condition]:
    entry = incident.entry
    if not (struck := await _choose(stage, incident)):
        return []
    host, gpu = struck
    machine, instance = host.node.machine, incident.rng.choice(gpu.instances) if entry.instance else None
    incident.add_detail(
        f"XID {entry.code}" + (f" in {instance.profile.name} at slice {instance.start}" if instance else "")
    )
    harmless = entry.code in APPLICATION_XIDS
    _kill(host, gpu, instance, f"XID {entry.code}", at_most=1 if harmless else None)
    # The driver keeps no XID for a program that starts to listen later.
    if host.node.agent is None or not any(listener[0] is gpu for listener in machine.listeners):
        incident.add_detail("no agent was listening")
        return []
    machine.raise_xid(gpu, entry.code, instance)
    if harmless:
        return stage.nodes_right([host.name])
    return await _fail(stage, incident, host, gpu, instance, entry.repair)


async def gpu_lost(stage: Stage, incident: Incident) -> list[Condition]:
    if not (struck := await _choose(stage, incident)):
        return []
    host, gpu = struck
    _kill(host, gpu, None, "the GPU fell off the bus")
    host.node.machine.lose(gpu)
    return await _fail(stage, incident, host, gpu, None, Repair.REBOOT)


async def _choose(stage: Stage, incident: Incident) -> tuple[Host, FakeGpu] | None:
    while True:
        names = [incident.entry.node] if incident.entry.node else list(stage.world.nodes)
        # Most faults fit any node, which spares a look at all the others.
        lucky = (
            [] if incident.entry.pool else _candidates(stage, incident.entry, [incident.rng.choice(names)])
        )
        candidates = lucky or _candidates(stage, incident.entry, names)
        if not candidates:
            incident.add_detail("no such GPU was there to strike")
            return None
        name, gpu = incident.rng.choice(candidates)
        # A recheck that is under way vouches for whatever fails before the agent has read it.
        if recheck := stage.rechecks.get(gpu.uuid):
            stage.in_force -= 1
            await recheck.wait()
            stage.in_force += 1
            continue
        incident.result.target = f"{name} {gpu.address}"
        incident.result.at_seconds = round(asyncio.get_running_loop().time(), 3)
        stage.harm.nodes[name] = None
        return stage.host(name), gpu


def _candidates(stage: Stage, entry: FaultEntry, names: list[str]) -> list[tuple[str, FakeGpu]]:
    members = set(stage.slots_of(entry.pool)) if entry.pool else None
    return [
        (name, gpu)
        for name in names
        if not stage.is_lost(name)
        for gpu in stage.world.nodes[name].machine.gpus
        if not gpu.lost
        and (gpu.instances or not entry.instance)
        and (entry.gpu is None or gpu.address == slot_address(entry.gpu))
        and (members is None or (name, gpu.address) in members)
    ]


def _kill(
    host: Host, gpu: FakeGpu, instance: GpuInstance | None, why: str, at_most: int | None = None
) -> None:
    processes = [p for c in instance.computes for p in c.processes] if instance else gpu.all_processes()
    host.kill_pods([process.owner for process in processes][:at_most], why)


async def _fail(
    stage: Stage, incident: Incident, host: Host, gpu: FakeGpu, instance: GpuInstance | None, repair: Repair
) -> list[Condition]:
    place = (instance.profile.name, instance.start) if instance else None
    damage = stage.harm.damage.setdefault(gpu.uuid, [])
    damage.append(Damage(asyncio.get_running_loop().time(), place))
    if incident.entry.lasts is None:
        return stage.nodes_right([host.name])
    await stage.endure(incident, stage.nodes_right([host.name]), "shown as faulted")
    stage.harm.nodes[host.name] = None
    if stage.harm.damage.get(gpu.uuid) is not damage:
        incident.add_detail("another fault's repair came first")
    elif repair is Repair.REBOOT or gpu.lost:
        await host.reboot(REBOOT_SECONDS)
        incident.add_detail("repaired by a reboot")
    else:
        await _recheck(stage, incident, host, gpu)
    incident.end()
    return stage.nodes_right([host.name])


async def _recheck(stage: Stage, incident: Incident, host: Host, gpu: FakeGpu) -> None:
    async def see_through() -> None:
        await stage.until(stage.nodes_right([host.name]))
        stage.rechecks.pop(gpu.uuid).set()

    stage.rechecks[gpu.uuid] = asyncio.Event()
    del stage.harm.damage[gpu.uuid]
    gpu.raised = ()
    await stage.administrator.recheck((host.name, gpu.address), f"{incident.rng.getrandbits(32):08x}")
    stage.world.scope.spawn(see_through())
    incident.add_detail("repaired by a recheck")
