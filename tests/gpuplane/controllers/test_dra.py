"""DRA's reconcilers. tests/e2e/test_dra.py has them before the real scheduler."""

import asyncio

import pytest

from fakes.apiserver.dra import DraSupport
from fakes.kubelet.runtime import RUN_SECONDS
from gpuplane.api import dra, names
from gpuplane.api.core import INSTALL_KINDS, NODE, POD
from gpuplane.api.pool import GPU_POOL
from gpuplane.controllers.dra.feature import AWAIT_FEATURE_SECONDS, CONFIRM_FEATURE_SECONDS
from tests.support import manifests
from tests.support.claims import CLAIM, CLASS
from tests.support.cluster import condition, message

NAME = dra.class_name("p")
WELL = "True", "Supported"


async def classes(cluster):
    return {found["metadata"]["name"]: found["spec"] for found in await cluster.client.list(CLASS)}


def supported(cluster):
    return condition(cluster.pool("p"), "Supported")


async def wait(cluster, seconds):
    await asyncio.sleep(seconds)
    await cluster.settle()


async def stop_controllers(cluster):
    for task in list(cluster.world.controllers.values()):
        await cluster.stop(task)


async def start_controller(cluster):
    cluster.world.start_controller("successor")
    await wait(cluster, 30)


async def test_a_class_follows_its_pool_from_creation_to_deletion(cluster):
    await cluster.add_pool("plain")
    await cluster.add_pool("limited", backend="HAMi")
    for namespace in ("team-a", ""):
        await cluster.add_pool("p", namespace, backend="DRA")
        [(name, spec)] = (await classes(cluster)).items()
        assert (name, spec["extendedResourceName"]) == (NAME, cluster.resource("p"))
        assert cluster.pool("p").metadata.uid in spec["selectors"][0]["cel"]["expression"]
        assert supported(cluster) == WELL
        await cluster.delete_pool("p")
        assert await classes(cluster) == {}


@pytest.mark.parametrize(
    "damage",
    [
        None,
        {"spec": {"selectors": None}},
        {"spec": {"extendedResourceName": "example.com/other", "config": [{"opaque": {"driver": "a.b"}}]}},
        {"metadata": {"labels": None}},
    ],
)
async def test_a_class_is_repaired(cluster, damage):
    await cluster.add_pool("p", backend="DRA")
    before = await classes(cluster)
    await (cluster.client.patch(CLASS, NAME, damage) if damage else cluster.client.delete(CLASS, NAME))
    await cluster.settle()
    assert await classes(cluster) == before
    assert (await cluster.client.get(CLASS, NAME))["metadata"]["labels"] == {names.POOL_LABEL: "p"}


@pytest.mark.parametrize("successor", [None, "DevicePlugin"])
async def test_the_class_of_a_pool_that_went_while_no_controller_ran_is_deleted(cluster, successor):
    await cluster.add_pool("p", backend="DRA")
    await stop_controllers(cluster)
    await cluster.delete_pool("p")
    if successor:
        await cluster.add_pool("p", backend=successor)
    assert list(await classes(cluster)) == [NAME]
    await start_controller(cluster)
    assert await classes(cluster) == {}


async def test_a_new_leader_writes_nothing(cluster):
    await cluster.serve(0, backend="DRA")
    await cluster.run_pod("p")
    await stop_controllers(cluster)
    writes = cluster.world.ledger.total
    await start_controller(cluster)
    assert cluster.world.ledger.total == writes


@pytest.mark.parametrize(
    ("name", "spec"), [(NAME, {}), ("theirs", {"extendedResourceName": "cluster.gpu.deckhouse.io/p"})]
)
async def test_a_foreign_class_is_reported_and_left_alone(cluster, name, spec):
    foreign = CLASS.manifest(name, spec=spec)
    await cluster.client.create(CLASS, foreign)
    await cluster.add_pool("p", backend="DRA")
    assert supported(cluster) == ("False", "DeviceClassConflict")
    assert name in message(cluster.pool("p"), "Supported")
    await cluster.delete_pool("p")
    assert await classes(cluster) == {name: spec}

    await cluster.add_pool("p", backend="DRA")
    await cluster.client.delete(CLASS, name)
    await cluster.settle()
    assert supported(cluster) == WELL and (await classes(cluster))[NAME]["selectors"]


async def test_of_pools_whose_names_collide_the_winner_decides(cluster):
    await cluster.add_pool("p", "team-a")
    await cluster.client.delete(INSTALL_KINDS["ValidatingWebhookConfiguration"], "gpuplane")
    await cluster.add_pool("p", "team-b", backend="DRA")
    assert await classes(cluster) == {}
    await cluster.client.delete(GPU_POOL, "p", "team-a")
    await cluster.settle()
    assert cluster.pool("p").metadata.uid in str(await classes(cluster))
    assert supported(cluster) == WELL


@pytest.mark.parametrize(
    ("lack", "reason"),
    [(DraSupport.NO_API, "DRAUnavailable"), (DraSupport.NO_GATE, "DRAExtendedResourceDisabled")],
)
async def test_a_pool_says_what_the_cluster_lacks_and_serves_once_that_arrives(cluster, lack, reason):
    cluster.world.server.support_dra(lack)
    await cluster.serve(0, backend="DRA")
    assert supported(cluster) == ("False", reason)
    cluster.world.server.support_dra(DraSupport.EXTENDED_RESOURCES)
    await wait(cluster, 2 * AWAIT_FEATURE_SECONDS)
    assert supported(cluster) == WELL
    assert (await cluster.run_pod("p")).status.phase == "Running"


