import asyncio

from fakes.apiserver.dra import DraSupport
from gpuplane.api.core import POD
from gpuplane.uninstall.release import RELEASED, pool_commands
from tests.gpuplane.uninstall.test_removal import remove
from tests.support.claims import CLASS, SLICE, resource_slice


async def left(cluster):
    return [found["metadata"]["name"] for kind in (CLASS, SLICE) for found in await cluster.client.list(kind)]


async def test_it_waits_for_dra_pods_and_removes_only_our_classes_and_slices(cluster):
    await cluster.serve(0, backend="DRA", namespace="team-a")
    await cluster.client.create(CLASS, CLASS.manifest("nic", spec={}))
    await cluster.client.create(SLICE, resource_slice("nics", "n1", driver="nic.example.com"))
    pod = await cluster.run_pod("p")
    planned = await remove(cluster, dry_run=True)
    assert (planned.found.device_classes, planned.found.resource_slices, planned.found.dra_pods) == (1, 1, 1)
    assert len(await left(cluster)) == 4
    assert list(pool_commands(planned.released_pools, ["kubectl"])) == [
        f"kubectl annotate gpupool p --namespace=team-a {RELEASED}-"
    ]

    stuck = await remove(cluster)
    assert not stuck.finished and [line.split()[1] for line in stuck.blockers] == [pod.metadata.key]
    await cluster.finish(pod)
    assert (await remove(cluster)).finished
    await asyncio.sleep(600)
    assert await left(cluster) == ["nic", "nics"]

    # The mark on the pool is no obstacle to whoever gives it a GPU again.
    await cluster.assign("p", 0)
    assert (await cluster.run_pod("p")).status.phase == "Running"


async def test_with_the_chart_gone_it_deletes_them_itself(cluster):
    node = await cluster.serve(0, backend="DRA")
    for task in (node.agent, *cluster.world.controllers.values()):
        await cluster.stop(task)
    assert (await remove(cluster)).finished
    assert await left(cluster) == []
    cluster.check_at_end = False


async def test_a_cluster_without_dra_has_nothing_more_to_remove(cluster):
    cluster.world.server.support_dra(DraSupport.NO_API)
    await cluster.serve(0)
    assert (await remove(cluster)).finished


async def test_it_does_not_wait_for_a_pod_whose_claim_is_for_another_drivers_resource(cluster):
    await cluster.serve(0)
    name = (await cluster.run_pod("p")).metadata.name
    nic = {"containerName": "main", "resourceName": "example.com/nic", "requestName": "one"}
    status = {"status": {"extendedResourceClaimStatus": {"requestMappings": [nic]}}}
    await cluster.client.patch(POD, name, status, namespace="team-a", subresource="status")
    outcome = await remove(cluster)
    assert outcome.finished and outcome.running_pods == [f"team-a/{name}"]
