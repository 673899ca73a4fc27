"""Resource versions, conflicts, the status subresource, patches and deletion."""

import pytest

from gpuplane.api.core import EVENT, LEASE, NODE, POD
from gpuplane.api.device import GPU_DEVICE
from gpuplane.api.pool import GPU_POOL
from gpuplane.kube.client import Scope
from gpuplane.kube.errors import AlreadyExists, Conflict, Invalid, NotFound
from gpuplane.kube.events import EventRecorder
from testbed.waiting import eventually
from tests.support import manifests

POOL = GPU_POOL.view(dict)


def version(obj):
    return int(obj["metadata"]["resourceVersion"])


async def new_pool(api, name="p", **fields):
    return await api.client.create(POOL, {**manifests.pool(name, api.name), **fields})


async def patch(api, body, subresource=""):
    return await api.client.patch(POOL, "p", body, namespace=api.name, subresource=subresource)


async def test_create_sets_identity_and_get_returns_the_same(api):
    pool = await new_pool(api)
    assert pool["metadata"]["uid"] and pool["metadata"]["creationTimestamp"].endswith("Z")
    assert pool["metadata"]["generation"] == 1
    assert await api.client.get(POOL, "p", api.name) == pool


async def test_a_name_can_be_created_once(api):
    await new_pool(api)
    with pytest.raises(AlreadyExists):
        await new_pool(api)


async def test_what_is_missing_is_not_found(api):
    assert await api.client.find(POOL, "p", api.name) is None
    with pytest.raises(NotFound):
        await patch(api, {"metadata": {"labels": {"a": "b"}}})
    with pytest.raises(NotFound):
        await api.client.delete(POOL, "p", api.name)
    with pytest.raises(NotFound):
        await api.client.create(POOL, manifests.pool("p", f"{api.name}-absent"))


async def test_a_dry_run_stores_nothing(api):
    shown = await api.client.create(POOL, manifests.pool("p", api.name), dry_run=True)
    assert shown["spec"]["backend"] == "DevicePlugin"
    assert await api.client.find(POOL, "p", api.name) is None


async def test_versions_rise_with_each_change_and_only_then(api):
    first = await new_pool(api)
    second = await patch(api, {"metadata": {"labels": {"a": "b"}}})
    assert version(second) > version(first)
    assert version(await patch(api, {"metadata": {"labels": {"a": "b"}}})) == version(second)
    assert version(await api.client.update(POOL, second)) == version(second)


async def test_a_write_from_a_stale_version_conflicts(api):
    stale = await new_pool(api)
    seen = (await api.client.get(GPU_POOL, "p", api.name)).metadata
    await patch(api, {"metadata": {"labels": {"a": "b"}}})
    for subresource in ("", "status"):
        with pytest.raises(Conflict):
            await api.client.update(POOL, stale, subresource=subresource)
        with pytest.raises(Conflict):
            await api.client.patch_unchanged(
                POOL, seen, {"status": {"capacity": {}}}, subresource=subresource
            )


async def test_an_update_of_a_custom_resource_needs_a_version(api):
    await new_pool(api)
    with pytest.raises(Invalid, match="resourceVersion"):
        await api.client.update(POOL, manifests.pool("p", api.name))


async def test_generation_follows_the_spec_alone(api):
    await new_pool(api)
    assert (await patch(api, {"metadata": {"annotations": {"a": "b"}}}))["metadata"]["generation"] == 1
    assert (await patch(api, {"status": {"capacity": {"total": 1}}}, "status"))["metadata"]["generation"] == 1
    assert (await patch(api, {"spec": {"scheduling": {"strategy": "Spread"}}}))["metadata"]["generation"] == 2


async def test_status_is_written_through_its_subresource_and_nothing_else_is(api):
    status = {"capacity": {"total": 3}}
    assert "status" not in await new_pool(api, status=status)
    assert "status" not in await patch(api, {"status": status})
    other = {"metadata": {"labels": {"a": "b"}}, "spec": {"scheduling": {"strategy": "Spread"}}}
    pool = await patch(api, {"status": status, **other}, "status")
    assert pool["status"] == status
    assert "labels" not in pool["metadata"] and "strategy" not in pool["spec"]["scheduling"]
    assert (await api.client.update(POOL, {**pool, "status": {}}))["status"] == status


async def test_unknown_fields_and_nulls_are_pruned(api):
    pool = await new_pool(api, surprise=1)
    status = {"capacity": {"total": 1, "surprise": 2}, "conditions": None}
    pool = await api.client.update(POOL, {**pool, "status": status}, subresource="status")
    assert "surprise" not in pool
    assert pool["status"] == {"capacity": {"total": 1}}


