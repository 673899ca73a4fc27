"""A node's agent, kubelet and power, each of which is away for as long as any fault keeps it away."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import asynccontextmanager, suppress

from fakes.nvml.library import FakeNvml
from gpuplane.api.core import NODE, Taint
from gpuplane.kube.errors import Conflict, NotFound
from simulator.checker.harm import Harm
from simulator.checker.terms import Snapshot, devices_of
from simulator.world import SimNode, World

# Kubernetes' node-monitor-grace-period.
UNREACHABLE_SECONDS = 50.0
UNREACHABLE = Taint("node.kubernetes.io/unreachable", "NoSchedule")


class Host:
    def __init__(self, world: World, node: SimNode, harm: Harm) -> None:
        self.node = node
        self.name = node.machine.name
        # For good. A replacement is another `Host`.
        self.lost = False
        self._world = world
        self._harm = harm
        self._agent_holds = self._kubelet_holds = self._power_holds = 0
        self._tainting: asyncio.Task[object] | None = None
        self._tainted = False

    @property
    def away(self) -> bool:
        return bool(self.lost or self._agent_holds or self._kubelet_holds or self._tainted)

    @asynccontextmanager
    async def without_agent(self) -> AsyncIterator[None]:
        self._agent_holds += 1
        await self._kill_agent()
        yield
        self._agent_holds -= 1
        if not (self._agent_holds or self.lost):
            self.node.nvml = FakeNvml(self.node.machine)
            self._world.start_agent(self.node)

    @asynccontextmanager
    async def without_kubelet(self) -> AsyncIterator[None]:
        self._kubelet_holds += 1
        self.node.kubelet.stop()
        if self._kubelet_holds == 1:
            self._follow_up(self._taint_in_time())
        yield
        self._kubelet_holds -= 1
        if not (self._kubelet_holds or self.lost):
            self.node.kubelet.start()
            self._follow_up(self._untaint_once_heard())

    async def reboot(self, seconds: float) -> None:
        async with self.without_kubelet(), self.without_agent():
            self._power_holds += 1
            self.kill_pods(self.pods(), "the node went down")
            await asyncio.sleep(seconds)
            self._power_holds -= 1
            if not (self._power_holds or self.lost):
                self.node.machine.reboot()
                self._mend()
                storage = self._world.server.storage
                # A GPU that was lost before its first report appears now, and a pool may take it by itself.
                if len(devices_of(storage, self.name)) < len(self.node.machine.gpus):
                    self._harm.pools.update(Snapshot(storage, ()).by_name)

    async def lose(self) -> None:
        self.lost = True
        self.node.kubelet.stop()
        self.kill_pods(self.pods(), "the node was lost")
        self._mend()
        await self._kill_agent()

    def pods(self) -> list[str]:
        return [f"{b.namespace}/{b.pod}" for b in self.node.kubelet.devices.bookings.values()]

    def kill_pods(self, keys: Iterable[str], message: str) -> None:
        kubelet, doomed = self.node.kubelet, set(keys)
        self._harm.killed |= doomed
        for uid, booking in list(kubelet.devices.bookings.items()):
            if f"{booking.namespace}/{booking.pod}" in doomed:
                kubelet.kill(uid, message)

    def _mend(self) -> None:
        for gpu in self.node.machine.gpus:
            self._harm.damage.pop(gpu.uuid, None)

    async def _kill_agent(self) -> None:
        """All that its clean-up does is close its sockets and NVML, as the kernel would."""
        if agent := self.node.agent:
            self.node.agent = None
            gone = asyncio.Event()
            agent.add_done_callback(lambda _: gone.set())
            agent.cancel()
            await gone.wait()

    def _follow_up(self, tainting: Coroutine[None, None, None]) -> None:
        if self._tainting:
            self._tainting.cancel()
        self._tainting = self._world.scope.spawn(tainting)

    async def _untaint_once_heard(self) -> None:
        """The status that makes a node Ready has its allocatable too, so no Pod is bound by the old one."""
        if self._tainted:
            await self.node.kubelet.reported.wait()
            await self._set_taint()

    async def _taint_in_time(self) -> None:
        await asyncio.sleep(UNREACHABLE_SECONDS)
        self._tainted = True
        await self._set_taint()

    async def _set_taint(self) -> None:
        """As the node lifecycle controller does."""
        admin = self._world.admin
        while not self.lost:
            with suppress(Conflict, NotFound):
                node, wanted = await admin.get(NODE, self.name), self._kubelet_holds > 0
                taints = [taint for taint in node.spec.taints if taint != UNREACHABLE]
                taints += [UNREACHABLE] * wanted
                await admin.patch_unchanged(NODE, node.metadata, {"spec": {"taints": taints or None}})
                self._tainted = wanted
                return
