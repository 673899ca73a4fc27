"""A simulated cluster: the fakes, with the real controller, webhook and agents running against them."""

import asyncio
import random
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import msgspec

from agent.run import run_agent
from fakes import scheduler
from fakes.apiserver.admission import User
from fakes.apiserver.server import ApiServer, MemoryTransport
from fakes.dra import claim_controller
from fakes.kubelet.claims import PREPARE_RETRY_SECONDS
from fakes.kubelet.kubelet import Kubelet
from fakes.nvml.backend import hardware_of
from fakes.nvml.library import FakeNvml
from fakes.nvml.machine import Machine
from gpuplane.admission.manifests import AGENT_USER, NODE_NAME_CLAIM, WEBHOOK_SERVICE
from gpuplane.admission.webhook import Webhook
from gpuplane.api import names
from gpuplane.clock import Clock
from gpuplane.controllers.manager import run_controller
from gpuplane.controllers.settings import ControllerSettings
from gpuplane.kube.client import Client
from gpuplane.kube.transport import Transport
from gpuplane.tasks import TaskScope
from simulator.checker import Checker
from simulator.checker.terms import Snapshot
from simulator.install import install
from simulator.ledger import CONTROLLER_USER, WriteLedger
from simulator.scenario.fault_format import Component

# 2026-01-01T00:00:00Z. Timestamps are part of the digest, so every run starts at the same moment.
EPOCH = 1_767_225_600
# Longer than any debounce or retry of the controllers and agents.
QUIET_SECONDS = 30.0
# Converging takes some seven writes for each object. Far more means that something writes in a circle.
MOST_WRITES_PER_OBJECT = 50

# Puts something between a component and the API server.
Wire = Callable[[Component, MemoryTransport], Transport]


def direct(_: Component, transport: MemoryTransport) -> Transport:
    return transport


class NotSettling(Exception):
    pass


@dataclass(slots=True)
class SimNode:
    kubelet: Kubelet
    # The agent's connection to the API server, and its NVML.
    link: MemoryTransport
    nvml: FakeNvml
    # `link`, behind whatever the world's `wire` has put before it.
    wired: Transport
    agent: asyncio.Task[object] | None = None

    @property
    def machine(self) -> Machine:
        return self.kubelet.machine