async def test_a_merge_patch_merges_maps_replaces_lists_and_deletes_on_null(api):
    await new_pool(api)

    def products(*names):
        return {"deviceSelector": {"include": {"products": list(names)}}}

    await patch(api, {"metadata": {"labels": {"a": "1", "b": "2"}}, "spec": products("x", "y")})
    pool = await patch(api, {"metadata": {"labels": {"a": None, "c": "3"}}, "spec": products("z")})
    assert pool["metadata"]["labels"] == {"b": "2", "c": "3"}
    assert pool["spec"]["deviceSelector"] == products("z")["deviceSelector"]
    assert "labels" not in (await patch(api, {"metadata": {"labels": {"b": None, "c": None}}}))["metadata"]


async def test_a_json_patch_applies_whole_or_not_at_all(api):
    await new_pool(api)
    add = {"op": "add", "path": "/metadata/labels", "value": {"a/b": "1"}}
    with pytest.raises(Invalid):
        await patch(api, [add, {"op": "test", "path": "/spec/backend", "value": "DRA"}])
    assert "labels" not in (await api.client.get(POOL, "p", api.name))["metadata"]
    pool = await patch(api, [add, {"op": "replace", "path": "/metadata/labels/a~1b", "value": "2"}])
    assert pool["metadata"]["labels"] == {"a/b": "2"}


@pytest.mark.parametrize(
    "metadata", [{"name": "Upper"}, {"labels": {"a b": "c"}}, {"labels": {"a": "x" * 64}}]
)
async def test_bad_metadata_is_invalid(api, metadata):
    with pytest.raises(Invalid):
        await new_pool(api, metadata={"name": "p", "namespace": api.name, **metadata})


async def test_a_delete_can_require_a_uid(api):
    pool = await new_pool(api)
    with pytest.raises(Conflict):
        await api.client.delete(POOL, "p", api.name, uid="another")
    await api.client.delete(POOL, "p", api.name, uid=pool["metadata"]["uid"])
    assert await api.client.find(POOL, "p", api.name) is None


async def test_a_finalizer_holds_a_deletion(api):
    await new_pool(api)
    await patch(api, {"metadata": {"finalizers": ["example.com/hold"]}})
    await api.client.delete(POOL, "p", api.name)
    assert (await api.client.get(GPU_POOL, "p", api.name)).metadata.deletion_timestamp
    await patch(api, {"metadata": {"finalizers": None}})
    assert await api.client.find(POOL, "p", api.name) is None


async def test_a_dependent_goes_with_its_last_owner(api):
    client = api.client
    nodes = [await client.create(NODE, NODE.manifest(f"{api.name}-{n}")) for n in range(2)]
    owners = [NODE.reference(node.metadata) for node in nodes]
    for suffix, references in (("one", owners[:1]), ("both", owners)):
        await client.create(
            GPU_DEVICE, GPU_DEVICE.manifest(f"{api.name}-{suffix}", metadata={"ownerReferences": references})
        )

    async def gone(suffix):
        return await client.find(GPU_DEVICE, f"{api.name}-{suffix}") is None

    await client.delete(NODE, nodes[0].metadata.name)
    await eventually(lambda: gone("one"))
    assert not await gone("both")
    await client.delete(NODE, nodes[1].metadata.name)
    await eventually(lambda: gone("both"))


async def test_a_pod_is_bound_once_and_then_deleted_gracefully(api):
    client = api.client
    pod = await client.create(POD, manifests.pod("job", api.name, {"example.com/gpu": 2}))
    assert (pod.status.phase, pod.spec.containers[0].resources.requests) == (
        "Pending",
        {"example.com/gpu": "2"},
    )
    binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": "job"}, "target": {"name": "n1"}}
    await client.post(POD, pod.metadata, "binding", binding)
    with pytest.raises(Conflict):
        await client.post(POD, pod.metadata, "binding", binding)
    await client.delete(POD, "job", api.name)
    pod = await client.get(POD, "job", api.name)
    assert pod.spec.node_name == "n1" and pod.metadata.deletion_timestamp
    await client.delete(POD, "job", api.name, now=True)
    assert await client.find(POD, "job", api.name) is None


@pytest.mark.parametrize("quantity", ["500m", "-1"])
async def test_an_extended_resource_comes_in_whole_units(api, quantity):
    with pytest.raises(Invalid):
        await api.client.create(POD, manifests.pod("job", api.name, {"example.com/gpu": quantity}))


async def test_a_lease_takes_our_timestamps(api):
    spec = {
        "holderIdentity": "a",
        "leaseDurationSeconds": 15,
        "renewTime": api.client.clock.micro_timestamp(),
    }
    lease = await api.client.create(LEASE.view(dict), LEASE.manifest("l", namespace=api.name, spec=spec))
    assert lease["spec"] == spec


async def test_a_repeated_event_is_counted(api):
    device = await api.client.create(GPU_DEVICE, GPU_DEVICE.manifest(api.name))
    recorder = EventRecorder(api.client, component="test")
    for message in ("first", "second", "first"):
        await recorder.warn(GPU_DEVICE, device.metadata, "Trouble", message)
    events = await api.client.list(
        EVENT.view(dict), Scope("default", fields=f"involvedObject.name={api.name}")
    )
    assert {event["message"]: event["count"] for event in events} == {"first": 2, "second": 1}
