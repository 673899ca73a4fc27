"""DRA on a real API server, scheduler, kubelet and containerd. Each part has its rights from the chart."""

import asyncio
import json
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

from agent.cdi.choice import choose_injector
from agent.engines.dra import engine
from agent.engines.injection import Injection
from agent.hardware.backends import Site, open_backend
from agent.hardware.nvml import NvmlHardware
from agent.kubelet.dra_link import GrpcDraLink
from agent.run import run_agent
from fakes.nvml.library import FakeNvml
from gpuplane.api import dra, names
from gpuplane.api.core import NAMESPACE as NAMESPACE_KIND
from gpuplane.api.core import POD
from gpuplane.api.device import GPU_DEVICE
from gpuplane.api.pool import CLUSTER_GPU_POOL
from gpuplane.clock import Clock
from gpuplane.kube.client import Client
from simulator.live.binaries import Unavailable
from simulator.live.installation import Installation
from testbed.node.node import real_node
from testbed.scheduler_guard import keep_reserved_claims
from testbed.waiting import eventually
from tests.kubelet.sides import NAMESPACE, RAW_NODE, becomes
from tests.kubelet.test_cdi import CONTROL, CdiNode, nulls
from tests.support import manifests
from tests.support.claims import SLICE
from tests.support.cluster import condition, message
from tests.support.opener import Opener

pytestmark = pytest.mark.kubelet


@pytest.fixture(scope="module")
def module_node():
    """Its API server calls the webhook by the Service's external name, as it runs in no Pod here."""
    with ExitStack() as stack:
        try:
            node = stack.enter_context(real_node(["--kubelet-preferred-address-types=InternalIP"]))
        except Unavailable as error:
            pytest.skip(str(error))
        with node.sandbox.network():
            keep_reserved_claims(node.plane)
        yield node


def resource(pool):
    return names.CLUSTER_PREFIX + pool


class DraNode(CdiNode):
    async def start(self, real):
        await super().start(real)
        self.installation = await asyncio.to_thread(Installation, real.plane)
        self.installation.start_controller()
        self.installation.start_webhook()
        bound = "--bound-object-kind=Node", f"--bound-object-name={self.name}"
        token = await self.kubectl("create", "token", "gpuplane-agent", "-n", names.SYSTEM_NAMESPACE, *bound)
        self._kubeconfig = real.plane.write_kubeconfig(real.plane.folder / "agent.json", {"token": token})
        await self.client.patch(NAMESPACE_KIND, NAMESPACE, manifests.namespace(NAMESPACE))
        self.start_process()
        self.stack.callback(lambda: print(real.sandbox.log("gpuplane").read_text()[-4000:]))
        await asyncio.to_thread(self.installation.wait_admitting)

    def start_process(self):
        """With the default injection, which is by a variable."""
        self._agent = self.real.sandbox.start(
            Path(sys.executable).with_name("gpuplane"),
            *("agent", "--node-name", self.name, "--kubeconfig", self._kubeconfig),
            *("--hardware", "fake:H100-80GB:4"),
        )

    async def start_task(self):
        """The same agent in this process, where the test can reach its GPUs."""
        transport = await self.installation.agent_transport(self.client, self.name)
        self.stack.push_async_callback(transport.close)
        site = Site(self.name, Path("/"), ())
        injector = choose_injector(
            Injection.ENV,
            backend=open_backend("fake:H100-80GB:4", site),
            site=site,
            cdi_dir=self.folder,
            kubelet=self.directory,
        )
        self.scope.spawn(
            run_agent(
                client=Client(transport, clock=Clock()),
                node=self.name,
                hardware=NvmlHardware(FakeNvml(self.machine), self.machine),
                kubelet=self.link,
                dra=GrpcDraLink(self.directory, self.scope),
                injector=injector,
            )
        )

    async def add_pool(self, name, backend="DRA", **spec):
        await self.client.create(CLUSTER_GPU_POOL, manifests.pool(name, backend=backend, **spec))

    def device_name(self, slot):
        return names.device_name(self.name, self.machine.gpus[slot].address)

    async def annotate(self, slot, key, value):
        await eventually(partial(self.client.find, GPU_DEVICE, self.device_name(slot)))
        await self.client.patch(
            GPU_DEVICE, self.device_name(slot), {"metadata": {"annotations": {key: value}}}
        )

    async def assign(self, slot, pool):
        await self.annotate(slot, names.CLUSTER_ASSIGNMENT, pool)

    async def device(self, slot):
        return await self.client.get(GPU_DEVICE, self.device_name(slot))

    async def assigned(self, slot):
        return condition(await self.device(slot), "Assigned")

    async def slices(self):
        return {one["metadata"]["name"]: one for one in await self.client.list(SLICE)}

    async def publishes(self, **units):
        async def counted():
            found = {}
            for one in (await self.slices()).values():
                pool = one["spec"]["pool"]["name"].split("/")[1]
                found[pool] = found.get(pool, 0) + len(one["spec"].get("devices") or ())
            return found

        await becomes(counted, units)

    async def submit(self, pool, units=1, **how):
        """Nothing but its limits says what it wants, and the scheduler places it."""
        return await self.create_pod(resource(pool), units, nodeName="", **how)

    async def started(self, pod):
        status = await self.outcome(pod)
        assert status["phase"] == "Running", status
        return await self.sees(pod)

    def recorded(self):
        return sorted(
            pod for c in json.loads(self.directory.claims.read_text())["claims"] for pod in c["pods"]
        )


