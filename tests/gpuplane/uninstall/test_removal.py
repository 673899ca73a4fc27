import asyncio
import json
import random
import shlex

import pytest

from fakes.apiserver.admission import User
from fakes.apiserver.server import ApiServer
from gpuplane.api import names
from gpuplane.api.core import NODE, POD
from gpuplane.api.device import GPU_DEVICE
from gpuplane.api.pool import CLUSTER_GPU_POOL
from gpuplane.clock import Clock
from gpuplane.controllers.settings import ApprovalMode, ControllerSettings, DeviceApproval
from gpuplane.kube.client import Client
from gpuplane.kube.errors import ApiError, api_error
from gpuplane.uninstall.release import RELEASED, commands
from gpuplane.uninstall.removal import WRITERS, Remaining, uninstall
from tests.support import manifests

MIG = "1g.10gb"


async def remove(cluster, *, dry_run=False, timeout=300, client=None, progress=lambda line: None):
    return await uninstall(client or cluster.client, dry_run=dry_run, timeout=timeout, progress=progress)


async def two_pools(cluster):
    """GPU 0 is a card of `train`, and GPU 1 is sliced for `infer`. Returns the node."""
    node = await cluster.add_node(gpus=3)
    await cluster.add_pool("train", "team-a")
    await cluster.add_pool("infer", profile=MIG)
    await cluster.assign("train", 0)
    await cluster.assign("infer", 1)
    return node


def mig_modes(node):
    return [gpu.mig_enabled for gpu in node.machine.gpus]


def annotations(cluster, gpus=3):
    return [cluster.device(slot).metadata.annotations for slot in range(gpus)]


def intercepted(cluster, before_patch):
    """A client whose patches first pass through a coroutine function."""
    transport = cluster.world.server.connect(User("admin"))
    send = transport.send

    async def sending(request):
        if request.verb == "patch":
            await before_patch(request)
        return await send(request)

    transport.send = sending
    return Client(transport, clock=cluster.world.clock)


async def test_gpus_are_released_and_restored_and_only_our_taints_go(cluster):
    node = await two_pools(cluster)
    theirs = {"key": "theirs", "effect": "NoSchedule"}
    await cluster.client.patch(NODE, "n1", [{"op": "add", "path": "/spec/taints/-", "value": theirs}])
    assert mig_modes(node) == [False, True, False]
    outcome = await remove(cluster)
    assert outcome.finished and outcome.remaining == Remaining()
    assert outcome.found == Remaining(2, gpus_in_pools=2, gpus_offered=2, mig_modes=1, tainted_nodes=1)
    assert mig_modes(node) == [False] * 3
    assert cluster.states() == ["Ready"] * 3
    assert cluster.taints() == [("theirs", "", "NoSchedule")]


async def test_a_dry_run_writes_nothing_and_foretells_the_real_one(cluster):
    await two_pools(cluster)
    pod = await cluster.run_pod("infer")
    writes = []
    planned = await remove(cluster, dry_run=True, client=intercepted(cluster, writes.append))
    assert writes == [] and not planned.finished
    real = await remove(cluster, timeout=60)
    assert (planned.found, planned.undo, planned.blockers) == (real.found, real.undo, real.blockers)
    assert pod.metadata.key in planned.blockers[0]


@pytest.mark.parametrize("controller_settings", [ControllerSettings(DeviceApproval(ApprovalMode.AUTOMATIC))])
async def test_no_pool_takes_a_gpu_back_and_the_undo_survives_a_second_run(cluster):
    node = await cluster.add_node(gpus=3, labels={"rack": "a"})
    await cluster.mark_device(2, annotations={names.AUTO_ASSIGN: "false"})
    takes = {"autoApproveSelector": {"matchLabels": {"rack": "a"}}}
    await cluster.add_pool("p", profile=MIG, limit=1, deviceAssignment=takes)
    before = annotations(cluster)
    first = await remove(cluster)
    await cluster.settle()
    assert cluster.states() == ["Ready"] * 3
    assert node.machine.gpus[1].changes == 0

    second = await remove(cluster)
    assert second.finished and second.found == Remaining() and second.undo == first.undo
    for name, changes in second.undo.items():
        await cluster.client.patch(GPU_DEVICE, name, {"metadata": {"annotations": changes}})
    await cluster.settle()
    assert annotations(cluster) == before
    assert cluster.states() == ["Assigned", "Ready", "Ready"]


@pytest.mark.parametrize("record", [json.dumps({names.ASSIGNMENT: "old", "other": "x"}), "[not json"])
async def test_the_undo_is_the_latest_assignment_whatever_was_recorded(cluster, record):
    await two_pools(cluster)
    await cluster.mark_device(1, annotations={RELEASED: record})
    outcome = await remove(cluster)
    assert outcome.undo[cluster.device_name(1)] == {names.CLUSTER_ASSIGNMENT: "infer", RELEASED: None}


async def test_a_pod_on_a_sliced_gpu_is_named_and_waited_for_and_no_pod_is_ended(cluster):
    node = await two_pools(cluster)
    card, sliced = await cluster.run_pod("train"), await cluster.run_pod("infer")
    told = []
    outcome = await remove(cluster, timeout=60, progress=told.append)
    assert not outcome.finished and outcome.remaining == Remaining(mig_modes=1)
    [blocker] = outcome.blockers
    assert sliced.metadata.key in blocker and card.metadata.key not in blocker and blocker in told

    again = asyncio.create_task(remove(cluster))
    await cluster.finish(sliced)
    assert (await again).finished and (await again).running_pods == [card.metadata.key]
    assert (await cluster.refresh(card)).status.phase == "Running"
    assert mig_modes(node) == [False] * 3


