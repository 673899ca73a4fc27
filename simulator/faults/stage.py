"""What every fault acts on, and how it waits for the cluster to be right again."""

import asyncio
import math
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from gpuplane.api.core import POD
from gpuplane.api.pod_requests import pool_requests
from simulator.actors import Actors
from simulator.checker.harm import Harm
from simulator.checker.progress import Progress
from simulator.faults.administrator import Administrator
from simulator.faults.hosts import Host
from simulator.faults.network import Network
from simulator.faults.replicas import Replicas
from simulator.faults.schedule import pools_matching
from simulator.report import FaultResult
from simulator.scenario.fault_format import FaultEntry
from simulator.scenario.plan import Plan
from simulator.world import World

# A look follows the last after this long, or after this share of the wait so far.
LOOK_SECONDS = 0.1
LOOK_SHARE = 0.05
WITHDRAWAL_SECONDS = 30.0
RECOVERY_SECONDS = 600.0

# Says what is still wrong, or "".
Condition = Callable[[], str]


@dataclass(slots=True)
class Incident:
    """One fault as it happens."""

    entry: FaultEntry
    rng: random.Random
    result: FaultResult

    def add_detail(self, text: str) -> None:
        self.result.detail = "; ".join(filter(None, (self.result.detail, text)))

    def end(self) -> None:
        self.result.ended_seconds = round(asyncio.get_running_loop().time(), 3)


class Stage:
    def __init__(
        self, world: World, plan: Plan, actors: Actors, network: Network, replicas: Replicas | None
    ) -> None:
        self.world = world
        self.plan = plan
        self.actors = actors
        self.network = network
        self.replicas = replicas
        # Moving every GPU takes a few writes each, at the controllers' rate limit.
        backlog = 4 * sum(node.gpus for node in plan.nodes) / world.settings.qps
        self.harm = Harm(WITHDRAWAL_SECONDS + backlog)
        self.progress = Progress(world.checker, self.harm)
        self.administrator = Administrator(world, plan, self.harm)
        # Faults whose cause is in force, and those that keep the cluster from being right just now.
        self.in_force = self.unsteady = 0
        self.steady = asyncio.Event()
        self.lifted_at = 0.0
        self.webhook_outages = 0
        self.webhook_start: asyncio.Task[object] | None = None
        # By UUID: GPUs that are being rechecked.
        self.rechecks: dict[str, asyncio.Event] = {}
        self._patience = RECOVERY_SECONDS + backlog + 3 * world.settings.lease_seconds
        self._hosts: dict[str, Host] = {}

    def host(self, name: str) -> Host:
        node = self.world.nodes[name]
        if name not in self._hosts or self._hosts[name].node is not node:
            self._hosts[name] = Host(self.world, node, self.harm)
        return self._hosts[name]

    def is_lost(self, name: str) -> bool:
        return name in self._hosts and self.host(name).lost

    def away(self) -> set[str]:
        return {name for name in self._hosts if self.host(name).away}

    def slots_of(self, pattern: str) -> Iterator[tuple[str, str]]:
        for pool in pools_matching(self.plan, pattern):
            yield from self.administrator.members(pool)

    def shake(self, change: int) -> None:
        self.unsteady += change
        if not self.unsteady:
            self.steady.set()

    def nodes_right(self, names: Iterable[str], *, wait_if_away: bool = True) -> list[Condition]:
        def problem(name: str) -> str:
            if self.is_lost(name):
                return ""
            if self.host(name).away:
                return f"{name} is away" if wait_if_away else ""
            return self.progress.of_node(name)

        return [lambda name=name: problem(name) for name in names]  # type: ignore[misc]

    def pools_right(self, names: Iterable[str]) -> Condition:
        left = dict.fromkeys(names)

        def problem() -> str:
            silent = {resource for name in self.away() for resource in self._resources_of(name)}
            return self.progress.of_pools(left, unknown_use=silent) if left else ""

        return problem

    def _resources_of(self, name: str) -> Iterator[str]:
        """Those that a Pod may be bound to the node for."""
        kubelet, storage = self.world.nodes[name].kubelet, self.world.server.storage
        yield from kubelet.devices.devices
        if kubelet.dra.had_plugin:
            for record in storage.tables["pods"].where(f"spec.nodeName={name}"):
                yield from (claim.resource_name for claim in pool_requests(POD.decode(record.raw).spec))

    async def until(self, conditions: Iterable[Condition], *, at_most: float = math.inf) -> str:
        """Wait until each in turn has been seen to hold. Returns what is wrong if the time runs out."""
        loop = asyncio.get_running_loop()
        began = loop.time()
        for condition in conditions:
            while problem := condition():
                waited = loop.time() - began
                free_since = max(began, self.lifted_at, self.replicas.first_back_at() if self.replicas else 0)
                overdue = not self.in_force and loop.time() - free_since > self._patience
                if overdue or waited > at_most - 0.001:
                    return problem
                await asyncio.sleep(min(max(LOOK_SECONDS, waited * LOOK_SHARE), at_most - waited))
        return ""

    async def endure(self, incident: Incident, conditions: Iterable[Condition], done: str) -> None:
        """Let a fault last that the cluster is meant to live with, and note how soon it does."""
        loop = asyncio.get_running_loop()
        began, seconds = loop.time(), incident.entry.lasts or 0
        self.in_force -= 1
        self.lifted_at = began
        problem = await self.until(conditions, at_most=seconds)
        if not problem:
            incident.add_detail(f"{done} after {loop.time() - began:.1f} s")
        elif loop.time() - began < seconds - 0.001:
            self.never_recovered(incident, problem)
        self.shake(-1)
        await asyncio.sleep(began + seconds - loop.time())
        self.shake(+1)
        self.in_force += 1

    def never_recovered(self, incident: Incident, problem: str) -> None:
        result = incident.result
        self.world.checker.note(
            f"no recovery from {result.kind} of {result.target} at {result.at_seconds:g} s: {problem}"
        )


def listed(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if names[3:] else "")