@pytest.fixture
def side(real):
    return Opener(lambda: DraNode.running(real))


async def test_pods_with_only_limits_get_their_gpus_through_restarts_a_move_and_a_fault(side, monkeypatch):
    """One test, because each step needs the node as the step before left it."""
    monkeypatch.setattr(engine, "GRACE_SECONDS", 0.5)
    gpus = side.gpus

    await side.add_pool("cards", "DevicePlugin")
    await side.assign(0, "cards")
    await side.shows(resource("cards"), capacity=1, allocatable=1)
    assert not side.directory.claims.exists() and not list(side.directory.registry.iterdir())
    await side.client.delete(CLUSTER_GPU_POOL, "cards")
    await side.shows(resource("cards"), capacity=0, allocatable=0)
    await side.add_pool("cards")
    await side.add_pool("halves", profile="3g.40gb")
    await side.add_pool("shares", slices=64)
    for slot, pool in {1: "halves", 2: "shares", 3: "shares"}.items():
        await side.assign(slot, pool)
    await side.publishes(halves=2, shares=128)
    await becomes(partial(side.assigned, 0), ("False", "StaleDevicePlugin"))

    # In five minutes the kubelet would forget the plugin, and leave a 0 on the Node. This does so at once.
    await asyncio.to_thread(side.real.stop_kubelet)
    side.directory.checkpoint.unlink()
    side.real.start_kubelet()
    await side.publishes(cards=1, halves=2, shares=128)
    await becomes(partial(side.assigned, 0), ("True", "Offered"))

    card, shares = await side.submit("cards"), await side.submit("shares", 3)
    half = await side.submit("halves", inits=[1])
    assert await side.started(card) == (nulls(CONTROL, "/dev/nvidia0"), [gpus[0]], "void")
    both = nulls(CONTROL, "/dev/nvidia2", "/dev/nvidia3")
    assert await side.started(shares) == (both, sorted(gpus[2:]), "void")
    nodes, [instance], _ = await side.started(half)
    assert instance.startswith("MIG-") and len(nodes) == 4 and "/dev/nvidia1" in nodes
    assert await side.kubectl("logs", half, "--container=init-0") == "void\n"
    node = await side.client.get(RAW_NODE, side.name)
    for one in (await side.slices()).values():
        assert [owner["uid"] for owner in one["metadata"]["ownerReferences"]] == [node["metadata"]["uid"]]
    pods = sorted(f"{NAMESPACE}/{pod}" for pod in (card, half, shares))
    assert side.recorded() == pods

    # A kubelet that starts deletes the slices.
    containers, before = await side.containers(card), await side.slices()
    await side.restart_kubelet()

    async def renewed():
        now = await side.slices()
        return now.keys() == before.keys() and all(now[n]["metadata"] != before[n]["metadata"] for n in now)

    await eventually(renewed)
    assert await GrpcDraLink(side.directory, side.scope).lists_claims()

    # An agent that is killed, and loses its record too.
    before = await side.slices()
    side.stop_agent()
    side.directory.claims.unlink()
    await side.start_task()
    await eventually(side.directory.claims.exists)
    assert side.recorded() == pods

    await side.assign(0, "shares")

    async def waits_for_the_pod():
        device = await side.device(0)
        return condition(device, "Assigned") == ("False", "Draining") and card in message(device, "Assigned")

    await eventually(waits_for_the_pod)
    await side.publishes(halves=2, shares=128)
    assert all(before[name] == one for name, one in (await side.slices()).items())
    assert await side.containers(card) == containers
    await side.client.delete(POD, card, NAMESPACE, now=True)
    await side.publishes(halves=2, shares=192)
    # The GPU is free before the record is on the disk.
    await eventually(lambda: f"{NAMESPACE}/{card}" not in side.recorded())

    for slot in (2, 3):
        side.machine.raise_xid(side.machine.gpus[slot], 119)
    await side.publishes(halves=2, shares=64)
    late = await side.submit("shares", 2)
    assert await side.started(late) == (nulls(CONTROL, "/dev/nvidia0"), [gpus[0]], "void")

    async def holders():
        return (await side.device(2)).status.holders

    await becomes(holders, (f"{NAMESPACE}/{shares}",))
    assert await side.phase(shares) == "Running"
    await asyncio.gather(*map(side.delete, (half, shares, late)))
    assert side.recorded() == []
    await becomes(partial(side.client.list, dra.RESOURCE_CLAIM), [])
