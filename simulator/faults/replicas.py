"""Two controller replicas, which start again when they end, as a Deployment's do."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from itertools import count

from fakes.apiserver.admission import User
from gpuplane.api.meta import object_key
from gpuplane.controllers.manager import run_controller
from gpuplane.kube.client import Client
from gpuplane.kube.errors import ApiError, Unreachable
from gpuplane.kube.leader import LeadershipLost
from gpuplane.kube.transport import RawEvent, Request
from simulator.checker.leaders import LeaderCheck
from simulator.faults.network import READS, Link, Network
from simulator.ledger import CONTROLLER_USER
from simulator.scenario.fault_format import Component
from simulator.world import World

REPLICAS = 2
# A kubelet's first back-off.
RESTART_SECONDS = 10.0


class Replica(Link):
    """A controller's Pod, and the connection of whichever process runs in it."""

    def __init__(self, world: World, network: Network, check: LeaderCheck, numbers: "count[int]") -> None:
        super().__init__(network, Component.CONTROLLER, world.server.connect(User(CONTROLLER_USER)))
        # "" while no process runs.
        self.identity = ""
        # Whether that process has led, and begun to fill its cache.
        self.leads = False
        self.late_writes = 0
        # When its last crash ends, or ended.
        self.back_at = 0.0
        self._world = world
        self._check = check
        self._numbers = numbers
        self._process: asyncio.Task[object] | None = None
        self._partitions: list[bool] = []
        self._healed = asyncio.Event()
        self._start()

    async def crash(self, seconds: float) -> None:
        """It has no time to release the Lease."""
        self.identity, self.leads = "", False
        self.back_at = asyncio.get_running_loop().time() + seconds
        if self._process:
            self._process.cancel()
        await asyncio.sleep(seconds)
        self._start()

    async def partition(self, seconds: float, *, late_writes: bool) -> None:
        """With `late_writes` it still hears its watches, and what it writes arrives when the cut heals."""
        self._partitions.append(late_writes)
        self._healed.clear()
        if not late_writes:
            self.drop_watches()
        await asyncio.sleep(seconds)
        self._partitions.remove(late_writes)
        if not self._partitions:
            self._healed.set()

    @property
    def cut_off(self) -> bool:
        return bool(self._partitions)

    async def send(self, request: Request) -> bytes:
        if not self.identity:
            raise Unreachable("the process has ended")
        self.leads |= request.verb == "list"
        writes = request.verb not in READS
        for violation in self._check.sending(self.identity, request.kind.plural) if writes else ():
            self._world.checker.note(violation)
        if self._partitions:
            if writes and all(self._partitions):
                key = object_key(request.name, request.namespace)
                sent = self._check.version(request.kind.plural, key)
                self._world.scope.spawn(self._deliver_late(request, self.identity, key, sent))
            await self._healed.wait()
            raise Unreachable("no answer came")
        return await super().send(request)

    def watch(self, request: Request) -> AsyncGenerator[list[RawEvent], None]:
        if self._partitions:
            self._fall_behind(request)
            raise Unreachable("no route to the API server")
        return super().watch(request)

    async def _deliver_late(self, request: Request, identity: str, key: str, sent: int | None) -> None:
        await self._healed.wait()
        self.late_writes += 1
        plural = request.kind.plural
        met = self._check.version(plural, key)
        with suppress(ApiError):
            await self._inner.send(request)
            for violation in self._check.landed_late(identity, plural, key, sent=sent, met=met):
                self._world.checker.note(violation)

    def _start(self) -> None:
        self.identity = f"controller-{next(self._numbers)}"
        self._process = self._world.scope.spawn(self._run())

    async def _run(self) -> None:
        world = self._world
        with suppress(LeadershipLost):
            client = Client(self, clock=world.clock)
            await run_controller(client=client, settings=world.settings, identity=self.identity)
        if self.identity:
            self.identity, self.leads = "", False
            await asyncio.sleep(RESTART_SECONDS)
            self._start()


class Replicas:
    def __init__(self, world: World, network: Network) -> None:
        self._check = LeaderCheck(world.server.storage)
        numbers = count()
        self._all = [Replica(world, network, self._check, numbers) for _ in range(REPLICAS)]

    def first_back_at(self) -> float:
        """It lies ahead only while crashes keep every replica away."""
        return min(replica.back_at for replica in self._all)

    def leader(self) -> Replica | None:
        """The one that holds the Lease, lives, works, and can reach the API server."""
        holder = self._check.holder()
        return next((r for r in self._all if r.identity == holder and r.leads and not r.cut_off), None)
