"""The commands give the same answers under each backend, but where DRA counts otherwise."""

import pytest

from fakes.apiserver.dra import DraSupport
from gpuplane.api import names
from gpuplane.operate import status
from gpuplane.operate.errors import Refused
from gpuplane.operate.selection import Selection
from tests.support import manifests
from tests.support.claims import SLICE
from tests.support.operating import Operator, reasons

each_backend = pytest.mark.parametrize("backend", ["DevicePlugin", "DRA", "HAMi"])


async def why(cluster, pod, **how):
    return await Operator(cluster, **how).explain("pod", pod.metadata.key)


@each_backend
async def test_a_serving_pool_is_well_and_a_full_one_says_so(cluster, backend):
    await cluster.serve(0, 1, backend=backend)
    operator, pod = Operator(cluster), await cluster.run_pod("p", 2)
    subjects = {"device": cluster.device_name(0), "pool": "p", "pod": pod.metadata.key, "node": "n1"}
    for kind, name in subjects.items():
        assert reasons(await operator.explain(kind, name)) == []
    assert (await operator.explain("pool", "p")).facts["Backend"] == backend
    [row] = await status.node_rows(operator.fleet, Selection())
    assert (row.serving, row.total, row.used, row.problem) == (2, 2, 2, None)
    assert (await status.summary(operator.fleet)).problems == {}
    assert reasons(await why(cluster, await cluster.run_pod("p"))) == ["PoolFull"]
    [blocker] = (await operator.unassign(cluster.device_name(0), dry_run=True)).pods
    assert (blocker.pod, blocker.certain) == (pod.metadata.key, True)


@each_backend
async def test_a_pod_that_waits_for_a_cordoned_gpu_is_told_so(cluster, backend):
    await cluster.serve(0, 1, backend=backend)
    await cluster.mark_device(1, annotations={names.CORDONED: "true"})
    assert reasons(await why(cluster, await cluster.run_pod("p", 2))) == ["Cordoned"]


async def test_a_dra_pod_on_a_cordoned_gpu_takes_no_room_from_the_others(cluster):
    await cluster.serve(0, backend="DRA")
    await cluster.run_pod("p")
    await cluster.assign("p", 1)
    await cluster.mark_device(0, annotations={names.CORDONED: "true"})
    elsewhere = await cluster.run_pod("p", nodeSelector={"rack": "b"})
    assert reasons(await why(cluster, elsewhere)) == ["PodSelectorMismatch"]


async def test_init_containers_count_under_dra(cluster):
    await cluster.serve(0, 1, 2, backend="DRA")
    init = [manifests.container({cluster.resource("p"): 1}, "init")]
    await cluster.run_pod("p", initContainers=init)
    [cause] = (await why(cluster, await cluster.run_pod("p", initContainers=init))).causes
    assert cause.message.startswith("it requests 2, and ClusterGPUPool p has 2 of 3 units in use")


async def test_a_dra_gpu_is_advertised_by_its_resource_slice(cluster):
    node = await cluster.serve(0, backend="DRA")
    await cluster.stop(node.agent)
    for found in await cluster.client.list(SLICE):
        await cluster.client.delete(SLICE, found["metadata"]["name"])
    assert "NotAdvertised" in reasons(await Operator(cluster).explain("pool", "p"))
    blind = await Operator(cluster, forbidden=[SLICE.plural]).explain("pool", "p")
    assert blind.ok and "ResourceSlices" in blind.notes[0]
    cluster.world.start_agent(node)


async def test_without_dras_api_the_commands_work_and_refuse_a_dra_pool(cluster):
    cluster.world.server.support_dra(DraSupport.NO_API)
    await cluster.add_node()
    await cluster.add_pool("p", backend="DRA")
    operator = Operator(cluster)
    assert (await operator.explain("node", "n1")).ok
    assert reasons(await operator.explain("pool", "p")) == ["DRAUnavailable"]
    with pytest.raises(Refused, match="DRAUnavailable"):
        await operator.assign("p", cluster.device_name(0), dry_run=True)


@each_backend
async def test_a_node_whose_only_gpu_is_cordoned_is_shown_and_explained(cluster, backend):
    """Under DRA its ResourceSlice is then empty, and the API server gives null for the devices."""
    await cluster.serve(0, backend=backend)
    await cluster.mark_device(0, annotations={names.CORDONED: "true"})
    [row] = await status.node_rows(Operator(cluster).fleet, Selection())
    assert row.total == 1
    assert reasons(await why(cluster, await cluster.run_pod("p"))) == ["Cordoned"]


@pytest.mark.parametrize("how", ["by name", "by node"])
async def test_all_of_a_nodes_gpus_move_to_another_backend_in_one_command(cluster, how):
    await cluster.serve(0, 1, 2, 3)
    await cluster.add_pool("q", backend="HAMi")
    operator, devices = Operator(cluster), [cluster.device_name(slot) for slot in range(4)]
    with pytest.raises(Refused, match="BackendConflict"):
        await operator.assign("q", *devices[1:])
    if how == "by name":
        await operator.assign("q", *devices)
    else:
        await operator.assign("q", nodes=("n1",), move=True)
    await cluster.settle()
    assert (cluster.capacity("p"), cluster.offered("q")) == ((0, 0, 0), 4)


async def test_no_gpu_moves_to_another_backend_if_one_of_its_node_has_to_stay(cluster):
    await cluster.serve(0, 1, 2, 3)
    await cluster.add_pool("q", backend="HAMi")
    await cluster.edit_pool(
        "q", deviceSelector={"exclude": {"inventoryIDs": [cluster.device(3).status.inventory_id]}}
    )
    with pytest.raises(Refused, match="BackendConflict"):
        await Operator(cluster).assign("q", nodes=("n1",), move=True)
