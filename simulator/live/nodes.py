"""Fake GPU nodes in a real cluster: each a fake kubelet and NVML, with the real agent."""

import random
from collections.abc import Awaitable, Callable

from agent.run import run_agent
from fakes.kubelet.heartbeat import keep_alive
from fakes.kubelet.kubelet import Kubelet
from fakes.nvml.backend import hardware_of
from gpuplane.kube.client import Client
from gpuplane.kube.http import HttpTransport
from gpuplane.tasks import TaskScope
from simulator.live.share import FAKE_TAINT
from simulator.scenario.plan import PlannedNode

# An agent's own connection, given its node's name.
AgentTransport = Callable[[str], Awaitable[HttpTransport]]


class FakeNodes:
    def __init__(
        self,
        client: Client,
        *,
        agent_transport: AgentTransport | None = None,
        guest_pods: str = "",
    ) -> None:
        """With no `agent_transport`, the agents share `client`.

        With `guest_pods`, a label selector, the nodes are in someone's cluster and run only those Pods.
        """
        self._client = client
        self._agent_transport = agent_transport
        self._guest_pods = guest_pods
        self._rng = random.Random()

    async def start(self, node: PlannedNode, scope: TaskScope) -> Kubelet:
        """It runs until the scope ends."""
        kubelet = Kubelet(
            node.machine(),
            client=self._client,
            scope=scope,
            labels=node.labels,
            rng=self._rng,
            taints=[FAKE_TAINT] if self._guest_pods else [],
            only_pods=self._guest_pods,
            hostname_label=not self._guest_pods,
        )
        await kubelet.register()
        scope.spawn(keep_alive(self._client, node.name))
        scope.spawn(self._run_agent(kubelet))
        return kubelet

    async def _run_agent(self, kubelet: Kubelet) -> None:
        machine = kubelet.machine
        own = await self._agent_transport(machine.name) if self._agent_transport else None
        try:
            await run_agent(
                client=Client(own, clock=self._client.clock) if own else self._client,
                node=machine.name,
                hardware=hardware_of(machine),
                kubelet=kubelet.devices,
                dra=kubelet.dra,
                hami_files=machine.hami_files,
            )
        finally:
            if own:
                await own.close()
