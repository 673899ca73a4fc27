"""The controller's process at work. Together these make every call that its role must allow."""

from datetime import datetime

import pytest

from gpuplane.api import names
from gpuplane.api.core import EVENT, NODE
from gpuplane.api.device import GPU_DEVICE
from gpuplane.api.node_state import GPU_NODE_STATE
from gpuplane.kube.client import Scope
from testbed.waiting import eventually
from tests.e2e.observing import logged, metric, reaches, records, samples
from tests.support.cluster import condition

pytestmark = pytest.mark.real


async def test_an_approved_gpu_is_assigned_tainted_counted_and_given_back(visit):
    name, controller = visit.name, visit.controller
    await visit.add_node(labels={"rack": name})
    ref = await visit.add_pool(
        name,
        slices=3,
        deviceAssignment={"autoApproveSelector": {"matchLabels": {"rack": name}}},
        scheduling={"taints": [{"key": "own"}]},
    )
    await visit.client.patch(GPU_DEVICE, visit.device(2), {"metadata": {"labels": {"approved": "true"}}})
    assert (await visit.serves(2, ref)).metadata.annotations[names.CLUSTER_ASSIGNMENT] == name
    await visit.capacity(ref, total=3)
    await visit.shows(NODE, name, lambda n: [t.key for t in n.spec.taints] == ["nvidia.com/gpu", "own"])
    await visit.shows(GPU_NODE_STATE, name, lambda s: condition(s, "ReadyForPooling") == ("True", "Ready"))

    await reaches(controller, "gpuplane_pool_capacity_units", 3, pool=name, pool_namespace="")
    await reaches(controller, "gpuplane_devices", state="Assigned")
    await reaches(controller, "gpuplane_nodes", ready="true")
    await reaches(controller, "gpuplane_reconciles_total", controller="membership", result="success")
    await reaches(controller, "gpuplane_api_requests_total", verb="patch", resource="nodes", code="200")
    assert await metric(controller, "gpuplane_pool_configured", pool=name) == 1
    seen = await samples(controller)
    pool_labels = ("pool", "pool_namespace")
    # All of them, so none has a series for each device or node.
    assert {(s.name, tuple(sorted(s.labels))) for s in seen if not s.name.startswith("process_")} == {
        ("gpuplane_api_requests_total", ("code", "resource", "verb")),
        ("gpuplane_leader", ()),
        ("gpuplane_cache_synced", ()),
        ("gpuplane_devices", ("state",)),
        ("gpuplane_nodes", ("ready",)),
        ("gpuplane_pool_capacity_units", pool_labels),
        ("gpuplane_pool_used_units", pool_labels),
        ("gpuplane_pool_faulted_devices", pool_labels),
        ("gpuplane_pool_configured", pool_labels),
        ("gpuplane_queue_depth", ("controller",)),
        ("gpuplane_reconciles_total", ("controller", "result")),
    }
    assert await metric(controller, "process_resident_memory_bytes") > 0

    (joined,) = logged(controller, f"{visit.device(2)} joined")
    assert (joined["level"], joined["device"]) == ("info", visit.device(2))
    assert all(datetime.fromisoformat(record["time"]).tzinfo for record in records(controller))

    await visit.client.delete(ref.kind, name)
    await visit.shows(NODE, name, lambda n: not n.spec.taints)


async def test_a_stale_annotation_is_cleared_with_an_event_that_counts_its_repeats(visit):
    name, other = visit.name, f"{visit.name}-other"
    await visit.add_namespace(other)
    await visit.add_node()

    async def counts():
        scope = Scope("default", fields=f"involvedObject.name={visit.device(0)},reason=StaleAssignment")
        return sorted(event["count"] for event in await visit.client.list(EVENT.view(dict), scope))

    ref = await visit.add_pool(name, name)
    # There, back, and there again, which is the first Event once more.
    for namespace, expected in ((other, [1]), (name, [1, 1]), (other, [1, 2])):
        await visit.assign(ref, 0)
        await visit.client.delete(ref.kind, name, ref.namespace)
        ref = await visit.add_pool(name, namespace)

        async def recorded(expected=expected):
            return await counts() == expected

        await eventually(recorded)
        # Until then a new annotation is as stale as the old one.
        await visit.shows(GPU_DEVICE, visit.device(0), lambda d: d.status.last_pool_ref is None)
        device = await visit.client.get(GPU_DEVICE, visit.device(0))
        assert names.ASSIGNMENT not in device.metadata.annotations and device.status.pool_ref is None