class World:
    def __init__(
        self, scope: TaskScope, *, seed: int, settings: ControllerSettings, wire: Wire = direct
    ) -> None:
        loop = asyncio.get_running_loop()
        self.scope = scope
        self.settings = settings
        self._wire = wire
        self.clock = Clock(now=lambda: EPOCH + loop.time(), rng=random.Random(f"jitter/{seed}"))
        self.server = ApiServer(clock=self.clock, rng=random.Random(f"server/{seed}"))
        self._kubelet_rng = random.Random(f"kubelet/{seed}")
        self.ledger = WriteLedger()
        self.server.on_write = self.ledger.record
        self.checker = Checker(self.server.storage, msgspec.to_builtins(settings.device_approval))
        self.admin = self.client("admin")
        self.nodes: dict[str, SimNode] = {}
        self.controllers: dict[str, asyncio.Task[object]] = {}
        self._delays = 0
        self._schedulers: set[str] = set()
        self._webhook_link = wire(Component.WEBHOOK, self.server.connect(User("webhook")))
        self._webhook: asyncio.Task[object] | None = None

    @classmethod
    @asynccontextmanager
    async def running(
        cls, *, seed: int, settings: ControllerSettings, wire: Wire = direct, controller: bool = True
    ) -> AsyncIterator["World"]:
        """An installed cluster with no nodes. If any part of it crashes, the block ends with that error."""
        async with TaskScope() as scope:
            world = cls(scope, seed=seed, settings=settings, wire=wire)
            await install(world.admin)
            await world.start_webhook()
            world._start_scheduling()
            if controller:
                world.start_controller("controller-0")
            yield world

    def client(self, user: str) -> Client:
        return Client(self.server.connect(User(user)), clock=self.clock)

    def _wired_client(self, component: Component, user: str) -> Client:
        return Client(self._wire(component, self.server.connect(User(user))), clock=self.clock)

    def _start_scheduling(self) -> None:
        client = self._wired_client(Component.SCHEDULER, scheduler.USER)
        self.scope.spawn(scheduler.Scheduler(client, has_profile=self._has_scheduler).run())
        client = self._wired_client(Component.SCHEDULER, claim_controller.USER)
        self.scope.spawn(claim_controller.ClaimController(client).run())

    def _has_scheduler(self, name: str) -> bool:
        """The administrator is taken to have installed each that a pool names."""
        if name not in self._schedulers:
            self._schedulers.update(Snapshot(self.server.storage, ()).schedulers)
        return name in self._schedulers

    async def start_webhook(self) -> None:
        """Returns once it is ready, from when its Service sends it reviews."""
        client = Client(self._webhook_link, clock=self.clock)
        webhook = Webhook(client=client, taint_key=self.settings.taint_key)
        self._webhook = self.scope.spawn(webhook.run())
        await webhook.wait_ready()
        self.server.admission.services[names.SYSTEM_NAMESPACE, WEBHOOK_SERVICE] = webhook.review

    def stop_webhook(self) -> None:
        self.server.admission.services.pop((names.SYSTEM_NAMESPACE, WEBHOOK_SERVICE), None)
        if self._webhook:
            self._webhook.cancel()

    def start_controller(self, identity: str) -> None:
        work = run_controller(client=self.client(CONTROLLER_USER), settings=self.settings, identity=identity)
        self.controllers[identity] = self.scope.spawn(work)

    async def add_node(self, machine: Machine, labels: Mapping[str, str]) -> SimNode:
        client = self._wired_client(Component.KUBELET, f"system:node:{machine.name}")
        kubelet = Kubelet(
            machine,
            client=client,
            scope=self.scope,
            labels={names.PRESENT_LABEL: "true", **labels},
            rng=self._kubelet_rng,
        )
        kubelet.dra.on_delay = self._count_delay
        self.checker.watch(kubelet)
        link = self.server.connect(User(AGENT_USER, {NODE_NAME_CLAIM: [machine.name]}))
        node = self.nodes[machine.name] = SimNode(
            kubelet, link, FakeNvml(machine), self._wire(Component.AGENT, link)
        )
        await kubelet.register()
        self.start_agent(node)
        return node

    def start_agent(self, node: SimNode, **settings: Any) -> None:
        work = run_agent(
            client=Client(node.wired, clock=self.clock),
            node=node.machine.name,
            hardware=hardware_of(node.machine, node.nvml),
            fault_store=node.machine.fault_file,
            kubelet=node.kubelet.devices,
            dra=node.kubelet.dra,
            hami_files=node.machine.hami_files,
            **settings,
        )
        node.agent = self.scope.spawn(work)

    def _count_delay(self, change: int) -> None:
        self._delays += change

    @property
    def quiet_seconds(self) -> float:
        """How long a silence must be to last. A kubelet is slow to try a claim again."""
        return QUIET_SECONDS + (PREPARE_RETRY_SECONDS + QUIET_SECONDS if self._delays else 0)

    async def settle(self) -> None:
        """Wait until nothing but the Lease has been written for a while."""
        loop = asyncio.get_running_loop()
        began, writes_before = loop.time(), self.ledger.total
        while (remaining := max(began, self.ledger.last_at) + self.quiet_seconds - loop.time()) > 0.001:
            await asyncio.sleep(min(remaining, 5))
            objects = sum(len(table.records) for table in self.server.storage.tables.values())
            if (writes := self.ledger.total - writes_before) > MOST_WRITES_PER_OBJECT * objects:
                raise NotSettling(
                    f"the cluster does not settle: {writes} writes to {objects} objects, and more follow"
                )
