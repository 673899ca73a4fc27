"""Faults of the leader, the API server and the webhook."""

import asyncio
from collections.abc import Iterator

from simulator.faults.network import strikes
from simulator.faults.replicas import RESTART_SECONDS, Replica
from simulator.faults.stage import Condition, Incident, Stage
from simulator.scenario.fault_format import FaultKind

# Of a fault that means nothing without a length.
DEFAULT_SECONDS = 60.0


async def leader_crash(stage: Stage, incident: Incident) -> Iterator[Condition]:
    """Its recovery counts from the crash, as it does not wait for the replica to come back."""
    if not (leader := await _leader(stage, incident)):
        return iter(())
    stage.world.scope.spawn(leader.crash(incident.entry.lasts or RESTART_SECONDS))
    await asyncio.sleep(0)
    return _caught_up(stage)


async def leader_partition(stage: Stage, incident: Incident) -> Iterator[Condition]:
    if not (leader := await _leader(stage, incident)):
        return iter(())
    loop, seconds = asyncio.get_running_loop(), incident.entry.lasts or DEFAULT_SECONDS
    began, late_before = loop.time(), leader.late_writes
    cut = stage.world.scope.spawn(leader.partition(seconds, late_writes=incident.entry.late_writes))
    await asyncio.sleep(0)
    if not await stage.until([lambda: _no_leader(stage)], at_most=seconds) and not cut.done():
        incident.add_detail(f"a standby led after {loop.time() - began:.1f} s")
    await cut
    await asyncio.sleep(0)
    if incident.entry.late_writes:
        incident.add_detail(f"late writes: {leader.late_writes - late_before}")
    incident.end()
    return _caught_up(stage)


async def api_fault(stage: Stage, incident: Incident) -> Iterator[Condition]:
    entry, network = incident.entry, stage.network
    incident.result.target = ", ".join(entry.components) or "every component"
    dropping = entry.kind is FaultKind.WATCH_DROP
    for link in network.links if dropping else ():
        if strikes(entry, link.component):
            link.drop_watches()
    if entry.lasts or not dropping:
        network.weather.append(entry)
        await asyncio.sleep(entry.lasts or DEFAULT_SECONDS)
        network.weather.remove(entry)
        incident.end()
    if entry.compact:
        stage.world.server.compact()
    await asyncio.sleep(0)
    return _caught_up(stage)


async def webhook_outage(stage: Stage, incident: Incident) -> list[Condition]:
    world, actors = stage.world, stage.actors
    incident.result.target = "every replica"
    stage.webhook_outages += 1
    if stage.webhook_start:
        stage.webhook_start.cancel()
    world.stop_webhook()
    await asyncio.sleep(incident.entry.lasts or DEFAULT_SECONDS)
    stage.webhook_outages -= 1
    if not stage.webhook_outages:
        stage.webhook_start = world.scope.spawn(world.start_webhook())
    incident.end()

    def unsubmitted() -> str:
        left = len(actors.first_tries) - actors.pods_created - actors.denied_pods.total()
        return f"{left} Pods have yet to pass admission" if left else ""

    return [lambda: "" if world.server.admission.services else "no webhook is ready", unsubmitted]


async def _leader(stage: Stage, incident: Incident) -> Replica | None:
    """Between two leaders, the fault waits for the next."""
    await stage.until([lambda: _no_leader(stage)], at_most=2 * stage.world.settings.lease_seconds)
    incident.result.at_seconds = round(asyncio.get_running_loop().time(), 3)
    leader = stage.replicas.leader() if stage.replicas else None
    if leader:
        incident.result.target = leader.identity
    else:
        incident.add_detail("there was no leader to strike")
    return leader


def _no_leader(stage: Stage) -> str:
    return "" if stage.replicas and stage.replicas.leader() else "no replica leads"


def _caught_up(stage: Stage) -> Iterator[Condition]:
    """Lazily, so that each step takes in what has gone wrong while the last was awaited."""
    pending = stage.progress.pending_pods()
    yield lambda: _no_leader(stage)
    yield stage.network.still_behind
    # The state of any other node has had no cause to change.
    yield from stage.nodes_right(list(stage.harm.nodes), wait_if_away=False)
    yield lambda: stage.progress.of_pods(pending, away=stage.away())
    yield stage.pools_right(stage.administrator.pools)
