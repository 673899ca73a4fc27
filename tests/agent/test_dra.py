"""DRA pools in a whole simulated cluster: they behave as a device plugin's do."""

import pytest

from gpuplane.api import names
from tests.support.claims import SLICE
from tests.support.cluster import condition, message

BOTH = pytest.mark.parametrize("backend", ["DevicePlugin", "DRA"])


def owners(gpu):
    return [process.owner for process in gpu.all_processes()]


@BOTH
@pytest.mark.parametrize(
    ("layout", "total"),
    [({}, 1), ({"slices": 3}, 3), ({"profile": "3g.40gb"}, 2), ({"profile": "3g.40gb", "slices": 2}, 4)],
)
async def test_a_pool_runs_as_many_pods_as_it_has_units(cluster, backend, layout, total):
    node = await cluster.serve(0, backend=backend, **layout)
    pods = [await cluster.run_pod("p") for _ in range(total + 1)]
    assert [pod.status.phase for pod in pods] == ["Running"] * total + ["Pending"]
    assert (cluster.capacity("p"), len(owners(node.machine.gpus[0]))) == ((total, total, 0), total)
    await cluster.finish(pods[0])
    assert (await cluster.refresh(pods[-1])).status.phase == "Running"


@BOTH
@pytest.mark.parametrize(("strategy", "load"), [("Spread", [1, 1]), ("BinPack", [2, 0])])
async def test_the_strategy_chooses_among_a_nodes_cards(cluster, backend, strategy, load):
    node = await cluster.serve(0, 1, backend=backend, slices=4, scheduling={"strategy": strategy})
    for _ in range(2):
        await cluster.run_pod("p")
    assert sorted((len(owners(gpu)) for gpu in node.machine.gpus[:2]), reverse=True) == load


@BOTH
async def test_a_busy_gpu_moves_only_after_its_pod_across_restarts(cluster, backend):
    node = await cluster.serve(0, backend=backend)
    pod = await cluster.run_pod("p")
    await cluster.add_pool("q", backend=backend, profile="3g.40gb")
    await cluster.assign("q", 0)
    waiting = await cluster.run_pod("q")
    await cluster.restart_agent(node)
    node.kubelet.stop()
    node.kubelet.start()
    await cluster.settle()
    assert condition(cluster.device(0), "Assigned") == ("False", "Draining")
    assert pod.metadata.key in message(cluster.device(0), "Assigned")
    assert owners(node.machine.gpus[0]) == [pod.metadata.key]
    await cluster.finish(pod)
    assert owners(node.machine.gpus[0]) == [waiting.metadata.key]


@BOTH
@pytest.mark.parametrize("cause", ["cordon", "fault"])
async def test_a_stopped_gpu_keeps_and_names_its_pod_and_takes_no_other_until_it_is_back(
    cluster, backend, cause
):
    node = await cluster.serve(0, backend=backend, slices=2)
    first = await cluster.run_pod("p")
    if cause == "fault":
        node.machine.raise_xid(node.machine.gpus[0], 119)
    await cluster.mark_device(0, annotations={names.CORDONED: "true"} if cause == "cordon" else {})
    second = await cluster.run_pod("p")
    assert (cluster.device(0).status.holders, second.status.phase) == ((first.metadata.key,), "Pending")
    assert cluster.capacity("p") == (2, 1, 1)
    await cluster.mark_device(0, annotations={names.CORDONED: None, names.RECHECK: "1"})
    assert owners(node.machine.gpus[0]) == [first.metadata.key, second.metadata.key]


async def test_restarts_cost_no_write_but_for_the_slice_that_the_kubelet_deletes(cluster):
    node = await cluster.serve(0, 1, backend="DRA", profile="1g.10gb")
    await cluster.run_pod("p")
    writes = cluster.world.ledger.by_resource
    before = writes.copy()
    await cluster.restart_agent(node)
    node.kubelet.stop()
    node.kubelet.start()
    await cluster.settle()
    assert {kind: n for kind, n in (writes - before).items() if kind != "leases"} == {"resourceslices": 1}
    [one] = await cluster.client.list(SLICE)
    assert len(one["spec"]["devices"]) == 14


async def test_a_gpu_stays_with_its_pod_when_the_record_is_lost_while_it_is_given_to_another_backend(cluster):
    node = await cluster.serve(0, backend="DRA")
    pod = await cluster.run_pod("p")
    await cluster.add_pool("q")
    await cluster.stop(node.agent)
    node.kubelet.dra.saved = None
    await cluster.assign("q", 0)
    await cluster.restart_agent(node)
    assert pod.metadata.key in message(cluster.device(0), "Assigned") and cluster.allocatable("q") == 0
    await cluster.finish(pod)
    assert cluster.allocatable("q") == 1
