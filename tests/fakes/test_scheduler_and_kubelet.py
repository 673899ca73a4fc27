import pytest

from fakes.kubelet.runtime import INIT_SECONDS
from gpuplane.api.core import POD
from tests.support.manifests import container, pod


async def two_nodes(cluster, **spec):
    await cluster.add_pool("p", **spec)
    for node, rack in (("n1", "a"), ("n2", "b")):
        await cluster.add_node(node, gpus=2, labels={"rack": rack})
        await cluster.assign("p", 0, 1, node=node)


async def test_a_pod_waits_until_one_node_has_all_that_it_asks(cluster):
    await two_nodes(cluster)
    first, second = await cluster.run_pod("p"), await cluster.run_pod("p")
    large = await cluster.run_pod("p", 2)
    assert {first.spec.node_name, second.spec.node_name} == {"n1", "n2"} and large.status.phase == "Pending"
    await cluster.finish(second)
    assert (await cluster.refresh(large)).spec.node_name == second.spec.node_name


async def test_bin_packing_fills_a_node_first(cluster):
    await two_nodes(cluster, scheduling={"strategy": "BinPack"})
    assert (await cluster.run_pod("p")).spec.node_name == (await cluster.run_pod("p")).spec.node_name


def needs_rack(rack):
    term = {"matchExpressions": [{"key": "rack", "operator": "In", "values": [rack]}]}
    return {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}}


@pytest.mark.parametrize(
    ("spec", "node"),
    [
        ({"nodeSelector": {"rack": "b"}}, "n2"),
        ({"nodeSelector": {"rack": "c"}}, ""),
        ({"affinity": needs_rack("b")}, "n2"),
        ({"affinity": needs_rack("c")}, ""),
        ({"schedulerName": "another"}, ""),
        ({"initContainers": [container({"cpu": "129"})]}, ""),
    ],
)
async def test_selectors_and_every_resource_are_honoured(cluster, spec, node):
    await two_nodes(cluster)
    assert (await cluster.run_pod("p", **spec)).spec.node_name == node


async def test_a_taint_keeps_other_pods_off_until_it_is_lifted(cluster):
    await two_nodes(cluster)
    plain = await cluster.client.create(POD, pod("web", "default", {"cpu": "1"}))
    await cluster.settle()
    assert (await cluster.refresh(plain)).status.phase == "Pending"
    await cluster.assign(None, 0, 1, node="n2")
    plain = await cluster.refresh(plain)
    assert (plain.spec.node_name, plain.status.phase) == ("n2", "Running")


async def test_the_kubelet_fails_a_pod_that_was_forced_onto_a_full_node(cluster):
    await two_nodes(cluster)
    cluster.disturbed = True
    await cluster.run_pod("p", 2, nodeName="n1")
    assert (await cluster.run_pod("p", nodeName="n1")).status.phase == "Failed"


async def test_pod_resources_leaves_out_an_init_container_that_holds_a_gpu(cluster):
    await two_nodes(cluster)
    init = container({cluster.resource("p"): "1"})
    metadata = {"annotations": {INIT_SECONDS: "1000"}}
    await cluster.client.create(
        POD, pod("job", "team-a", metadata=metadata, initContainers=[init], nodeName="n1")
    )
    await cluster.settle()
    node = cluster.world.nodes["n1"]
    assert any(gpu.processes for gpu in node.machine.gpus) and await node.kubelet.devices.held_devices() == []
