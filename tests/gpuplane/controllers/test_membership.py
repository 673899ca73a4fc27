import asyncio

import pytest

from gpuplane.admission.manifests import WEBHOOK_SERVICE
from gpuplane.api import names
from gpuplane.api.core import INSTALL_KINDS
from gpuplane.api.pool import CLUSTER_GPU_POOL, GPU_POOL, PoolRef
from gpuplane.controllers.context import Context
from gpuplane.kube.errors import ApiError, Conflict
from tests.support.cluster import condition, message
from tests.support.manifests import pool


async def without_validating_webhooks(cluster):
    await cluster.client.delete(INSTALL_KINDS["ValidatingWebhookConfiguration"], "gpuplane")


@pytest.mark.parametrize(
    ("model", "spec", "units"),
    [
        ("T4", {}, 1),
        ("T4", {"slices": 5}, 5),
        ("A100-40GB", {"profile": "1g.10gb"}, 4),
        ("A100-80GB", {"profile": "1g.10gb"}, 7),
        ("H200", {"profile": "1g.18gb+me", "slices": 3}, 3),
    ],
)
async def test_total_is_instances_times_slices_over_the_members(cluster, model, spec, units):
    await cluster.add_node(model=model, gpus=3)
    await cluster.add_pool("p", "team-a", **spec)
    await cluster.assign("p", 0, 2)
    assert cluster.states() == ["Assigned", "Ready", "Assigned"]
    assert cluster.device(0).status.pool_ref == PoolRef("p", "team-a")
    assert (cluster.capacity("p"), cluster.allocatable("p")) == ((2 * units, 0, 2 * units), 2 * units)


async def test_members_keep_their_seats_and_then_the_lowest_address_is_first(cluster):
    await cluster.add_node()
    await cluster.add_pool("p", limit=2)
    await cluster.assign("p", 3)
    await cluster.assign("p", 2, 1, 0)
    assert cluster.states() == ["Assigned", "Ready", "Ready", "Assigned"]
    assert condition(cluster.device(1), "Assigned") == ("False", "MaxDevicesPerNode")
    await cluster.assign(None, 3)
    assert cluster.states() == ["Assigned", "Assigned", "Ready", "Ready"]
    assert condition(cluster.device(3), "Assigned") is None


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda c: c.edit_node(metadata={"labels": {"rack": "b"}}), "NodeSelectorMismatch"),
        (lambda c: c.edit_node(metadata={"labels": {names.ENABLED_LABEL: "false"}}), "NodeDisabled"),
        (lambda c: c.mark_device(0, labels={names.IGNORE_LABEL: "true"}), "Ignored"),
        (
            lambda c: c.edit_pool("p", deviceSelector={"exclude": {"migCapable": True}}),
            "DeviceSelectorMismatch",
        ),
        (lambda c: c.delete_pool("p"), "PoolNotFound"),
    ],
)
async def test_a_gpu_that_stops_matching_leaves_and_says_why(cluster, change, reason):
    await cluster.add_node(gpus=1, labels={"rack": "a"})
    await cluster.add_pool("p", nodeSelector={"matchLabels": {"rack": "a"}})
    await cluster.assign("p", 0)
    await change(cluster)
    status = cluster.device(0).status
    assert (status.pool_ref, status.managed) == (None, reason not in ("NodeDisabled", "Ignored"))
    assert condition(cluster.device(0), "Assigned") == ("False", reason)
    assert (cluster.allocatable("p"), cluster.taints()) == (0, [])


async def test_what_slips_past_the_webhook_is_held_back(cluster):
    await without_validating_webhooks(cluster)
    await cluster.add_node(model="T4")
    await cluster.add_pool("mig", profile="1g.10gb")
    await cluster.add_pool("broken", nodeSelector={"matchExpressions": [{"key": "a", "operator": "Near"}]})
    await cluster.assign("mig", 0)
    await cluster.assign("broken", 1)
    await cluster.mark_device(2, annotations={names.ASSIGNMENT: "mig", names.CLUSTER_ASSIGNMENT: "mig"})
    await cluster.mark_device(3, annotations={names.ASSIGNMENT: "mig"})
    reasons = [condition(cluster.device(slot), "Assigned")[1] for slot in range(4)]
    assert reasons == ["ProfileNotSupported", "InvalidSelector", "ConflictingAnnotations", "PoolNotFound"]
    assert names.CLUSTER_ASSIGNMENT in message(cluster.device(3), "Assigned")
    assert condition(cluster.pool("broken"), "Configured") == ("False", "InvalidSelector")


