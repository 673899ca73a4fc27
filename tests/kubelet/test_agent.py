"""The whole agent and a controller, on each kubelet."""

import asyncio
from contextlib import suppress
from functools import partial

from agent.engines import holders
from agent.hardware.nvml import NvmlHardware
from agent.run import run_agent
from fakes.nvml.library import FakeNvml
from gpuplane.api import names
from gpuplane.api.core import NODE
from gpuplane.api.device import GPU_DEVICE
from gpuplane.api.pool import CLUSTER_GPU_POOL
from gpuplane.controllers.manager import run_controller
from gpuplane.controllers.settings import ControllerSettings
from gpuplane.kube.errors import AlreadyExists
from testbed.waiting import eventually, install_crds
from tests.kubelet.sides import NAMESPACE, becomes
from tests.support import manifests


async def install(node, *pools):
    """The CRDs, a controller and these ClusterGPUPools. Returns their resources."""
    with suppress(AlreadyExists):  # The real node serves many tests.
        await install_crds(node.client)
    await node.client.patch(NODE, node.name, {"metadata": {"labels": {"gpu.deckhouse.io/present": "true"}}})
    for pool in pools:
        await node.client.create(CLUSTER_GPU_POOL, manifests.pool(pool))
    node.scope.spawn(
        run_controller(client=node.client, settings=ControllerSettings(), identity="a", namespace=NAMESPACE)
    )
    return [f"cluster.gpu.deckhouse.io/{pool}" for pool in pools]


def start_agent(node):
    hardware = NvmlHardware(FakeNvml(node.machine), node.machine)
    return node.scope.spawn(
        run_agent(client=node.client, node=node.name, hardware=hardware, kubelet=node.link)
    )


async def annotate(node, gpu, pool):
    device = names.device_name(node.name, gpu.address)
    await eventually(partial(node.client.find, GPU_DEVICE, device))
    await node.client.patch(
        GPU_DEVICE, device, {"metadata": {"annotations": {names.CLUSTER_ASSIGNMENT: pool}}}
    )
    return device


async def test_an_annotated_gpu_reaches_a_pod_before_and_after_a_restart(node):
    [resource] = await install(node, pool := node.new_name())
    start_agent(node)

    async def annotate_and_run(slot):
        gpu = node.machine.gpus[slot]
        await annotate(node, gpu, pool)
        await node.shows(resource, capacity=slot + 1, allocatable=slot + 1)
        # Through the scheduler, with the toleration that the webhook would add.
        pod = await node.run_pod(resource, 1, nodeName="", tolerations=[{"operator": "Exists"}])
        assert await node.visible(pod) == [gpu.uuid]
        return pod

    first = await annotate_and_run(0)
    containers = await node.containers(first)
    await node.restart_kubelet()
    await annotate_and_run(1)
    assert await node.containers(first) == containers

    async def states():
        return [device.status.state for device in await node.client.list(GPU_DEVICE)]

    # The kubelet hears of a GPU first, so a Pod can run on it before its status says so.
    await becomes(states, ["Assigned"] * 2 + ["Ready"] * 2)


async def test_a_gpu_that_only_an_init_container_holds_moves_after_its_pod_across_restarts(node, monkeypatch):
    monkeypatch.setattr(holders, "IN_FLIGHT_SECONDS", 1)
    answers, find, loop = [], holders.Holders.find, asyncio.get_running_loop()

    async def recorded(self):
        answers.append((loop.time(), await find(self)))
        return answers[-1][1]

    monkeypatch.setattr(holders.Holders, "find", recorded)
    gpu, pools = node.machine.gpus[3], (node.new_name(), node.new_name())
    old, new = await install(node, *pools)
    agent = start_agent(node)
    await annotate(node, gpu, pools[0])
    await node.shows(old, capacity=1, allocatable=1)
    pod = await node.create_pod(old, 0, inits=[1], init_ends=False)
    await becomes(partial(node.visible, pod), [gpu.uuid])
    containers = await node.containers(pod)
    device = await annotate(node, gpu, pools[1])

    async def names_the_pod():
        conditions = (await node.client.get(GPU_DEVICE, device)).status.conditions
        return any(c.reason == "Draining" and f"{NAMESPACE}/{pod}" in c.message for c in conditions)

    async def still_waits():
        """In an answer that no allocation in flight explains any more."""
        later = loop.time() + holders.IN_FLIGHT_SECONDS
        await eventually(lambda: answers[-1][0] > later)
        assert [h.name for h in answers[-1][1] if h.uuid == gpu.uuid] == [f"{NAMESPACE}/{pod}"]
        await eventually(names_the_pod)
        assert new not in (await node.link.checkpoint()).offered

    await still_waits()
    await node.shows(old, capacity=0, allocatable=0)
    agent.cancel()
    await eventually(agent.done)
    start_agent(node)
    await still_waits()
    await node.restart_kubelet()
    await still_waits()
    assert await node.containers(pod) == containers
    await node.delete(pod)
    await node.shows(new, capacity=1, allocatable=1)


async def test_a_faulted_gpu_keeps_its_pod_takes_no_other_and_returns_on_a_recheck(node):
    [resource] = await install(node, pool := node.new_name())
    start_agent(node)
    gpu = node.machine.gpus[0]
    device = await annotate(node, gpu, pool)
    await node.shows(resource, capacity=1, allocatable=1)
    pod = await node.run_pod(resource, 1)
    assert await node.visible(pod) == [gpu.uuid]
    node.machine.raise_xid(gpu, 119)
    await node.shows(resource, capacity=1, allocatable=0)

    async def holders():
        return (await node.client.get(GPU_DEVICE, device)).status.holders

    assert (await eventually(holders), await node.phase(pod)) == ((f"default/{pod}",), "Running")
    await node.client.patch(GPU_DEVICE, device, {"metadata": {"annotations": {names.RECHECK: "1"}}})
    await node.shows(resource, capacity=1, allocatable=1)
