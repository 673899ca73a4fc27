"""What the agent relies on in a kubelet. Where the fake fails one of these, the fake is wrong."""

import asyncio
from contextlib import suppress
from functools import partial

from agent.engines.plugin import AllocationRefused
from agent.hardware.nvml import NvmlHardware
from agent.run import run_agent
from fakes.nvml.library import FakeNvml
from gpuplane.api import names
from gpuplane.api.core import NODE
from gpuplane.api.device import GPU_DEVICE
from gpuplane.api.pool import CLUSTER_GPU_POOL
from gpuplane.controllers.manager import run_controller
from gpuplane.controllers.settings import ControllerSettings
from testbed.waiting import eventually, install_crds
from tests.kubelet.sides import NAMESPACE, becomes
from tests.support import manifests


async def assert_refused(node, pod):
    status = await node.outcome(pod)
    assert (status["phase"], status.get("reason")) == ("Failed", "UnexpectedAdmissionError"), status
    return status["message"]


async def test_capacity_counts_every_device_and_allocatable_the_healthy_ones(node):
    plugin = await node.open_plugin(node.gpus[:3])
    node.offer(plugin, node.gpus, unhealthy=node.gpus[:3])
    await node.shows(plugin.resource_name, capacity=4, allocatable=1)
    node.offer(plugin, node.gpus, slices=2)
    await node.shows(plugin.resource_name, capacity=8, allocatable=8)


async def test_an_empty_list_leaves_the_resource_on_the_node_at_zero(node):
    plugin = await node.open_plugin(node.gpus)
    node.offer(plugin, [])
    await plugin.flushed()
    await node.link.close(plugin)
    await node.shows(plugin.resource_name, capacity=0, allocatable=0)
    await assert_refused(node, await node.create_pod(plugin.resource_name, 1))


async def test_a_plugin_that_goes_away_leaves_its_capacity_and_its_pods(node):
    plugin = await node.open_plugin(node.gpus[:2])
    resource = plugin.resource_name
    pod = await node.run_pod(resource, 1)
    containers, taken = await node.containers(pod), await node.visible(pod)

    await node.link.close(plugin)
    await node.shows(resource, capacity=2, allocatable=0)
    await assert_refused(node, await node.create_pod(resource, 1))
    assert await node.held(resource) == {pod: taken}

    await node.open_plugin(node.gpus[:2], resource=resource)
    second = await node.run_pod(resource, 1)
    assert sorted(taken + await node.visible(second)) == sorted(node.gpus[:2])
    assert await node.containers(pod) == containers


async def test_a_container_sees_the_healthy_gpus_that_it_was_given_and_no_more_are_given(node):
    asked = []
    plugin = await node.open_plugin(node.gpus[:3], unhealthy=node.gpus[:1], on_allocate=asked.append)
    pod = await node.run_pod(plugin.resource_name, 2)
    assert await node.visible(pod) == sorted(node.gpus[1:3])
    await assert_refused(node, await node.create_pod(plugin.resource_name, 1))
    assert [len(ids) for ids in asked] == [2]


async def test_two_slices_of_one_gpu_show_it_once(node):
    plugin = await node.open_plugin(node.gpus[:1], slices=2)
    pod = await node.run_pod(plugin.resource_name, 2)
    assert await node.visible(pod) == node.gpus[:1]
    assert await node.held(plugin.resource_name) == {pod: node.gpus[:1] * 2}


async def test_a_refused_allocation_fails_the_pod_with_our_reason_and_books_nothing(node):
    refusals = [AllocationRefused("the GPU has just been withdrawn")]

    def refuse_once(ids):
        if refusals:
            raise refusals.pop()

    resource = (await node.open_plugin(node.gpus[:1], on_allocate=refuse_once)).resource_name
    assert "just been withdrawn" in await assert_refused(node, await node.create_pod(resource, 1))
    assert await node.held(resource) == {}
    assert await node.visible(await node.run_pod(resource, 1)) == node.gpus[:1]


async def test_a_pod_that_bypasses_the_scheduler_runs_without_a_resource_that_the_node_never_had(node):
    pod = await node.run_pod(f"example.com/{node.new_name()}", 1)
    assert await node.visible(pod) == []


async def test_a_withdrawn_gpu_stays_with_its_pod(node):
    plugin = await node.open_plugin(node.gpus[:1])
    pod = await node.run_pod(plugin.resource_name, 1)
    node.offer(plugin, [])
    await node.shows(plugin.resource_name, capacity=0, allocatable=0)
    assert await node.held(plugin.resource_name) == {pod: node.gpus[:1]}
    assert await node.phase(pod) == "Running"


async def test_pod_resources_lists_app_containers_and_sidecars(node):
    resource = (await node.open_plugin(node.gpus)).resource_name
    pod = await node.run_pod(resource, 1, 2, sidecars=[1])
    assert await node.visible(pod) == sorted(node.gpus)
    assert await node.held(resource) == {pod: sorted(node.gpus)}


async def test_pod_resources_leaves_out_an_ordinary_init_container_that_holds_a_gpu(node):
    resource = (await node.open_plugin(node.gpus[:1])).resource_name
    pod = await node.create_pod(resource, 0, inits=[1], init_ends=False)
    await becomes(partial(node.visible, pod), node.gpus[:1])
    assert await node.held(resource) == {}
    await assert_refused(node, await node.create_pod(resource, 1))


