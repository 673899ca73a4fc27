"""What the agent relies on in a kubelet. Where the fake fails one of these, the fake is wrong."""

import asyncio
import re
from contextlib import suppress
from functools import partial

import pytest

from agent.engines.dra.link import PreparedDevice
from agent.engines.plugin import AllocationRefused
from agent.hardware.interface import Locality
from agent.kubelet import calls, link
from agent.kubelet.checkpoint import MOST_BYTES
from agent.kubelet.dra_link import GrpcDraLink
from agent.obstacle import Obstacle
from gpuplane.api.core import POD
from gpuplane.api.dra import DRIVER
from testbed.waiting import eventually
from tests.kubelet.sides import NAMESPACE, FakeSide, becomes
from tests.support.dra import CLASS, SLICE, device, device_class, resource_slice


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
    await becomes(partial(node.held, resource), {pod: node.gpus[:1], second: node.gpus[1:2]})
    assert await node.held(gone.resource_name) == {orphan: node.gpus[3:]}
    assert [await node.containers(pod), await node.containers(orphan)] == before


async def test_every_answer_after_a_restart_has_every_held_gpu(node):
    """PodResources itself first lists no Pod, and then some. The agent is new too, and remembers nothing."""
    async with node.engine() as engine:
        resource = await node.open_pool(engine, node.gpus)
        pods = await asyncio.gather(*(node.run_pod(resource, 1) for _ in node.gpus))
    expected = {gpus[0]: f"{NAMESPACE}/{pod}" for pod, gpus in (await node.held(resource)).items()}
    await node.restart_kubelet()
    async with node.engine() as engine:

        async def all_listed():
            with suppress(Obstacle):
                assert await node.holders(engine, resource) == expected
                return len(await node.held(resource)) == len(pods) == len(expected)

        await eventually(all_listed)


async def test_the_checkpoint_has_init_containers_and_keeps_ended_pods_until_a_call_and_a_list(node):
    plugin = await node.open_plugin(node.gpus[:1], near={node.gpus[0]: Locality(1)})
    resource = plugin.resource_name
    pod = await node.run_pod(resource, 0, inits=[1])
    checkpoint = await node.link.checkpoint()
    [entry] = [entry for entry in checkpoint.entries if entry.resource_name == resource]
    assert checkpoint.intact and list(checkpoint.offered[resource]) == list(entry.ids)
    assert await node.link.pod_names([entry.pod_uid, "unknown"]) == {entry.pod_uid: f"{NAMESPACE}/{pod}"}

    await node.delete(pod)
    node.offer(plugin, node.gpus[:2])
    await node.shows(resource, capacity=2, allocatable=2)
    assert await node.booked(resource) == node.gpus[:1]
    assert (await node.held(resource), await node.booked(resource)) == ({}, node.gpus[:1])
    plugin.send_again()
    await becomes(partial(node.booked, resource), [])


async def test_a_pod_that_has_completed_holds_nothing_though_no_plugin_is_left(node):
    async with node.engine() as engine:
        resource = await node.open_pool(engine, node.gpus[:1])
        pod = await node.create_pod(resource, 0, inits=[1], ends=True)
        await becomes(partial(node.phase, pod), "Succeeded")
        await engine.offer([])
    await node.shows(resource, capacity=0, allocatable=0)
    assert await node.booked(resource) == node.gpus[:1]
    async with node.engine() as engine:
        await becomes(partial(node.holders, engine, resource), {})
    assert await node.booked(resource) == []