async def test_a_pool_created_again_gets_its_gpus_back_with_its_new_slicing(cluster):
    await cluster.add_node()
    await cluster.add_pool("p", "team-a")
    await cluster.assign("p", 0)
    await cluster.delete_pool("p")
    await cluster.add_pool("p", "team-a", profile="3g.40gb")
    assert (cluster.capacity("p"), cluster.allocatable("p"), cluster.events()) == ((2, 0, 2), 2, [])


async def test_the_same_name_in_another_namespace_does_not_get_them(cluster):
    await cluster.add_node()
    await cluster.add_pool("p", "team-a")
    await cluster.assign("p", 0)
    await cluster.delete_pool("p")
    await cluster.add_pool("p", "team-b")
    assert (cluster.capacity("p"), cluster.device(0).metadata.annotations) == ((0, 0, 0), {})
    assert cluster.events() == [(cluster.device_name(0), "StaleAssignment", 1)]
    await cluster.assign("p", 0)
    assert cluster.capacity("p") == (1, 0, 1)


async def test_a_stale_assignment_gets_its_event_though_the_status_meets_a_conflict(cluster, monkeypatch):
    await cluster.serve(0, namespace="team-a")
    await cluster.delete_pool("p")
    write, conflicts = Context.write_device_status, [Conflict(409, "Conflict", "it has changed")]

    async def write_but_once(context, device, status, **options):
        if conflicts and not device.metadata.annotations:
            raise conflicts.pop()
        await write(context, device, status, **options)

    monkeypatch.setattr(Context, "write_device_status", write_but_once)
    await cluster.add_pool("p", "team-b")
    assert (conflicts, cluster.events()) == ([], [(cluster.device_name(0), "StaleAssignment", 1)])


async def test_of_colliding_names_the_older_wins_unless_the_other_holds_gpus(cluster):
    await without_validating_webhooks(cluster)
    await cluster.add_node()
    await cluster.client.create(GPU_POOL, pool("p", "team-a"))
    await cluster.settle()
    await cluster.add_pool("p")

    def older():
        return cluster.stored(GPU_POOL, "team-a/p")

    await cluster.assign("p", 0)
    assert (condition(older(), "Configured")[0], condition(cluster.pool("p"), "Configured")) == (
        "True",
        ("False", "NameCollision"),
    )
    assert cluster.states()[0] == "Ready"

    await cluster.client.delete(GPU_POOL, "p", "team-a")
    await cluster.settle()
    assert cluster.states()[0] == "Assigned"
    # Put back with an earlier date, as by a clock that was behind.
    storage = cluster.world.server.storage
    rival = await cluster.client.create(GPU_POOL.view(dict), pool("p", "team-a"), dry_run=True)
    rival["metadata"]["creationTimestamp"] = "2020-01-01T00:00:00Z"
    storage.put(storage.tables["gpupools"], rival, None)
    await cluster.settle()
    assert (condition(older(), "Configured"), cluster.states()[0]) == (("False", "NameCollision"), "Assigned")
    await cluster.assign(None, 0)
    assert (condition(older(), "Configured")[0], condition(cluster.pool("p"), "Configured")[0]) == (
        "True",
        "False",
    )


async def test_of_two_creations_that_race_past_the_webhook_the_lower_uid_wins(cluster):
    client = cluster.client
    pools = await asyncio.gather(
        client.create(GPU_POOL, pool("p", "team-a")), client.create(CLUSTER_GPU_POOL, pool("p"))
    )
    await cluster.settle()
    winner, loser = (
        cluster.stored(p.ref.kind, p.ref.key) for p in sorted(pools, key=lambda p: p.metadata.uid)
    )
    assert (condition(winner, "Configured")[0], condition(loser, "Configured")) == (
        "True",
        ("False", "NameCollision"),
    )


async def test_a_second_backend_waits_until_the_node_is_free_of_the_first(cluster):
    await cluster.add_node()
    await cluster.add_pool("plugin")
    await cluster.add_pool("dra", backend="DRA")
    await cluster.assign("plugin", 3)
    await cluster.assign("dra", 0)
    assert cluster.states() == ["Ready", "Ready", "Ready", "Assigned"]
    assert condition(cluster.node_state(), "BackendConflict") == ("True", "BackendConflict")
    assert cluster.events() == [(cluster.device_name(0), "BackendConflict", 1)]
    await cluster.assign(None, 3)
    assert condition(cluster.node_state(), "BackendConflict")[0] == "False"
    assert cluster.states() == ["Assigned", "Ready", "Ready", "Ready"]