async def test_pod_resources_lists_an_app_container_that_has_yet_to_start(node):
    resource = (await node.open_plugin(node.gpus[:1])).resource_name
    pod = await node.create_pod(resource, 1, inits=[0], init_ends=False)
    await becomes(partial(node.held, resource), {pod: node.gpus[:1]})
    assert await node.phase(pod) == "Pending"


async def test_a_finished_pod_and_a_deleted_one_give_their_gpus_back(node):
    resource = (await node.open_plugin(node.gpus[:1])).resource_name
    finished = await node.create_pod(resource, 1, ends=True)
    await becomes(partial(node.phase, finished), "Succeeded")
    await becomes(partial(node.held, resource), {})

    deleted = await node.run_pod(resource, 1)
    assert await node.held(resource) == {deleted: node.gpus[:1]}
    await node.delete(deleted)
    await becomes(partial(node.held, resource), {})


async def test_app_containers_reuse_an_init_containers_gpus_and_the_rest_stay_booked(node):
    asked = []
    resource = (await node.open_plugin(node.gpus, on_allocate=asked.append)).resource_name
    pod = await node.run_pod(resource, 1, 1, inits=[3])
    init, first, second = map(set, asked)
    assert first | second < init and first != second
    assert await node.held(resource) == {pod: await node.visible(pod)}
    await assert_refused(node, await node.create_pod(resource, 2))


async def test_two_resources_that_offer_one_id_both_hand_it_out(node):
    resources = [(await node.open_plugin(node.gpus[:1])).resource_name for _ in range(2)]
    pods = await asyncio.gather(*(node.run_pod(resource, 1) for resource in resources))
    assert [await node.visible(pod) for pod in pods] == [node.gpus[:1]] * 2
    listed = [held.ids for held in await node.link.held_devices() if held.resource_name in resources]
    assert len(listed) == 2 and listed[0] == listed[1]


async def test_after_a_restart_plugins_register_again_and_pods_keep_their_gpus(node):
    plugin, gone = await node.open_plugin(node.gpus[:1]), await node.open_plugin(node.gpus[3:])
    resource = plugin.resource_name
    pod, orphan = await asyncio.gather(node.run_pod(resource, 1), node.run_pod(gone.resource_name, 1))
    before = [await node.containers(pod), await node.containers(orphan)]
    await node.link.close(gone)

    await node.restart_kubelet()
    node.offer(plugin, node.gpus[:2])
    await node.shows(resource, capacity=2, allocatable=2)
    await node.shows(gone.resource_name, capacity=0, allocatable=0)
    second = await node.run_pod(resource, 1)
    assert await node.held(resource) == {pod: node.gpus[:1], second: node.gpus[1:2]}
    assert await node.held(gone.resource_name) == {orphan: node.gpus[3:]}
    assert [await node.containers(pod), await node.containers(orphan)] == before


async def test_the_links_first_answer_after_a_restart_has_every_held_gpu(node):
    """The kubelet itself answers sooner: first with no Pod, and then with some."""
    resource = (await node.open_plugin(node.gpus)).resource_name
    await asyncio.gather(*(node.run_pod(resource, 1) for _ in node.gpus))
    held = await node.held(resource)

    async def answers():
        with suppress(OSError):
            return [await node.held(resource)]

    await node.restart_kubelet()
    assert await eventually(answers) == [held] and len(held) == len(node.gpus)


async def test_a_restart_while_the_plugin_is_away_fails_a_pod_whose_init_container_had_a_gpu(node):
    plugin = await node.open_plugin(node.gpus[:2])
    resource = plugin.resource_name
    pod, spared = await asyncio.gather(
        node.run_pod(resource, 1, inits=[1]), node.run_pod(resource, 1, inits=[0])
    )
    containers = await node.containers(spared)
    await node.link.close(plugin)
    await node.restart_kubelet()
    await becomes(partial(node.phase, pod), "Failed")
    await assert_refused(node, pod)
    assert await node.containers(spared) == containers


async def test_an_annotated_gpu_reaches_a_pod_before_and_after_a_restart(node):
    client, pool = node.client, node.new_name()
    resource = f"cluster.gpu.deckhouse.io/{pool}"
    await install_crds(client)
    await client.patch(NODE, node.name, {"metadata": {"labels": {"gpu.deckhouse.io/present": "true"}}})
    await client.create(CLUSTER_GPU_POOL, manifests.pool(pool))
    hardware = NvmlHardware(FakeNvml(node.machine), node.machine)
    node.scope.spawn(run_agent(client=client, node=node.name, hardware=hardware, kubelet=node.link))
    node.scope.spawn(
        run_controller(client=client, settings=ControllerSettings(), identity="a", namespace=NAMESPACE)
    )

    async def annotate_and_run(slot):
        gpu = node.machine.gpus[slot]
        device = names.device_name(node.name, gpu.address)
        await eventually(partial(client.find, GPU_DEVICE, device))
        await client.patch(
            GPU_DEVICE, device, {"metadata": {"annotations": {names.CLUSTER_ASSIGNMENT: pool}}}
        )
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
    assert [d.status.state for d in await client.list(GPU_DEVICE)] == ["Assigned"] * 2 + ["Ready"] * 2