async def test_a_damaged_checkpoint_frees_no_gpu_and_is_written_anew(node):
    gpu = node.gpus[0]
    async with node.engine() as engine:
        resource = await node.open_pool(engine, [gpu])
        pod = await node.run_pod(resource, 0, inits=[1])
    for damage in (
        lambda content: None,
        lambda content: content[: len(content) // 2],
        lambda content: content.replace(gpu.encode(), node.gpus[1].encode()),
        lambda content: b'{"PodDeviceEntries":[],"RegisteredDevices":{}}',
        lambda content: content + b" " * MOST_BYTES,
    ):
        node.damage_checkpoint(damage)
        async with node.engine() as engine:

            async def answer(engine=engine):
                with suppress(Obstacle):
                    return [await node.holders(engine, resource)]

            assert await eventually(answer) == [{gpu: f"{NAMESPACE}/{pod}"}]


@pytest.mark.parametrize(
    "node",
    [pytest.param("grpc", marks=pytest.mark.sockets), pytest.param("real", marks=pytest.mark.kubelet)],
    indirect=True,
)
@pytest.mark.parametrize(
    "damage",
    [lambda content: None, lambda content: re.sub(rb'"Checksum": ?[0-9]+', b'"Checksum":1', content)],
    ids=["missing", "bad checksum"],
)
async def test_a_kubelet_that_starts_without_its_checkpoint_forgets_gpus_and_the_agent_does_not(
    node, monkeypatch, damage
):
    gpu = node.gpus[0]
    async with node.engine() as engine:
        resource = await node.open_pool(engine, [gpu])
        pod = await node.run_pod(resource, 1)
        ledger = node.directory.ledger
        await eventually(lambda: ledger.exists() and resource in ledger.read_text())
    containers = await node.containers(pod)
    node.damage_checkpoint(damage)
    await node.restart_kubelet()
    node.link = link.GrpcKubeletLink(node.directory, node.scope)
    async with node.engine() as engine:

        async def listed():
            with suppress(Obstacle):
                assert await node.holders(engine, resource) == {gpu: f"{NAMESPACE}/{pod}"}
                return pod in [p.name for p in (await calls.list_pods(node.directory)).pod_resources]

        await eventually(listed)
    monkeypatch.setattr(link, "WARM_UP_SECONDS", 0)
    node.link = link.GrpcKubeletLink(node.directory, node.scope)
    async with node.engine() as engine:
        assert await node.holders(engine, resource) == {gpu: f"{NAMESPACE}/{pod}"}
        assert (await node.held(resource), await node.containers(pod)) == ({}, containers)
        await node.delete(pod)
        await becomes(partial(node.holders, engine, resource), {})


async def test_the_kubelet_follows_preferences_and_shows_numa_nodes(node):
    a, b, c, d = node.gpus
    near = {a: Locality(0, ((c, 5),)), b: Locality(), c: Locality(1, ((a, 5),)), d: Locality(1)}
    resource = (await node.open_plugin(node.gpus, near=near)).resource_name
    single, pair = await node.run_pod(resource, 1), await node.run_pod(resource, 2, inits=[1])
    assert await node.visible(single) == [b]
    # The init container's GPU has to be used again, and is the one that broke no pair.
    assert await node.visible(pair) == sorted([a, d])
    assert await node.numa_nodes(resource) == {a: [0], b: [], d: [1]}


async def test_a_pair_is_linked_and_slices_are_spread_or_packed(node):
    a, b, c, d = node.gpus
    near = {b: Locality(None, ((d, 5),)), d: Locality(None, ((b, 5),))}
    hows = {"near": near}, {"slices": 8}, {"slices": 8, "pack": True}
    linked, spread, packed = [(await node.open_plugin(node.gpus, **how)).resource_name for how in hows]
    pods = await asyncio.gather(
        node.run_pod(linked, 2), node.run_pod(spread, 2, 1, 1), node.run_pod(packed, 2, 1)
    )
    assert [await node.visible(pod) for pod in pods] == [sorted([b, d]), sorted([a, b, c, d]), [a, a]]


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


class WaitingPlugin:
    """A DRA plugin whose calls return only while `may_answer` is set."""

    def __init__(self, cdi_devices):
        self.cdi_devices = cdi_devices
        self.calls, self.may_answer, self.registered = [], asyncio.Event(), False

    async def prepare(self, claim):
        self.calls.append("prepare")
        await self.may_answer.wait()
        return [PreparedDevice("container-0-request-0", "p", "d", self.cdi_devices)]

    async def unprepare(self, claim):
        self.calls.append("unprepare")
        await self.may_answer.wait()

    def set_registered(self, registered, trouble=""):
        self.registered = registered


@pytest.mark.parametrize("node", ["fake", pytest.param("real", marks=pytest.mark.kubelet)], indirect=True)
async def test_a_claim_is_prepared_once_before_its_pod_starts_and_unprepared_before_it_goes(node):
    client, name, fake = node.client, node.new_name(), isinstance(node, FakeSide)
    # The fake starts no container that asked for a device and got none. The real node has no CDI specs.
    plugin = WaitingPlugin((f"example.com/gpu={node.gpus[0]}",) if fake else ())
    dra = node.kubelet.dra if fake else GrpcDraLink(node.directory, node.scope)
    await dra.open(plugin)
    await eventually(lambda: plugin.registered)
    await client.create(CLASS, device_class(name, f"example.com/{name}", f'device.driver == "{DRIVER}"'))
    await client.create(SLICE, resource_slice(name, DRIVER, node.name, [device("d")]))

    pod = await node.create_pod(f"example.com/{name}", 1, nodeName="")
    await eventually(lambda: plugin.calls)
    assert await node.phase(pod) == "Pending" and f"{NAMESPACE}/{pod}" in await dra.pods()
    assert not await dra.lists_claims()
    plugin.may_answer.set()
    assert (await node.outcome(pod))["phase"] == "Running" and await dra.lists_claims()

    await node.restart_kubelet()
    await becomes(lambda: client.find(SLICE, name), None)
    await eventually(lambda: plugin.registered)
    plugin.may_answer.clear()
    await client.delete(POD, pod, NAMESPACE)
    await eventually(lambda: plugin.calls[1:])
    assert plugin.calls == ["prepare", "unprepare"] and await node.phase(pod) == "Running"
    plugin.may_answer.set()
    await becomes(lambda: client.find(POD, pod, NAMESPACE), None)
    await dra.close(plugin)
    await client.delete(CLASS, name)
