from fakes.kubelet.runtime import RUN_SECONDS
from gpuplane.api import names
from gpuplane.api.core import POD
from tests.support.manifests import container, pod


async def pool_of_four(cluster, namespace=""):
    await cluster.add_node()
    await cluster.add_pool("p", namespace)
    await cluster.assign("p", 0, 1, 2, 3)


async def test_used_counts_bound_pods_until_they_finish(cluster):
    await pool_of_four(cluster)
    first = await cluster.run_pod("p", 3)
    waiting = await cluster.run_pod("p", 2, namespace="team-b", metadata={"annotations": {RUN_SECONDS: "5"}})
    assert (waiting.status.phase, cluster.capacity("p")) == ("Pending", (4, 3, 1))
    await cluster.finish(first)
    assert ((await cluster.refresh(waiting)).status.phase, cluster.capacity("p")) == ("Succeeded", (4, 0, 4))


async def test_init_containers_and_sidecars_count_as_kubernetes_counts_them(cluster):
    await pool_of_four(cluster)
    resource = cluster.resource("p")
    inits = [
        container({resource: "1"}, "sidecar", restartPolicy="Always"),
        container({resource: "2"}, "init"),
    ]
    assert (await cluster.run_pod("p", 1, initContainers=inits)).status.phase == "Running"
    assert cluster.capacity("p") == (4, 3, 1)


async def test_our_labels_on_a_pod_that_requests_nothing_count_for_nothing(cluster):
    await pool_of_four(cluster, "team-a")
    labels = {names.POOL_LABEL: "p", names.POOL_SCOPE_LABEL: "namespaced"}
    await cluster.client.create(POD, pod("impostor", "team-a", metadata={"labels": labels}, nodeName="n1"))
    await cluster.settle()
    assert cluster.capacity("p") == (4, 0, 4)


async def test_available_stops_at_zero_when_gpus_leave_under_running_pods(cluster):
    await pool_of_four(cluster)
    await cluster.run_pod("p", 4)
    await cluster.assign(None, 0, 1, 2)
    assert cluster.capacity("p") == (1, 4, 0)
