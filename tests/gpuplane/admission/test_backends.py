"""What a pool's backend changes for its Pods, and the policies on claims as the simulator evaluates them."""

import pytest

from fakes.apiserver.dra import DraSupport
from gpuplane.api import dra
from gpuplane.api.core import POD
from gpuplane.api.pool import CLUSTER_GPU_POOL
from tests.gpuplane.admission.test_handlers import denial, review, webhook_of
from tests.support import manifests
from tests.support.claims import CLAIM, CLASS, exactly, first_available

RESOURCE = "cluster.gpu.deckhouse.io/p"


def pod(units, init=0, **spec):
    first = [manifests.container({RESOURCE: init}, "init")] if init else []
    return manifests.pod("job", "team-a", {RESOURCE: units}, initContainers=first, **spec)


async def verdict(cluster, manifest):
    response = await review(await webhook_of(cluster), "/validate/pod", manifest)
    return response["allowed"], response.get("status", {}).get("message") or "".join(
        response.get("warnings", ())
    )


@pytest.mark.parametrize(
    ("slices", "manifest", "allowed", "phrase"),
    [
        (64, pod(32), True, ""),
        (64, pod(33), False, "no more than 32 units; request at most 32"),
        (64, pod(16, init=16), True, "may hold 32 units of ClusterGPUPool p, not 16"),
        (
            64,
            pod(17, init=16),
            False,
            f"requests 33 of {RESOURCE} (under DRA, init and app containers add up)",
        ),
        (4, pod(4, init=1), False, "has 4 in all; request at most 4"),
        (4, pod(1, nodeName="n1"), False, "sets spec.nodeName"),
    ],
)
async def test_dra_has_limits_that_the_other_backends_lack(cluster, slices, manifest, allowed, phrase):
    await cluster.serve(0, backend="DRA", slices=slices)
    answer, text = await verdict(cluster, manifest)
    assert answer == allowed and phrase in text and bool(phrase) == bool(text)
    for backend in ("DevicePlugin", "HAMi"):
        await cluster.delete_pool("p")
        await cluster.add_pool("p", backend=backend, slices=slices)
        assert await verdict(cluster, manifest) == (True, "")


async def test_a_request_over_both_limits_is_told_the_lower(cluster):
    await cluster.add_pool("p", backend="DRA", slices=4)
    assert "request at most 32," in (await verdict(cluster, pod(40)))[1]
    await cluster.add_node()
    await cluster.assign("p", 0)
    assert "request at most 4," in (await verdict(cluster, pod(40)))[1]


async def test_an_unsupported_pool_admits_with_a_warning(cluster):
    cluster.world.server.support_dra(DraSupport.NO_GATE)
    await cluster.add_pool("p", backend="DRA")
    allowed, warning = await verdict(cluster, pod(1))
    assert allowed and "not supported (DRAExtendedResourceDisabled)" in warning


async def test_a_pod_that_comes_with_its_pool_is_stored_after_the_pools_class(cluster):
    await cluster.add_node()
    await cluster.client.create(CLUSTER_GPU_POOL, manifests.pool("p", backend="DRA"))
    created = await cluster.client.create(POD, pod(1))
    found = await cluster.client.get(dra.DEVICE_CLASS, dra.class_name("p"))
    assert int(found.metadata.resource_version) < int(created.metadata.resource_version)
    assert (await cluster.client.get(CLUSTER_GPU_POOL, "p")).status.conditions


async def test_a_new_pool_admits_pods_while_no_controller_runs(cluster):
    for task in list(cluster.world.controllers.values()):
        await cluster.stop(task)
    await cluster.client.create(CLUSTER_GPU_POOL, manifests.pool("p", backend="DRA"))
    await cluster.client.create(POD, pod(1))
    assert await cluster.client.list(CLASS) == []
    cluster.check_at_end = False


async def test_only_claims_on_a_pools_class_are_refused(cluster):
    def create(spec):
        return cluster.client.create(CLAIM, CLAIM.manifest("c", namespace="team-a", spec=spec), dry_run=True)

    for spec in (exactly(dra.class_name("p")), first_available("nic", dra.class_name("p"))):
        assert "only a scheduler may claim" in await denial(create(spec))
    for spec in (exactly("gpu.nvidia.com"), first_available("nic", "gpu.nvidia.com"), {}):
        await create(spec)