async def test_a_dead_agent_is_named_only_where_it_has_a_mode_to_restore(cluster):
    node = await two_pools(cluster)
    other = await cluster.add_node("n2", gpus=1)
    await cluster.assign("train", 0, node="n2")
    await cluster.stop(node.agent)
    await cluster.stop(other.agent)
    outcome = await remove(cluster, timeout=60)
    [blocker] = outcome.blockers
    assert not outcome.finished and "node n1" in blocker and "no agent Pod" in blocker

    labels = {"app.kubernetes.io/name": "gpuplane", "app.kubernetes.io/component": "agent"}
    await cluster.client.create(
        POD, manifests.pod("agent-x", "team-b", metadata={"labels": labels}, nodeName="n1")
    )
    await cluster.settle()
    assert "kubectl logs -n team-b agent-x" in (await remove(cluster, timeout=5)).blockers[0]

    await cluster.restart_agent(node)
    outcome = await remove(cluster)
    assert outcome.finished and outcome.remaining == Remaining(gpus_offered=1)
    await cluster.restart_agent(other)


async def test_an_ignored_gpu_that_is_still_sliced_is_named(cluster):
    await two_pools(cluster)
    await cluster.mark_device(1, labels={names.IGNORE_LABEL: "true"})
    [blocker] = (await remove(cluster, timeout=60)).blockers
    assert cluster.device_name(1) in blocker and names.IGNORE_LABEL in blocker


async def test_it_finishes_with_no_controller(cluster):
    node = await two_pools(cluster)
    await cluster.stop(cluster.world.controllers["controller-0"])
    assert (await remove(cluster)).finished
    assert (mig_modes(node), cluster.taints(), cluster.states()) == ([False] * 3, [], ["Ready"] * 3)
    left = [cluster.device(slot) for slot in range(3)]
    cluster.world.start_controller("controller-1")
    await cluster.settle()
    assert [cluster.device(slot) for slot in range(3)] == left


async def test_without_the_crds_it_says_that_it_could_not_check_mig_modes():
    client = Client(ApiServer(clock=Clock(), rng=random.Random(1)).connect(User("admin")), clock=Clock())
    outcome = await remove(None, client=client)
    assert outcome.finished and not outcome.mig_modes_checked


async def test_only_our_finalizers_go(cluster):
    await cluster.add_pool("p")
    finalizers = {"metadata": {"finalizers": ["example.com/theirs", f"{names.GROUP}/ours"]}}
    await cluster.client.patch(CLUSTER_GPU_POOL, "p", finalizers)
    assert (await remove(cluster)).finished
    pool = await cluster.client.get(CLUSTER_GPU_POOL.view(dict), "p")
    assert pool["metadata"]["finalizers"] == ["example.com/theirs"]


async def test_a_refused_gpu_is_named_and_keeps_its_taint_while_the_rest_are_released(cluster):
    await two_pools(cluster)
    outages, refusals = [api_error(503, "", "away")] * 2, []

    async def meddle(request):
        if request.name == cluster.device_name(0):
            refusals.append(request)
            raise api_error(403, "Forbidden", "a policy says no")
        if outages:
            raise outages.pop()

    outcome = await remove(cluster, client=intercepted(cluster, meddle), timeout=10**6)
    assert outcome.blockers == [f"GPUDevice {cluster.device_name(0)} could not be changed: a policy says no"]
    assert not outcome.finished and len(refusals) == 1
    assert cluster.states() == ["Assigned", "Ready", "Ready"] and cluster.taints()


async def test_a_cluster_that_cannot_be_read_is_an_error(cluster):
    transport = cluster.world.server.connect(User("admin"))
    transport.disconnect()
    with pytest.raises(ApiError):
        await remove(cluster, client=Client(transport, clock=cluster.world.clock))


async def test_each_gpu_takes_one_write_and_few_are_in_flight(cluster):
    await cluster.add_pool("p")
    for node in "abcde":
        await cluster.add_node(node, gpus=8)
        await cluster.assign("p", *range(8), node=node)
    flying, peaks = [], []

    async def slow(request):
        flying.append(request)
        peaks.append(len(flying))
        await asyncio.sleep(0.01)
        flying.remove(request)

    assert (await remove(cluster, client=intercepted(cluster, slow))).finished
    assert (len(peaks), max(peaks)) == (40, WRITERS)


def test_commands_group_like_gpus_and_keep_odd_text_as_one_word():
    undos = {f"gpu-{n:03}": {names.ASSIGNMENT: "p", RELEASED: None} for n in range(150)}
    undos["odd"] = {names.ASSIGNMENT: "a b; $(c)"}
    first, second, odd = map(shlex.split, commands(undos, ["kubectl"]))
    assert first[4:-2] + second[4:-2] == list(undos)[:150]
    assert first[-2:] == [f"{names.ASSIGNMENT}=p", f"{RELEASED}-"]
    assert odd[-2:] == ["odd", f"{names.ASSIGNMENT}=a b; $(c)"]