def foreign_plugin(present):
    return {"subresource": "status", "status": {"allocatable": {"nvidia.com/gpu": "4" if present else "0"}}}


def operators_plugin_between_restarts(present):
    return {"metadata": {"labels": {"nvidia.com/gpu.deploy.device-plugin": str(present).lower()}}}


def foreign_mig_manager(present):
    labels = {
        "nvidia.com/mig.config": "all-disabled",
        "nvidia.com/gpu.deploy.mig-manager": str(present).lower(),
    }
    return {"metadata": {"labels": labels}}


@pytest.mark.parametrize("owner", [foreign_plugin, operators_plugin_between_restarts, foreign_mig_manager])
async def test_nothing_is_offered_or_reconfigured_beside_another_owner(cluster, owner):
    node = await cluster.add_node(gpus=3)
    await cluster.add_pool("p", profile="7g.80gb")
    await cluster.assign("p", 0, 1)
    changes = [gpu.changes for gpu in node.machine.gpus]
    await cluster.edit_node(**owner(True))
    await cluster.assign("p", 2)
    await cluster.assign(None, 1)
    assert cluster.allocatable("p") == 0 and [gpu.changes for gpu in node.machine.gpus] == changes
    assert all("nvidia.com/gpu.deploy." in message(cluster.device(slot), "Assigned") for slot in (0, 2))
    assert condition(cluster.node_state(), "BackendConflict")[0] == "True"
    await cluster.edit_node(**owner(False))
    assert cluster.states() == ["Assigned", "Ready", "Assigned"]
    assert not node.machine.gpus[1].mig_enabled


async def test_a_new_leader_carries_on_and_rewrites_nothing(cluster):
    world = cluster.world
    await cluster.add_node()
    await cluster.add_pool("p")
    await cluster.assign("p", 0)
    await cluster.run_pod("p")
    world.start_controller("standby")
    writes = world.ledger.total
    await cluster.stop(world.controllers["controller-0"])
    await cluster.settle()
    assert world.ledger.total == writes
    await cluster.assign("p", 1)
    assert cluster.capacity("p") == (2, 1, 1)


async def test_a_stale_annotation_is_cleared_while_the_webhook_is_down(cluster):
    await cluster.add_node()
    await cluster.add_pool("p", "team-a")
    await cluster.assign("p", 0)
    await cluster.delete_pool("p")
    await cluster.client.create(GPU_POOL, pool("p", "team-b"))
    del cluster.world.server.admission.services[names.SYSTEM_NAMESPACE, WEBHOOK_SERVICE]
    await cluster.settle()
    assert cluster.device(0).metadata.annotations == {}
    with pytest.raises(ApiError, match="failed calling webhook"):
        await cluster.assign("p", 0)


async def test_a_mig_mode_is_not_given_back_under_another_owner(cluster):
    node = await cluster.add_node()
    await cluster.add_pool("p", profile="3g.40gb")
    await cluster.assign("p", 0)
    pod = await cluster.run_pod("p")
    await cluster.assign(None, 0)
    await cluster.edit_node(**foreign_mig_manager(True))
    await cluster.finish(pod)
    assert len(node.machine.gpus[0].instances) == 2
    await cluster.edit_node(**foreign_mig_manager(False))
    assert not node.machine.gpus[0].mig_enabled


async def test_a_pool_created_again_with_another_backend_evicts_nobody(cluster):
    await cluster.add_node()
    await cluster.add_pool("p", "team-a")
    await cluster.add_pool("q", "team-b")
    await cluster.assign("p", 0)
    await cluster.assign("q", 1, 2)
    await cluster.client.delete(GPU_POOL, "p", "team-a")
    await cluster.add_pool("p", "team-a", backend="DRA")
    assert (cluster.allocatable("q"), condition(cluster.device(0), "Assigned")) == (
        2,
        ("False", "BackendConflict"),
    )


async def test_a_pod_left_waiting_never_gets_the_gpus_of_another_namespaces_pool(cluster):
    await cluster.add_node()
    await cluster.add_pool("p", "team-a")
    stray = await cluster.run_pod("p")
    await cluster.delete_pool("p")
    await cluster.add_pool("p", "team-b")
    await cluster.assign("p", 0)
    assert (await cluster.refresh(stray)).status.phase == "Pending"
    assert "namespace team-a" in message(cluster.device(0), "Assigned")
    assert cluster.world.checker.violations() == []
    await cluster.finish(stray)
    assert cluster.allocatable("p") == 1