async def test_a_pool_notices_a_gate_that_is_turned_off(cluster):
    await cluster.add_pool("p", backend="DRA")
    cluster.world.server.support_dra(DraSupport.NO_GATE)
    await wait(cluster, CONFIRM_FEATURE_SECONDS)
    assert supported(cluster) == ("False", "DRAExtendedResourceDisabled")


async def test_a_cluster_without_the_api_runs_as_before(cluster, caplog):
    cluster.world.server.support_dra(DraSupport.NO_API)
    await stop_controllers(cluster)
    await start_controller(cluster)
    await cluster.serve(0)
    assert (await cluster.run_pod("p")).status.phase == "Running"
    await wait(cluster, CONFIRM_FEATURE_SECONDS)
    assert supported(cluster) == WELL and "deviceclasses" not in caplog.text
    assert "DRA" not in caplog.text and "resourceclaims" not in caplog.text


@pytest.mark.parametrize("allowed", ["false", "request.dryRun"])
async def test_a_class_that_a_policy_refuses_is_reported_and_tried_again(cluster, allowed):
    policy, binding = (INSTALL_KINDS[f"ValidatingAdmissionPolicy{part}"] for part in ("", "Binding"))
    rule = {"apiGroups": ["*"], "apiVersions": ["*"], "operations": ["CREATE"], "resources": [CLASS.plural]}
    spec = {
        "matchConstraints": {"resourceRules": [rule]},
        "validations": [{"expression": allowed, "messageExpression": "'no classes here'"}],
    }
    await cluster.client.create(policy, policy.manifest("no", spec=spec))
    bound = {"policyName": "no", "validationActions": ["Deny"]}
    await cluster.client.create(binding, binding.manifest("no", spec=bound))
    await cluster.add_pool("p", backend="DRA")
    assert supported(cluster) == ("False", "DeviceClassRefused")
    assert "no classes here" in message(cluster.pool("p"), "Supported")
    await cluster.client.delete(binding, "no")
    await wait(cluster, AWAIT_FEATURE_SECONDS)
    assert supported(cluster) == WELL


async def test_a_pool_that_comes_back_under_dra_is_not_blocked_by_its_old_resource(cluster):
    await cluster.serve(0)
    await cluster.add_pool("other")
    await cluster.assign("other", 1)
    await cluster.delete_pool("p")
    await cluster.delete_pool("other")
    assert cluster.stored(NODE, "n1").status.allocatable[cluster.resource("p")] == "0"
    await cluster.add_pool("p", backend="DRA")
    await wait(cluster, 600)
    shown = cluster.stored(NODE, "n1").status.allocatable
    assert cluster.resource("p") not in shown and cluster.resource("other") in shown
    assert (await cluster.run_pod("p")).status.phase == "Running"


@pytest.mark.parametrize("controller_away", [False, True])
async def test_a_finished_pod_that_is_kept_gives_its_units_to_the_next(cluster, controller_away):
    await cluster.serve(0, backend="DRA")
    if controller_away:
        await stop_controllers(cluster)
    first = await cluster.run_pod("p", metadata={"annotations": {RUN_SECONDS: "600"}})
    second = await cluster.run_pod("p")
    await wait(cluster, 600)
    if controller_away:
        assert (await cluster.refresh(second)).status.phase == "Pending"
        await start_controller(cluster)
    assert [(await cluster.refresh(pod)).status.phase for pod in (first, second)] == ["Succeeded", "Running"]
    [claim] = await cluster.client.list(CLAIM)
    assert names.POD_ENDED not in claim["metadata"]["annotations"]


@pytest.mark.parametrize(("backend", "used"), [("DevicePlugin", 2), ("HAMi", 2), ("DRA", 3)])
async def test_used_is_what_the_backend_holds(cluster, backend, used):
    await cluster.serve(0, 1, 2, 3, backend=backend)
    pod = await cluster.run_pod(
        "p", 1, initContainers=[manifests.container({cluster.resource("p"): 2}, "init")]
    )
    assert cluster.capacity("p") == (4, used, 4 - used)
    await cluster.finish(pod)
    assert cluster.capacity("p") == (4, 0, 4)


async def test_a_pod_keeps_its_count_when_its_pool_comes_back_under_another_backend(cluster):
    await cluster.serve(0, 1)
    await cluster.run_pod("p", initContainers=[manifests.container({cluster.resource("p"): 1}, "init")])
    await cluster.delete_pool("p")
    await cluster.add_pool("p", backend="DRA")
    assert cluster.capacity("p") == (2, 1, 1)


async def test_used_follows_a_scheduler_that_lets_an_init_container_share(cluster):
    await cluster.serve(0, 1, backend="DRA")
    resource = cluster.resource("p")
    pod = await cluster.run_pod("p", initContainers=[manifests.container({resource: 1}, "init")])
    shared = [{"containerName": c, "resourceName": resource, "requestName": "one"} for c in ("init", "main")]
    status = {"status": {"extendedResourceClaimStatus": {"requestMappings": shared}}}
    await cluster.client.patch(POD, pod.metadata.name, status, namespace="team-a", subresource="status")
    await cluster.settle()
    assert cluster.capacity("p") == (2, 1, 1)
    await cluster.finish(pod)


async def test_hami_supports_all_but_slices_of_a_mig_instance(cluster):
    for spec, expected in (
        ({"slices": 4}, WELL),
        ({"profile": "1g.10gb"}, WELL),
        ({"profile": "1g.10gb", "slices": 2}, ("False", "SlicedMigUnsupported")),
    ):
        await cluster.add_pool("p", backend="HAMi", **spec)
        assert supported(cluster) == expected
        await cluster.delete_pool("p")
